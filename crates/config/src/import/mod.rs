//! Converts other tools' set-ups to a denseram configuration. No command in their files is ever run.
//!
//! A new tool needs a module that converts its files, and an entry in `tool`, `tool_file` and `recognise`.

mod asd;
mod defaults;
mod densify;
mod draft;
mod folder2ram;
mod generator;
mod ini;
mod layers;
mod log2ram;
mod machine;
mod notes;
mod recognise;
mod running;
mod shell;
mod step;
mod swap_files;
mod switch_off;
mod systemd_swap;
mod tool;
mod tool_file;
mod udev;
mod values;
mod zram_init;
mod ztab;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, bail};

use self::draft::Draft;
pub use self::draft::OldValues;
pub use self::step::Step;
pub use self::switch_off::SwitchOff;
pub use self::tool::Tool;
use crate::device::{DeviceConfig, validate_sections};
use crate::host::Host;
use crate::section::Section;
use crate::text::FileLocation;

/// What to write, and what to turn off, to move to denseram. Making a plan changes and prints nothing.
pub struct ImportPlan {
    /// The text of the new configuration file.
    pub toml: String,
    /// The devices that the new configuration describes on this host.
    pub devices: Vec<DeviceConfig>,
    /// What the old tools had set, by the name of each device.
    pub old_values: BTreeMap<String, OldValues>,
    /// One line for each setting that was changed or has no equivalent.
    pub notes: Vec<String>,
    /// The tools whose files were read.
    pub tools: Vec<Tool>,
    pub switch_off: SwitchOff,
}

/// Imports one tool's file, a system whose root directory is `path`, or this machine if `path` is `None`. If
/// `tool` is `None`, the tool that a file belongs to is detected.
pub fn import(path: Option<&Path>, tool: Option<Tool>, host: Host) -> anyhow::Result<ImportPlan> {
    let mut draft = Draft {
        ram: host.ram,
        ..Draft::default()
    };
    let source = path.unwrap_or(Path::new("/"));
    match path.map(layers::main_file_of) {
        None => read_machine(&mut draft, source)?,
        Some(directory) if directory.is_dir() && tool.is_none() => {
            read_directory(&mut draft, &directory)?
        }
        Some(main) => tool_file::detect_and_read(&mut draft, source, &main, tool)?,
    }
    finish(draft, path, host)
}

/// Imports the running machine whose root directory is `root`, for a set-up that leaves the old one intact. It
/// uses none of the old tools' swap files, and its text has no commands to turn the old tools off.
pub fn import_beside(root: &Path, host: Host) -> anyhow::Result<ImportPlan> {
    let mut draft = Draft {
        ram: host.ram,
        leaves_old_set_up: true,
        ..Draft::default()
    };
    read_machine(&mut draft, root)?;
    draft.rename_backing_files();
    finish(draft, None, host)
}

/// `path` is what was imported, or `None` for this machine.
fn finish(mut draft: Draft, path: Option<&Path>, host: Host) -> anyhow::Result<ImportPlan> {
    let source = path.unwrap_or(Path::new("/"));
    let as_they_were = validate_sections(&draft.sections, host)?;
    draft.note_differences(&as_they_were, source);
    densify::apply(&mut draft, &as_they_were, host);
    let devices = validate_sections(&draft.sections, host)?;
    draft.notes.remove_repeats();
    Ok(ImportPlan {
        toml: draft.to_toml(path),
        devices,
        old_values: draft.old_values,
        notes: draft.notes.lines().to_vec(),
        tools: draft.tools,
        switch_off: draft.switch_off,
    })
}

/// Imports this machine. If no zram set-up carries over, the draft gets denseram's default swap.
fn read_machine(draft: &mut Draft, root: &Path) -> anyhow::Result<()> {
    machine::read(draft, root)?;
    if draft.sections.is_empty() {
        let note = "no zram set-up here carries over, so this is denseram's default swap";
        draft.notes.add_verbatim(note);
        draft.add(Section::new("swap", FileLocation::whole(root)))?;
    }
    Ok(())
}

/// Imports the system whose root is `directory`. If no set-up is found there and the directory holds
/// exactly one file, imports that file.
fn read_directory(draft: &mut Draft, directory: &Path) -> anyhow::Result<()> {
    if machine::read(draft, directory)? {
        return Ok(());
    }
    let entries = fs::read_dir(directory).with_context(|| format!("cannot read {directory:?}"))?;
    let mut files = entries
        .flatten()
        .map(|it| it.path())
        .filter(|it| it.is_file());
    match (files.next(), files.next()) {
        (Some(only), None) => tool_file::detect_and_read(draft, &only, &only, None),
        _ => bail!(
            "{directory:?} is not the root of a system with a zram set-up; name the file to import"
        ),
    }
}
