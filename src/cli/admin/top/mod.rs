//! `denseram top`: a live view of one device at a time.

mod history;
mod view;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use denseram_device as device;
use history::Dashboard;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use super::readings::{Reading, read_all};
use super::stop_signals::catch_stop_signals;

/// The longest delay before the main loop notices a new reading or a signal.
const TICK: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
#[command(after_help = "Keys: Tab or the arrows choose a device; q quits.")]
pub struct TopArgs {
    /// The device to show first
    #[arg(value_parser = device::parse_name)]
    name: Option<String>,
    /// The time between readings, from 100ms to 1h
    #[arg(short = 'd', long, value_name = "DURATION", default_value = "1s")]
    #[arg(value_parser = parse_interval)]
    interval: Duration,
}

type TimedReadings = (Instant, anyhow::Result<Vec<Reading>>);

pub fn run(args: &TopArgs) -> anyhow::Result<ExitCode> {
    if !io::stdout().is_terminal() {
        bail!(
            "top needs a terminal; for a script, use `denseram list --json` or `denseram metrics`"
        );
    }
    if let Some(name) = &args.name {
        device::status(name)?;
    }
    let signalled = catch_stop_signals()?;
    let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
    let watch = Dashboard::new(args.name.clone());
    let outcome = show(
        &mut terminal,
        watch,
        &spawn_status_reader(args.interval),
        &signalled,
    );
    ratatui::restore();
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Reads the status of all devices every `interval`. This runs on its own thread, so that a device that hangs
/// does not freeze the keyboard.
fn spawn_status_reader(interval: Duration) -> Receiver<TimedReadings> {
    let (sender, receiver) = mpsc::sync_channel(1);
    thread::spawn(move || {
        while sender.send((Instant::now(), read_all())).is_ok() {
            thread::sleep(interval);
        }
    });
    receiver
}

fn show(
    terminal: &mut DefaultTerminal,
    mut watch: Dashboard,
    samples: &Receiver<TimedReadings>,
    signalled: &AtomicBool,
) -> anyhow::Result<()> {
    while !signalled.load(Relaxed) {
        if let Ok((time, readings)) = samples.try_recv() {
            watch.record(time, readings?);
        } else if !event::poll(TICK)? {
            continue;
        } else if let Event::Key(key) = event::read()? {
            match key.code {
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Tab | KeyCode::Right | KeyCode::Down => watch.select_by(1),
                KeyCode::BackTab | KeyCode::Left | KeyCode::Up => watch.select_by(-1),
                _ => {}
            }
        }
        terminal.draw(|frame| view::draw(frame, &watch))?;
    }
    Ok(())
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    // A bare number is seconds, as for top(1).
    let seconds = text
        .parse()
        .ok()
        .and_then(|number| Duration::try_from_secs_f64(number).ok());
    seconds
        .or_else(|| denseram_device::parse_duration(text).ok())
        .filter(|interval| (TICK..=LONGEST_INTERVAL).contains(interval))
        .ok_or_else(|| "give a time from 100ms to 1h, such as 2s".into())
}
