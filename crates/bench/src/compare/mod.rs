//! Runs the same benchmark on several targets: disks, compressed RAM devices and tmpfs.

mod conclusion;
mod mount;
mod prepared;
mod target;
mod zram;

use anyhow::Result;

pub use self::target::CompareTarget;
pub use self::zram::Ext4Recipe;
use super::engine::{BenchPlan, BenchProgress, Benchmark, stop};
use super::phase::Phase;
use super::results::{Measurement, Results, Run, Skipped, rounded};

struct TargetRepeats<'a> {
    target: &'a CompareTarget,
    repeats: Vec<Run>,
    /// The error that prevented a repeat of this target, if any.
    refusal: Option<String>,
}

/// Measures each target `repeats` times, on a new device each time. The targets take turns, so that a
/// temporary slowdown of the machine does not affect only one of them.
pub fn compare(targets: &[CompareTarget], plan: &BenchPlan, repeats: u32) -> Results {
    let new_row = |target| TargetRepeats {
        target,
        repeats: Vec::new(),
        refusal: None,
    };
    let mut rows: Vec<_> = targets.iter().map(new_row).collect();
    for repeat in 1..=repeats {
        for row in rows.iter_mut().filter(|row| row.can_go_on()) {
            let label = format!("{} ({repeat} of {repeats})", row.target.name());
            match stop::check().and_then(|()| measure(row.target, plan, &label)) {
                Ok(run) => row.repeats.push(run),
                Err(error) => row.refusal = Some(format!("{error:#}")),
            }
        }
    }
    let mut results = Results::new(Vec::new());
    let mut measured = Vec::new();
    for row in rows {
        match (combine(&row.repeats), row.refusal) {
            (Some(mut run), refusal) => {
                run.incomplete = run.incomplete.or(refusal);
                results.runs.push(run);
                measured.push(row.target);
            }
            (None, refusal) => results.skipped.push(Skipped {
                name: row.target.name().into(),
                reason: refusal.unwrap_or_default(),
            }),
        }
    }
    results.conclusion = conclusion::of(&Vec::from_iter(measured.into_iter().zip(&results.runs)));
    results
}

impl TargetRepeats<'_> {
    fn can_go_on(&self) -> bool {
        self.refusal.is_none() && self.repeats.iter().all(|run| run.incomplete.is_none())
    }
}

fn measure(target: &CompareTarget, plan: &BenchPlan, label: &str) -> Result<Run> {
    let mut prepared = target.set_up(plan)?;
    let benchmark = Benchmark {
        plan,
        directory: prepared.directory(),
        progress: &BenchProgress::labelled(label),
        rendezvous: None,
        device_memory: Some(&|| prepared.memory_bytes()),
    };
    let mut run = benchmark.run(target.name());
    run.device = prepared.description();
    if let Err(error) = prepared.take_down() {
        let earlier = run.incomplete.map_or_else(String::new, |it| it + "; ");
        run.incomplete = Some(format!("{earlier}{error:#}"));
    }
    Ok(run)
}

/// Combines the repeats into one run that has the median of each phase. `None` if there are no repeats.
fn combine(repeats: &[Run]) -> Option<Run> {
    let mut memory: Vec<u64> = repeats.iter().filter_map(|run| run.memory_bytes).collect();
    memory.sort_unstable();
    Some(Run {
        phases: Phase::all()
            .filter_map(|phase| Some((phase, median(repeats, phase)?)))
            .collect(),
        memory_bytes: memory.get(memory.len() / 2).copied(),
        incomplete: repeats.last()?.incomplete.clone(),
        ..repeats.first()?.clone()
    })
}

fn median(repeats: &[Run], phase: Phase) -> Option<Measurement> {
    let mut ranked: Vec<(f64, &Measurement)> = (repeats.iter())
        .filter_map(|run| run.rate(phase).zip(run.phases.get(&phase)))
        .collect();
    let repeat_rates = ranked.iter().map(|it| it.0).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (upper, _) = ranked.get(ranked.len() / 2)?;
    let (lower, middle) = ranked[(ranked.len() - 1) / 2];
    Some(Measurement {
        rate: Some(rounded(lower.midpoint(*upper))),
        repeat_rates,
        ..middle.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn combined(rates: &[f64]) -> Measurement {
        let run = |&rate: &f64| {
            let measured = Measurement {
                rate: Some(rate),
                ..Measurement::default()
            };
            Run {
                phases: [(Phase::Seeks, measured)].into(),
                ..Run::default()
            }
        };
        let repeats: Vec<_> = rates.iter().map(run).collect();
        combine(&repeats).unwrap().phases[&Phase::Seeks].clone()
    }

    #[test]
    fn repeats_give_their_median_and_range() {
        let odd = combined(&[90.0, 10.0, 20.0]);
        assert_eq!((odd.rate, odd.range()), (Some(20.0), Some((10.0, 90.0))));
        assert_eq!(combined(&[40.0, 10.0, 20.0, 90.0]).rate, Some(30.0));
        assert_eq!(combined(&[7.0]).range(), None);
    }
}
