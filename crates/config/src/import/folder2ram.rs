//! Imports `folder2ram.conf`, whose rows are `tmpfs DIRECTORY OPTIONS`. Each becomes a kept directory.

use std::path::Path;

use denseram_device::{DEFAULT_MOUNT_SIZE, amount};
use denseram_size::{self as size, MIB};

use super::draft::Draft;
use super::notes::ImportNotes;
use super::values::{kept_directory, kernel_size, set_options, with_ext4_overhead};
use crate::fstab::IGNORED;
use crate::section::{Section, Setting};
use crate::text::{FileLocation, Text};

/// True if `line` looks like a row of folder2ram's. A tmpfs line of fstab has more fields.
pub fn is_own_syntax(line: &str) -> bool {
    match fields(line)[..] {
        ["tmpfs", directory] => directory.starts_with('/'),
        ["tmpfs", directory, options] => {
            directory.starts_with('/') && !options.starts_with("tmpfs")
        }
        _ => false,
    }
}

pub fn read(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    for (place, line) in text.statements() {
        let (kind, directory, options) = match fields(line)[..] {
            [kind, directory] if directory.starts_with('/') => (kind, directory, ""),
            [kind, directory, options] if directory.starts_with('/') => (kind, directory, options),
            _ => return Err(place.error("this is not a row like `tmpfs /var/log size=64M`, with two tabs between the fields")),
        };
        if kind != "tmpfs" {
            let note = format!("{directory} is left out: folder2ram mounts only tmpfs, not {kind}");
            draft.notes.add(&place, note);
            continue;
        }
        if !line.contains("\t\t") {
            let note = "folder2ram 0.4 stops at a row without two tabs between its fields; it is imported as meant";
            draft.notes.add(&place, note);
        }
        let mut disk = kept_directory(Path::new(directory), &place);
        apply_options(&mut disk, options, &mut draft.notes)?;
        draft.add_directory(disk)?;
    }
    let file = FileLocation::whole(&text.path);
    let sizes =
        "each size is the tmpfs's, by default half of RAM, and a quarter more for ext4's tables";
    let syncs = "changes are synced every hour; to sync only at shutdown as folder2ram does, add \
                 sync-interval = \"never\"";
    [sizes, syncs]
        .iter()
        .for_each(|note| draft.notes.add(&file, note));
    Ok(())
}

/// Splits a row at its tabs, so that a directory's name may have spaces. Where the tabs have become spaces, as
/// in a pasted row, it splits at those.
fn fields(line: &str) -> Vec<&str> {
    let has_tabs = line.contains("\t\t");
    let fields = line
        .split(|c: char| c == '\t' || !has_tabs && c.is_whitespace())
        .map(str::trim);
    fields
        .filter(|it| !it.is_empty())
        .take_while(|it| !it.starts_with('#'))
        .collect()
}

/// Applies the mount options of a tmpfs.
fn apply_options(disk: &mut Section, options: &str, notes: &mut ImportNotes) -> anyhow::Result<()> {
    let place = disk.place.clone();
    let (mut capacity, mut others) = (String::from(DEFAULT_MOUNT_SIZE), Vec::new());
    for option in options.split(',').map(str::trim) {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        match key {
            "size" => capacity = kernel_size(value, &place)?,
            "nr_blocks" => {
                let blocks = size::parse(value).map_err(|problem| place.error(problem))?;
                capacity = amount::write(blocks.saturating_mul(rustix::param::page_size() as u64));
            }
            "mode" | "uid" | "gid" => {
                notes.add(
                    &place,
                    format!("{option} is not needed: a kept directory keeps its owner and mode"),
                );
            }
            _ if key == "nr_inodes" || IGNORED.contains(&key) => {
                notes.add(&place, format!("the option {option} has no equivalent"));
            }
            _ => others.push(option),
        }
    }
    let capacity = match size::parse(&capacity) {
        // For tmpfs, a size of 0 means no limit.
        Ok(0) => "100%".into(),
        Ok(..MIB) => "1M".into(),
        _ => capacity,
    };
    disk.set("size", with_ext4_overhead(&capacity), &place);
    set_options(
        disk,
        &Setting {
            text: others.join(","),
            place,
        },
        notes,
    );
    Ok(())
}
