//! Holds the configuration that the importers build up, and writes it out as TOML.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::notes::ImportNotes;
use super::switch_off::SwitchOff;
use super::tool::Tool;
use crate::device::DeviceConfig;
use crate::section::{MAX_DEVICES, Section, Setting};
use crate::text::{self, FileLocation};
use crate::toml_file;

/// The configuration that an import is building.
#[derive(Default)]
pub struct Draft {
    pub sections: Vec<Section>,
    pub notes: ImportNotes,
    pub tools: Vec<Tool>,
    pub switch_off: SwitchOff,
    /// True if the old tool stays enabled to keep its directories on zram. Those mounts are not imported.
    pub leaves_mounts: bool,
    /// True if the old set-up stays intact, so that the machine can go back to it.
    pub leaves_old_set_up: bool,
    /// True if zram-generator's `zram0` has been imported as rpi-swap's device.
    pub has_rpi_zram: bool,
    /// The RAM of the machine that the configuration is for, in bytes.
    pub ram: u64,
    /// The names of the devices that replace swap on a disk.
    pub swap_files: Vec<String>,
    /// What the old tools had set, by device name.
    pub old_values: BTreeMap<String, OldValues>,
}

/// The old tool's settings for a device, in denseram's terms.
#[derive(Debug, Default)]
pub struct OldValues {
    /// The size in bytes. `None` if the device replaces no old one.
    pub size_bytes: Option<u64>,
    /// The size as a configuration would write it. `None` unless the default size has replaced it.
    pub size: Option<String>,
    /// The algorithm that is closest to the old one. `None` if none was named, or none is close.
    pub algorithm: Option<String>,
}

impl OldValues {
    /// Lines of TOML that bring the old values back once they are uncommented.
    fn comments(&self) -> String {
        let lines = [("size", &self.size), ("algorithm", &self.algorithm)].map(|(key, value)| {
            Some(format!(
                "# {key} = {}\n",
                toml::Value::from(value.as_deref()?)
            ))
        });
        match String::from_iter(lines.into_iter().flatten()) {
            lines if lines.is_empty() => lines,
            lines => format!("# The defaults hold more than the old set-up, which had:\n{lines}"),
        }
    }
}

impl Draft {
    /// Adds a device. If its name is taken, a number is appended to the name.
    pub fn add(&mut self, mut section: Section) -> anyhow::Result<()> {
        if self.sections.len() == MAX_DEVICES {
            return Err(section
                .place
                .error(format!("there may be at most {MAX_DEVICES} devices")));
        }
        let (wanted, mut number) = (section.name.clone(), 1);
        while self.sections.iter().any(|it| it.name == section.name) {
            number += 1;
            section.name = format!("{wanted}{number}");
        }
        self.sections.push(section);
        Ok(())
    }

    /// Adds a device with a mount, unless that directory already has one. The tools skip such a repeat too.
    pub fn add_directory(&mut self, section: Section) -> anyhow::Result<()> {
        let directory = |it: &Section| it.get("mount").map(|it| PathBuf::from(&it.text));
        if self
            .sections
            .iter()
            .all(|it| directory(it) != directory(&section))
        {
            return self.add(section);
        }
        self.notes.add(
            &section.place,
            "a directory is named twice; only the first counts",
        );
        Ok(())
    }

    /// Adds a swap device that replaces swap on a disk, and not zram.
    pub fn add_swap_file(&mut self, section: Section) -> anyhow::Result<()> {
        self.add(section)?;
        self.swap_files
            .extend(self.sections.last().map(|it| it.name.clone()));
        Ok(())
    }

    /// Gives each backing file a name of its own, beside the old tool's file.
    pub fn rename_backing_files(&mut self) {
        for section in &mut self.sections {
            let file = section.get("backing").cloned();
            if let Some(Setting { text, place }) = file.filter(|it| !it.text.starts_with("/dev/")) {
                section.set("backing", format!("{text}.denseram"), &place);
                let note = "takes its place instead, so that the old file stays for the way back";
                self.notes.add(&place, format!("{text}.denseram {note}"));
            }
        }
    }

    /// Adds notes about settings that were imported but behave differently in denseram.
    pub fn note_differences(&mut self, devices: &[DeviceConfig], path: &Path) {
        for (section, device) in self.sections.iter().zip(devices) {
            if let Some(reason) = device.skipped {
                let note = format!("{} will not be started: {reason}", device.name);
                self.notes.add(&section.place, note);
            }
            if let Some(limit) = section.get("limit") {
                let at_limit = match (&device.backing, device.mount()) {
                    (Some(_), _) => "pages go to the backing store",
                    (None, Some(_)) => "the disk is full",
                    (None, None) => "swap without a backing store starts the OOM killer",
                };
                let note = "the limit now counts tables and processes too; at the limit";
                self.notes.add(&limit.place, format!("{note}, {at_limit}"));
            }
            if let Some(backing) = section
                .get("backing")
                .filter(|it| it.text.starts_with("/dev/"))
            {
                let note = "a backing device with other contents is not overwritten; once zram \
                            has let go of it, claim it once with `denseram create --force`";
                self.notes.add(&backing.place, note);
            }
        }
        if devices.is_empty() {
            let note = "no device carries over; for the default swap, add the line [device.swap]";
            self.notes.add(&FileLocation::whole(path), note);
        }
    }

    /// The text of the new configuration file. `path` is what was imported, or `None` for this machine.
    pub fn to_toml(&self, path: Option<&Path>) -> String {
        let source = path.map_or("this machine".into(), |it| {
            text::printable(&it.to_string_lossy())
        });
        let tools = Vec::from_iter(self.tools.iter().map(|tool| format!(" ({tool})"))).concat();
        let mut toml =
            format!("# Imported from {source}{tools}. The keys are in denseram.toml(5).\n");
        toml.extend(self.notes.lines().iter().map(|note| format!("# {note}\n")));
        toml += &format!("version = {}\n", toml_file::VERSION);
        for section in &self.sections {
            toml += &format!("\n{section}");
            toml.extend(self.old_values.get(&section.name).map(OldValues::comments));
        }
        let instructions = match self.leaves_old_set_up {
            true => Vec::new(),
            false => self.switch_off.instructions(),
        };
        for (index, line) in instructions.iter().enumerate() {
            toml += &format!("{}# {line}\n", if index == 0 { "\n" } else { "" });
        }
        toml
    }
}
