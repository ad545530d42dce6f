//! Imports anything-sync-daemon's `asd.conf`. Each directory in `WHATTOSYNC` becomes a kept directory.

use std::path::Path;

use denseram_device::DEFAULT_MOUNT_SIZE;

use super::draft::Draft;
use super::shell::{self, ShellVariables};
use super::values::kept_directory;
use crate::text::{FileLocation, Text};

const DIRECTORIES: &str = "WHATTOSYNC";

/// True if `line` sets the variable that only anything-sync-daemon has.
pub fn is_own_syntax(line: &str) -> bool {
    shell::assigned_names(line).contains(&DIRECTORIES)
}

pub fn read(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let mut variables = ShellVariables::read(text, &mut draft.notes)?;
    for directory in variables.take_array(DIRECTORIES)? {
        let mut disk = kept_directory(Path::new(&directory.text), &directory.place);
        disk.set("size", DEFAULT_MOUNT_SIZE, &directory.place);
        draft.add_directory(disk)?;
    }
    let note = "anything-sync-daemon has no sizes, so each directory gets half of RAM, as a tmpfs \
                would; only its files take RAM";
    draft.notes.add(&FileLocation::whole(&text.path), note);
    variables.note_the_rest(&mut draft.notes, |name| match name {
        "VOLATILE" => Some("is not needed: each directory has a disk of its own"),
        "USE_OVERLAYFS" => {
            Some("has no equivalent: a directory is kept in RAM whole, not just its changes")
        }
        "USE_BACKUPS" | "BACKUP_LIMIT" => Some("is not needed: a sync is all or nothing"),
        "ENABLE_HARDLINK_SAFETY_CHECK" => {
            Some("has no equivalent; a sync keeps the hard links within a directory")
        }
        _ => None,
    });
    Ok(())
}
