//! Lays out one column of the summary as a chart. Positions are percentages of its width.

use denseram_size::MIB;

use super::summary::{Cell, SummaryColumn};
use crate::phase::Phase;
use crate::results::Run;

/// If the largest value is more than this many times the smallest, the axis is logarithmic. On a linear axis
/// the shortest bar would be too short to read.
const WIDEST_LINEAR_RATIO: f64 = 30.0;
const MAX_TICKS: usize = 6;
/// The number of `.colourN` classes in `report.css`.
const COLOURS: usize = 6;

pub struct Chart<'a> {
    pub title: &'a str,
    pub unit: &'static str,
    /// True for a logarithmic axis. Its values are drawn as dots, because it has no zero for a bar to start
    /// from.
    pub is_log: bool,
    pub ticks: Vec<Tick>,
    pub marks: Vec<Mark<'a>>,
}

pub struct Tick {
    pub position: f64,
    pub label: String,
}

pub struct Mark<'a> {
    pub label: &'a str,
    pub cell: &'a Cell,
    pub colour: usize,
    pub position: Option<f64>,
    pub is_lower_bound: bool,
    /// The positions of the slowest and the fastest repeat.
    pub range: Option<(f64, f64)>,
}

/// One run's value, before it is scaled to the axis.
struct ChartValue {
    value: Option<f64>,
    is_lower_bound: bool,
    range: Option<(f64, f64)>,
}

impl ChartValue {
    fn of(run: &Run, phase: Option<Phase>) -> Self {
        let measured = phase.and_then(|phase| run.phases.get(&phase));
        Self {
            value: match phase {
                Some(_) => measured.and_then(|it| it.rate.or(it.rate_at_least)),
                None => run.memory_bytes.map(|bytes| bytes as f64),
            },
            is_lower_bound: measured.is_some_and(|it| it.rate.is_none()),
            range: measured.and_then(|it| it.range()),
        }
    }
}

impl<'a> Chart<'a> {
    pub fn new(column: &'a SummaryColumn, runs: &[Run], labels: &'a [String]) -> Self {
        let (unit, scale) = match column.phase {
            None => ("MiB, less is better", MIB as f64),
            Some(Phase::Seeks) => ("seeks a second", 1.0),
            Some(phase) if phase.moves_bytes() => ("MiB a second", 1024.0),
            Some(_) => ("files a second", 1.0),
        };
        let points: Vec<_> = runs
            .iter()
            .map(|run| ChartValue::of(run, column.phase))
            .collect();
        let extremes = points
            .iter()
            .flat_map(|it| [it.value, it.range.map(|range| range.1)]);
        let axis = Axis::covering(extremes.flatten().map(|value| value / scale));
        let place = |value: f64| axis.position(value / scale);
        let mark = |(index, point): (usize, &ChartValue)| Mark {
            label: &labels[index],
            cell: &column.cells[index],
            colour: index % COLOURS,
            position: point.value.map(place),
            is_lower_bound: point.is_lower_bound,
            range: point.range.map(|(low, high)| (place(low), place(high))),
        };
        let marks = points.iter().enumerate().map(mark);
        Self {
            title: &column.title,
            unit,
            is_log: matches!(axis, Axis::Log { .. }),
            ticks: axis.ticks(),
            marks: marks.filter(|mark| !mark.cell.value.is_empty()).collect(),
        }
    }
}

#[derive(Debug, PartialEq)]
enum Axis {
    /// From zero, in `steps` steps of size `step`.
    Linear { step: f64, steps: u32 },
    /// From 10^`low` to 10^`high`.
    Log { low: i32, high: i32 },
}

impl Axis {
    fn covering(values: impl Iterator<Item = f64> + Clone) -> Self {
        let positive = values.filter(|&value| value > 0.0);
        let least = positive.clone().reduce(f64::min).unwrap_or(1.0);
        let most = positive.reduce(f64::max).unwrap_or(1.0);
        if most / least > WIDEST_LINEAR_RATIO {
            let (low, high) = (least.log10().floor() as i32, most.log10().ceil() as i32);
            return Self::Log { low, high };
        }
        let rough = most / (MAX_TICKS - 1) as f64;
        let decade = 10f64.powf(rough.log10().floor());
        let mut round_steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade);
        let step = round_steps
            .find(|&step| step >= rough)
            .unwrap_or(10.0 * decade);
        let steps = (most / step).ceil() as u32;
        Self::Linear { step, steps }
    }

    fn position(&self, value: f64) -> f64 {
        let share = match *self {
            Self::Linear { step, steps } => value / (step * f64::from(steps)),
            Self::Log { low, high } => (value.log10() - f64::from(low)) / f64::from(high - low),
        };
        (share.clamp(0.0, 1.0) * 1000.0).round() / 10.0
    }

    fn ticks(&self) -> Vec<Tick> {
        let values: Vec<f64> = match *self {
            Self::Linear { step, steps } => (0..=steps.min(MAX_TICKS as u32))
                .map(|it| step * f64::from(it))
                .collect(),
            Self::Log { low, high } => {
                let stride = ((high - low + 1) as usize).div_ceil(MAX_TICKS);
                (low..=high)
                    .step_by(stride)
                    .map(|it| 10f64.powi(it))
                    .collect()
            }
        };
        let tick = |value: f64| Tick {
            position: self.position(value),
            // Converting to f32 hides rounding errors such as 0.30000000000000004.
            label: match value {
                1e6.. => format!("{}M", (value / 1e6) as f32),
                1e4.. => format!("{}k", (value / 1e3) as f32),
                _ => (value as f32).to_string(),
            },
        };
        values.into_iter().map(tick).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> Vec<String> {
        axis.ticks().into_iter().map(|tick| tick.label).collect()
    }

    #[test]
    fn close_rates_get_a_linear_axis_from_zero() {
        let axis = Axis::covering([9.5, 37.0, 96.8].into_iter());
        assert_eq!(labels(&axis), ["0", "20", "40", "60", "80", "100"]);
        assert_eq!(axis.position(37.0), 37.0);
    }

    #[test]
    fn distant_rates_get_a_log_axis_on_which_zero_has_a_place() {
        let axis = Axis::covering([0.0, 65.9, 13728.4].into_iter());
        assert_eq!(labels(&axis), ["10", "100", "1000", "10k", "100k"]);
        assert_eq!([0.0, 1000.0].map(|it| axis.position(it)), [0.0, 50.0]);
    }
}
