//! zram-config's /etc/ztab: one row for each device.

use super::{Draft, set_algorithm, set_priority};
use crate::amount;
use crate::config::section::Section;
use crate::config::text::{Place, Text};
use crate::size;

const SWAP_ROW: &str = "swap ALG MEM_LIMIT DISK_SIZE PRIORITY PAGE-CLUSTER SWAPPINESS";

/// Whether a line looks like a row.
pub fn owns(line: &str) -> bool {
    matches!(fields(line)[..], ["swap" | "dir" | "log", _, limit, _, ..] if size::parse(limit).is_ok())
}

pub fn read(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    for (place, line) in text.statements() {
        match fields(line)[..] {
            ["swap", algorithm, limit, size, ref rest @ ..] if rest.len() <= 3 => {
                let name = match draft.sections.len() {
                    0 => "swap".into(),
                    earlier => format!("swap{}", earlier + 1),
                };
                let swap = Section::among(&mut draft.sections, &name, &place)?;
                swap.set("size", amount::write(bytes(size, &place)?), &place);
                if let limit @ 1.. = bytes(limit, &place)? {
                    swap.set("limit", amount::write(limit), &place);
                }
                set_algorithm(swap, algorithm, &place, &mut draft.notes);
                if let Some(priority) = rest.first() {
                    set_priority(swap, priority, &place)?;
                }
                for (knob, value) in ["page-cluster", "swappiness"]
                    .iter()
                    .zip(rest.iter().skip(1))
                {
                    let note = format!("put vm.{knob} = {value} in a file in /etc/sysctl.d");
                    draft
                        .notes
                        .add(&place, format!("denseram sets no {knob}; {note}"));
                }
            }
            [kind @ ("dir" | "log"), _, _, _, directory, ..] => draft.notes.add(
                &place,
                format!(
                    "the {kind} row for {directory} has no equivalent: a denseram mount starts \
                     empty and is never copied back to disk"
                ),
            ),
            _ => return Err(place.error(format!("this is not a row like `{SWAP_ROW}`"))),
        }
    }
    Ok(())
}

fn fields(line: &str) -> Vec<&str> {
    let words = line
        .split_whitespace()
        .take_while(|word| !word.starts_with('#'));
    words.map(|word| word.trim_matches(['"', '\''])).collect()
}

fn bytes(text: &str, place: &Place) -> anyhow::Result<u64> {
    size::parse(text).map_err(|problem| place.error(problem))
}
