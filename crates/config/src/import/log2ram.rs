//! Imports `/etc/log2ram.conf`. Each of its paths becomes a kept (persistent) directory.

use std::path::Path;

use super::draft::Draft;
use super::shell::ShellVariables;
use super::values::{
    kept_directory, kernel_size, set_algorithm, set_disk_limit, with_ext4_overhead,
};
use crate::section::Setting;
use crate::text::{FileLocation, Text};

pub fn read(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let mut variables = ShellVariables::read(text, &mut draft.notes)?;
    let file = FileLocation::whole(&text.path);
    let is_zram = match variables.take("ZL2R")? {
        Some(Setting { text, place }) if text != "true" && text != "false" => {
            let note = "is not exactly `true`, so log2ram uses a tmpfs";
            draft.notes.add(&place, format!("ZL2R={text} {note}"));
            false
        }
        flag => flag.is_some_and(|it| it.text == "true"),
    };
    // log2ram's script has a default only for the path. The other defaults are from its packaged file.
    let mut take = |name, default: &str| {
        let (text, place) = (default.into(), file.clone());
        anyhow::Ok(variables.take(name)?.unwrap_or(Setting { text, place }))
    };
    let (paths, ram) = (take("PATH_DISK", "/var/log")?, take("SIZE", "128M")?);
    let (capacity, algorithm) = (take("LOG_DISK_SIZE", "256M")?, take("COMP_ALG", "")?);
    for path in paths
        .text
        .split(';')
        .map(str::trim)
        .filter(|it| !it.is_empty())
    {
        let mut disk = kept_directory(Path::new(path), &paths.place);
        disk.set("mount-options", "noexec", &file);
        let Setting { text, place } = if is_zram { &capacity } else { &ram };
        disk.set(
            "size",
            with_ext4_overhead(&kernel_size(text, place)?),
            place,
        );
        if is_zram {
            set_disk_limit(&mut disk, &ram.text, &ram.place)?;
            set_algorithm(
                &mut disk,
                &algorithm.text,
                &algorithm.place,
                &mut draft.notes,
            );
        }
        draft.add(disk)?;
    }
    if !is_zram {
        let note = "the size is the tmpfs's and a quarter more, for ext4's tables and directories; logs \
                    compress well, so several times as much would cost no more RAM";
        draft.notes.add(&ram.place, note);
    }
    let note =
        "changes are synced every hour; for log2ram's once a day, add sync-interval = \"1d\"";
    draft.notes.add(&file, note);
    variables.note_the_rest(&mut draft.notes, |name| match name {
        "USE_RSYNC" => Some("is not needed: a sync writes only what changed"),
        _ => None,
    });
    Ok(())
}
