//! Imports zram-config's `/etc/ztab`, which has one row for each device.

use std::path::Path;

use denseram_size as size;

use super::draft::Draft;
use super::values::{
    allow_dev_and_suid, kept_directory, kernel_size, note_sysctl, set_algorithm, set_disk_limit,
    set_limit, set_priority, with_ext4_overhead,
};
use crate::section::Section;
use crate::text::Text;

const SWAP_ROW: &str = "swap ALG MEM_LIMIT DISK_SIZE PRIORITY PAGE-CLUSTER SWAPPINESS";

/// True if `line` looks like a row of a ztab.
pub fn is_own_syntax(line: &str) -> bool {
    matches!(fields(line)[..], ["swap" | "dir" | "log", _, limit, _, ..] if size::parse(limit).is_ok())
}

pub fn read(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let mut has_swap = false;
    for (place, line) in text.statements() {
        let notes = &mut draft.notes;
        match fields(line)[..] {
            ["swap", _, _, _, ..] if has_swap => {
                notes.add(
                    &place,
                    "this row is left out: zram-config skips every swap row after the first",
                );
            }
            ["swap", algorithm, limit, size, ref rest @ ..] if rest.len() <= 3 => {
                has_swap = true;
                let mut swap = Section::new("swap", place.clone());
                swap.set("size", kernel_size(size, &place)?, &place);
                set_limit(&mut swap, limit, &place)?;
                set_algorithm(&mut swap, algorithm, &place, notes);
                if let Some(priority) = rest.first() {
                    set_priority(&mut swap, priority, &place)?;
                }
                for (knob, value) in ["page-cluster", "swappiness"]
                    .iter()
                    .zip(rest.iter().skip(1))
                {
                    note_sysctl(knob, value, &place, notes);
                }
                draft.add(swap)?;
            }
            [
                kind @ ("dir" | "log"),
                algorithm,
                limit,
                size,
                directory,
                ..,
            ] => {
                let mut disk = kept_directory(Path::new(directory), &place);
                disk.set(
                    "size",
                    with_ext4_overhead(&kernel_size(size, &place)?),
                    &place,
                );
                allow_dev_and_suid(&mut disk);
                set_disk_limit(&mut disk, limit, &place)?;
                set_algorithm(&mut disk, algorithm, &place, notes);
                let note =
                    "is kept in RAM whole, not just its changes, so the size must hold all of it";
                notes.add(&place, format!("{directory} {note}"));
                if kind == "log" {
                    notes.add(
                        &place,
                        "rotated logs stay there too, unless logrotate has an olddir",
                    );
                }
                draft.add_directory(disk)?;
            }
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
