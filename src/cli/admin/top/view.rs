//! Draws the screen of `top`. Everything fits 80×24; a larger terminal gives the chart more room.

use std::time::Duration;

use denseram_config::printable;
use denseram_device::{Status, TIERS};
use denseram_size::{self as size, MIB};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::{Line, Span};
use ratatui::widgets::{
    Axis, Block, Chart, Dataset, GraphType, LineGauge, Paragraph, Row, Table, Wrap,
};

use super::history::{Dashboard, DeviceHistory, HistoryPoint, traffic};
use crate::cli::admin::readings::sudo_hint;
use crate::cli::admin::terse_size::terse_size;

const MIN_COLUMNS: u16 = 74;
const MIN_ROWS: u16 = 20;
const DATA: Color = Color::Cyan;
const RAM: Color = Color::Yellow;
const PAGE_BYTES: u64 = 4096;

pub fn draw(frame: &mut Frame, watch: &Dashboard) {
    let area = frame.area();
    let say = |text: String| Paragraph::new(text).wrap(Wrap { trim: true });
    if !watch.has_readings {
        return frame.render_widget(
            say("Waiting for the first reading. Press q to leave.".into()),
            area,
        );
    }
    let Some((name, history)) = watch.devices.iter().nth(watch.selected()) else {
        let way_on = sudo_hint().unwrap_or("`denseram start` starts one");
        return frame.render_widget(say(format!("No device: {way_on}. Press q to leave.")), area);
    };
    if area.width < MIN_COLUMNS || area.height < MIN_ROWS {
        let text = format!("top needs {MIN_COLUMNS}×{MIN_ROWS} characters. Press q to leave.");
        return frame.render_widget(say(text), area);
    }
    let status = &history.status;
    let notice = history.error.as_ref().or(status.warnings.first());
    let notice_rows = if notice.is_some() { 2 } else { 0 };
    let [title, totals, chart, lower, notices] = Layout::vertical([
        Length(1),
        Length(1),
        Fill(1),
        Length(10),
        Length(notice_rows),
    ])
    .areas(area);
    let [tiers, right] = Layout::horizontal([Fill(9), Fill(11)]).areas(lower);
    let [requests, flash] = Layout::vertical([Length(6), Length(4)]).areas(right);
    draw_title(frame, title, watch, name, status);
    frame.render_widget(totals_line(status), totals);
    draw_chart(frame, chart, history);
    frame.render_widget(tier_table(status), tiers);
    frame.render_widget(request_table(history), requests);
    draw_flash(frame, flash, history);
    frame.render_widget(
        say(printable(notice.map_or("", String::as_str))).red(),
        notices,
    );
}

fn draw_title(frame: &mut Frame, area: Rect, watch: &Dashboard, name: &str, status: &Status) {
    let keys = match watch.devices.len() {
        1 => " q: quit".into(),
        count => format!(" {} of {count}  Tab: next  q: quit", watch.selected() + 1),
    };
    let [left, right] = Layout::horizontal([Fill(1), Length(keys.len() as u16)]).areas(area);
    let size = size::format(status.size_bytes);
    let about = format!(
        " {size} {}  {}  {}",
        status.usage, status.algorithm, status.device
    );
    let name = format!(" {} ", printable(name)).bold().reversed();
    frame.render_widget(Line::from(vec![name, printable(&about).into()]), left);
    frame.render_widget(keys.dim(), right);
}

fn totals_line(status: &Status) -> Line<'static> {
    // Leave out data on flash: it uses no RAM, and would inflate the density.
    let on_flash = status
        .tiers
        .get("flash")
        .map_or(0, |tier| tier.pages * PAGE_BYTES);
    let in_ram = status.data_bytes.saturating_sub(on_flash);
    let limit = status
        .limit_bytes
        .map(|limit| format!(" of {}", size::format(limit)));
    let (backlog, seconds) = (size::format(status.backlog_bytes), status.backlog_seconds);
    let backlog =
        (status.backlog_bytes > 0).then(|| format!("   backlog {backlog}, {seconds} s of work"));
    Line::from(vec![
        format!(" data {}", size::format(status.data_bytes))
            .fg(DATA)
            .bold(),
        format!("   RAM {}", size::format(status.memory_bytes))
            .fg(RAM)
            .bold(),
        limit.unwrap_or_default().fg(RAM),
        format!("   density {}", ratio(in_ram, status.memory_bytes)).bold(),
        backlog.unwrap_or_default().into(),
        format!("   peak RAM {}", size::format(status.peak_memory_bytes)).into(),
    ])
}

fn draw_chart(frame: &mut Frame, area: Rect, history: &DeviceHistory) {
    let Some(newest) = history.points.back() else {
        return;
    };
    let series = |bytes: fn(&HistoryPoint) -> u64| {
        let place = |point: &HistoryPoint| {
            (
                -(newest.time - point.time).as_secs_f64(),
                bytes(point) as f64,
            )
        };
        Vec::from_iter(history.points.iter().map(place))
    };
    let (data, memory) = (
        series(|point| point.data_bytes),
        series(|point| point.memory_bytes),
    );
    // Round both axes up in large steps, so that they do not change with every reading.
    let minutes = (-data[0].0 / 60.0).ceil().max(1.0);
    let highest = history
        .points
        .iter()
        .map(|point| point.data_bytes.max(point.memory_bytes))
        .max();
    let top = highest.unwrap_or(0).max(MIB).next_power_of_two();
    let line = |points, color| {
        Dataset::default()
            .data(points)
            .graph_type(GraphType::Line)
            .marker(Marker::Braille)
            .fg(color)
    };
    let title = vec![" data".fg(DATA), " against ".into(), "RAM ".fg(RAM)];
    let times = [format!("{minutes} min ago"), "now".into()];
    let chart = Chart::new(vec![line(&data, DATA), line(&memory, RAM)])
        .block(Block::bordered().title(title))
        .x_axis(
            Axis::default()
                .bounds([-minutes * 60.0, 0.0])
                .labels(times)
                .dim(),
        )
        .y_axis(
            Axis::default()
                .bounds([0.0, top as f64])
                .labels([0, top / 2, top].map(size::format)),
        );
    frame.render_widget(chart, area);
}

fn tier_table(status: &Status) -> Table<'static> {
    let rows = TIERS.map(|name| {
        let tier = status.tiers.get(name).copied().unwrap_or_default();
        let data = tier.pages * PAGE_BYTES;
        let cells = [
            terse_size(data),
            terse_size(tier.bytes),
            ratio(data, tier.bytes),
        ];
        row(name, cells).style(if tier.pages == 0 {
            Style::new().dim()
        } else {
            Style::new()
        })
    });
    let widths = [Length(10), Fill(1), Fill(1), Length(5)];
    table(
        " tiers ",
        ["data", "stored", "ratio"].map(Into::into),
        rows,
        widths,
    )
}

fn request_table(history: &DeviceHistory) -> Table<'static> {
    let figures = history.rates.iter().zip(traffic(&history.status));
    let rows =
        ["read", "write", "discard"]
            .into_iter()
            .zip(figures)
            .map(|(name, (rate, total))| {
                let cells = [
                    format!("{:.0}", rate.requests),
                    terse_size(rate.bytes as u64),
                    rate.latency.map_or("-".into(), latency),
                    total.errors.to_string(),
                ];
                row(name, cells).style(if total.errors > 0 {
                    Style::new().red()
                } else {
                    Style::new()
                })
            });
    let widths = [Length(7), Fill(1), Fill(1), Length(7), Length(6)];
    table(
        " requests ",
        ["per s", "bytes/s", "latency", "errors"].map(Into::into),
        rows,
        widths,
    )
}

fn draw_flash(frame: &mut Frame, area: Rect, history: &DeviceHistory) {
    let status = &history.status;
    let block = Block::bordered().title(" flash ");
    let [holding, written] = Layout::vertical([Length(1); 2]).areas(block.inner(area));
    frame.render_widget(block, area);
    if status.backing.is_none() {
        return frame.render_widget("no backing store".dim(), holding);
    }
    let [held, room, rate, today] = [
        status.backing_bytes,
        status.backing_size_bytes,
        history.flash_rate as u64,
        status.backing_written_today_bytes,
    ]
    .map(size::format);
    frame.render_widget(Span::raw(format!("{held} of {room}, +{rate}/s")), holding);
    let Some(budget) = status.write_budget_bytes else {
        return frame.render_widget(Span::raw(format!("today {today}, no budget")), written);
    };
    let spent = (status.backing_written_today_bytes as f64 / budget.max(1) as f64).min(1.0);
    let gauge = LineGauge::default()
        .label(format!("today {today} of {}", size::format(budget)))
        .ratio(spent)
        .filled_symbol("█")
        .unfilled_symbol("░")
        .filled_style(if spent < 0.9 {
            Color::Green
        } else {
            Color::Red
        });
    frame.render_widget(gauge, written);
}

fn table<'a>(
    title: &'a str,
    headings: impl IntoIterator<Item = String>,
    rows: impl IntoIterator<Item = Row<'a>>,
    widths: impl IntoIterator<Item = Constraint>,
) -> Table<'a> {
    Table::new(rows, widths)
        .header(row("", headings).bold())
        .block(Block::bordered().title(title))
}

/// A table row: a name, followed by right-aligned figures.
fn row(name: &str, figures: impl IntoIterator<Item = String>) -> Row<'_> {
    let figures = figures
        .into_iter()
        .map(|figure| Line::from(figure).right_aligned());
    Row::new([Line::from(name)].into_iter().chain(figures))
}

fn ratio(data: u64, stored: u64) -> String {
    match data as f64 / stored as f64 {
        _ if stored == 0 => "-".into(),
        ratio @ ..100.0 => format!("{ratio:.1}×"),
        ratio @ ..1000.0 => format!("{ratio:.0}×"),
        _ => ">999×".into(),
    }
}

fn latency(mean: Duration) -> String {
    if mean < Duration::from_micros(10) {
        format!("{mean:.1?}")
    } else {
        format!("{mean:.0?}")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use denseram_device::TierStatus;
    use denseram_size::GIB;
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn screen(columns: u16, rows: u16) -> String {
        let status = Status {
            data_bytes: 3 * GIB,
            memory_bytes: 512 * MIB,
            tiers: [
                (
                    "flash".into(),
                    TierStatus {
                        pages: GIB / PAGE_BYTES,
                        bytes: 256 * MIB,
                    },
                ),
                (
                    "hot".into(),
                    TierStatus {
                        pages: 262_000,
                        bytes: 1001 * MIB + MIB / 2,
                    },
                ),
            ]
            .into(),
            backing: Some("/flash".into()),
            backing_written_today_bytes: 2 * GIB,
            write_budget_bytes: Some(GIB),
            warnings: vec!["the budget is spent\x1b[2J".into()],
            ..Status::default()
        };
        let mut watch = Dashboard::new(None);
        watch.record(Instant::now(), vec![("swap".into(), Ok(status))]);
        drawn(&watch, columns, rows)
    }

    fn drawn(watch: &Dashboard, columns: u16, rows: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(columns, rows)).unwrap();
        terminal.draw(|frame| draw(frame, watch)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn a_key_before_the_first_reading_loses_no_device() {
        let mut watch = Dashboard::new(Some("b".into()));
        watch.select_by(1);
        assert!(drawn(&watch, 80, 24).contains("Waiting"));
        let readings = ["a", "b"].map(|name| (name.into(), Ok(Status::default())));
        watch.record(Instant::now(), readings.into());
        assert_eq!(watch.selected(), 1);
        watch.record(Instant::now(), Vec::new());
        assert!(drawn(&watch, 80, 24).contains("No device"));
    }

    #[test]
    fn every_figure_fits_80_by_24() {
        let screen = screen(80, 24);
        for expected in [
            "data 3 GiB   RAM 512 MiB   density 4.0×",
            "1023.4M  1001.5M",
            "discard",
            "today 2 GiB of 1 GiB █",
            r"the budget is spent\u{1b}[2J",
        ] {
            assert!(screen.contains(expected), "{expected} is not in:\n{screen}");
        }
    }

    #[test]
    fn a_terminal_that_is_too_small_gets_a_message() {
        assert!(screen(40, 10).contains("top needs 74×20"));
        assert!(screen(MIN_COLUMNS, MIN_ROWS).contains("tiers"));
    }
}
