//! Summarises a comparison in sentences, and warns about results that look better than they really are.

use denseram_size as size;

use super::CompareTarget;
use crate::phase::Phase::{self, *};
use crate::report::figure;
use crate::results::{Measurement, Run};

/// Two rates count as equal if they differ by less than this factor, or if the ranges of their repeats
/// overlap.
const MIN_SIGNIFICANT_FACTOR: f64 = 1.1;
/// The highest lz4 ratio that counts as realistic. Real files and heaps compress 2:1 to 4:1.
const MAX_REALISTIC_RATIO: f64 = 6.0;

type TargetResult<'a> = (&'a CompareTarget, &'a Run);

/// At most one sentence on speed and one on memory, followed by any warnings.
pub fn of(rows: &[TargetResult]) -> Vec<String> {
    let find =
        |test: fn(&CompareTarget) -> bool| rows.iter().find(|row| test(row.0)).map(|row| row.1);
    let disk = find(|it| matches!(it, CompareTarget::Directory { .. }));
    let own = find(|it| matches!(it, CompareTarget::Denseram));
    let tmpfs = find(|it| matches!(it, CompareTarget::Tmpfs));
    let mut lines = Vec::new();
    match (disk, own, tmpfs) {
        (Some(disk), Some(own), _) => lines.extend(speed(own, disk).map(|(facts, gains)| {
            let meaning = match gains {
                Gains::All => "work that waits for that disk would gain from it",
                Gains::Some => "it gains only for some kinds of work",
                Gains::None => "it would spare that disk writes, but gain no speed",
            };
            format!("{facts}, so {meaning}.")
        })),
        (Some(disk), None, Some(tmpfs)) => lines.extend(speed(tmpfs, disk).map(|(facts, _)| {
            format!("{facts}. denseram was not measured, and would gain less than that.")
        })),
        _ => {}
    }
    lines.extend(own.and_then(|own| memory(own, rows)));
    lines.extend(data_warning(rows));
    lines.extend(rows.iter().filter_map(|&row| cache_warning(row)));
    lines
}

/// In how many of the compared phases a target is faster than the disk.
enum Gains {
    All,
    Some,
    None,
}

fn speed(run: &Run, disk: &Run) -> Option<(String, Gains)> {
    let (mut clauses, mut faster) = (Vec::new(), 0);
    for (phase, verb) in [
        (PutBlock, "writes"),
        (GetBlock, "reads"),
        (Seeks, "seeks"),
        (SeqCreate, "creates files"),
    ] {
        // Mention file creation only if there are no large-file results.
        let counts = phase != SeqCreate || clauses.is_empty();
        let pair = run.phases.get(&phase).zip(disk.phases.get(&phase));
        match pair
            .filter(|_| counts)
            .and_then(|(own, base)| factor(own, base))
        {
            Some(1.0) => clauses.push(format!("{verb} about as fast")),
            Some(factor @ ..1.0) => {
                clauses.push(format!("{verb} {} times slower", figure(factor.recip())));
            }
            Some(factor) => {
                faster += 1;
                clauses.push(format!("{verb} {} times as fast", figure(factor)));
            }
            None => {}
        }
    }
    let gains = match faster {
        0 => Gains::None,
        _ if faster == clauses.len() => Gains::All,
        _ => Gains::Some,
    };
    let (name, base) = (&run.name, &disk.name);
    Some((
        format!("Compared with {base}, {name} {}", listed(&clauses)?),
        gains,
    ))
}

/// The rate of `own` divided by that of `base`, or exactly 1 if the two count as equal. `None` if a rate is
/// missing or 0.
fn factor(own: &Measurement, base: &Measurement) -> Option<f64> {
    let is_positive = |rate: &f64| *rate > 0.0;
    let factor = own.rate.filter(is_positive)? / base.rate.filter(is_positive)?;
    let ranges = own.range().zip(base.range());
    let overlaps = ranges.is_some_and(|(own, base)| own.0 <= base.1 && base.0 <= own.1);
    let is_near = factor.max(factor.recip()) < MIN_SIGNIFICANT_FACTOR;
    Some(if overlaps || is_near { 1.0 } else { factor })
}

fn memory(own: &Run, rows: &[TargetResult]) -> Option<String> {
    let file = size::format(own.settings.large_file?.size_bytes);
    let held = size::format(own.memory_bytes?);
    let peers = rows
        .iter()
        .filter(|row| matches!(row.0, CompareTarget::Zram(_) | CompareTarget::Tmpfs));
    let peers = peers.filter_map(|(_, run)| {
        Some(format!(
            "{} on {}",
            size::format(run.memory_bytes?),
            run.name
        ))
    });
    let against = listed(&Vec::from_iter(peers)).map(|peers| format!(", against {peers}"));
    let against = against.unwrap_or_default();
    Some(format!(
        "Just written, the file of {file} takes {held} of RAM on denseram{against}."
    ))
}

fn data_warning(rows: &[TargetResult]) -> Option<String> {
    let ratio = rows
        .first()?
        .1
        .data_lz4_ratio
        .filter(|&it| it > MAX_REALISTIC_RATIO)?;
    Some(format!(
        "Warning: this data compresses {ratio:.0}:1, far better than most, which flatters each row \
         that compresses; try --data mixed, or a file of your own."
    ))
}

fn cache_warning((target, run): TargetResult) -> Option<String> {
    let name = &run.name;
    let machine = run.machine.as_ref();
    let file_system = machine.and_then(|it| it.file_system.as_deref());
    let source = machine
        .and_then(|it| it.mount_source.as_deref())
        .unwrap_or_default();
    let is_cached = |phase: &Phase| {
        run.phases
            .get(phase)
            .is_some_and(|it| it.cached == Some(true))
    };
    let cached = [PutBlock, Rewrite, GetBlock, Seeks]
        .into_iter()
        .filter(is_cached);
    let cached = Vec::from_iter(cached.map(|phase| phase.title().to_lowercase()));
    let warning = match (target, listed(&cached)) {
        (CompareTarget::Tmpfs, _) => return None,
        _ if file_system == Some("tmpfs") => {
            format!("{name} is itself tmpfs; name a directory on a disk")
        }
        (_, Some(phases)) => {
            format!("the page cache flatters {name} in {phases}; try a larger -s, or -D")
        }
        _ if file_system == Some("zfs") => format!("ZFS's own cache may flatter {name}"),
        _ if source.starts_with("/dev/vd") || source.starts_with("/dev/xvd") => {
            format!("{name} is a virtual disk, which its host's cache may flatter")
        }
        _ => return None,
    };
    Some(format!("Warning: {warning}."))
}

/// Joins items as in `a, b and c`. `None` if there are no items.
fn listed(items: &[String]) -> Option<String> {
    Some(match items.split_last()? {
        (only, []) => only.clone(),
        (last, others) => format!("{} and {last}", others.join(", ")),
    })
}

#[cfg(test)]
mod tests {
    use denseram_size::MIB;

    use super::*;
    use crate::results::LargeFile;

    /// A run with the given rates for block writes, block reads and seeks. Its repeats vary by ±20%.
    fn run(target: &CompareTarget, rates: [f64; 3], held: u64) -> Run {
        let measured = rates.map(|rate| Measurement {
            rate: Some(rate),
            repeat_rates: vec![0.8 * rate, rate, 1.2 * rate],
            ..Measurement::default()
        });
        let mut run = Run {
            name: target.name().into(),
            phases: [PutBlock, GetBlock, Seeks]
                .into_iter()
                .zip(measured)
                .collect(),
            memory_bytes: Some(held * MIB),
            data_lz4_ratio: Some(2.5),
            ..Run::default()
        };
        run.settings.large_file = Some(LargeFile {
            size_bytes: 64 * MIB,
            chunk_bytes: None,
            seeks: 1,
            seekers: None,
        });
        run
    }

    fn concluded(own_rates: [f64; 3], change_disk: fn(&mut Run)) -> Vec<String> {
        let (name, path) = ("disk".into(), ".".into());
        let targets = [
            CompareTarget::Directory { name, path },
            CompareTarget::Denseram,
            CompareTarget::Tmpfs,
        ];
        let mut runs = [
            run(&targets[0], [100.0; 3], 0),
            run(&targets[1], own_rates, 30),
            run(&targets[2], [9000.0; 3], 64),
        ];
        change_disk(&mut runs[0]);
        runs[2]
            .phases
            .values_mut()
            .for_each(|it| it.cached = Some(true));
        of(&Vec::from_iter(targets.iter().zip(&runs)))
    }

    #[test]
    fn the_sentences_follow_the_figures() {
        assert_eq!(
            concluded([800.0, 250.0, 16900.0], |_| {}),
            [
                "Compared with disk, denseram writes 8 times as fast, reads 2.50 times as fast and \
                 seeks 169 times as fast, so work that waits for that disk would gain from it.",
                "Just written, the file of 64 MiB takes 30 MiB of RAM on denseram, against 64 MiB on tmpfs."
            ]
        );
        assert!(concluded([50.0, 100.0, 900.0], |_| {})[0].ends_with("some kinds of work."));
        let within_the_spread = &concluded([50.0, 130.0, 100.0], |_| {})[0];
        assert!(within_the_spread.contains("reads about as fast"));
        assert!(within_the_spread.ends_with("gain no speed."));
    }

    #[test]
    fn a_lower_rate_is_called_slower() {
        let speed = &concluded([43.4, 0.0, 900.0], |_| {})[0];
        assert!(
            speed.contains("writes 2.30 times slower and seeks 9 times as fast"),
            "{speed}"
        );
    }

    #[test]
    fn flattering_data_and_caches_are_warned_of() {
        let lines = concluded([800.0; 3], |disk| {
            disk.data_lz4_ratio = Some(120.0);
            disk.phases.get_mut(&Seeks).unwrap().cached = Some(true);
        });
        assert_eq!(lines.len(), 4, "{lines:?}");
        assert!(lines[2].starts_with("Warning: this data compresses 120:1"));
        assert!(lines[3].starts_with("Warning: the page cache flatters disk in seeks;"));
    }
}
