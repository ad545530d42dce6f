//! Holds the configuration that the importers build up, and writes it out as TOML.

use std::path::Path;

use denseram_device::amount;

use super::notes::ImportNotes;
use super::switch_off::SwitchOff;
use super::tool::Tool;
use crate::device::DeviceConfig;
use crate::section::{MAX_DEVICES, Section, keys};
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
    /// The RAM of the machine that the configuration is for, in bytes.
    pub ram: u64,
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

    /// Merges identical swap devices into one of their total size. Old kernels needed a zram device for each
    /// CPU, but one denseram device uses all CPUs, and each extra device costs RAM.
    pub fn merge_equal_swaps(&mut self) {
        fn value<'a>(section: &'a Section, key: &str) -> Option<&'a str> {
            section.get(key).map(|setting| setting.text.as_str())
        }
        let mut merged: Vec<(Section, usize)> = Vec::new();
        for section in std::mem::take(&mut self.sections) {
            let is_plain_swap = value(&section, "mount")
                .or(value(&section, "backing"))
                .is_none();
            let is_equal =
                |other: &Section| keys().all(|key| value(other, key) == value(&section, key));
            match merged
                .iter_mut()
                .find(|it| is_plain_swap && is_equal(&it.0))
            {
                Some((_, count)) => *count += 1,
                None => merged.push((section, 1)),
            }
        }
        for (mut section, count) in merged {
            for key in ["size", "limit"].into_iter().filter(|_| count > 1) {
                if let Some(each) = section.get(key).cloned() {
                    section.set(key, amount::times(&each.text, count as u64), &each.place);
                }
            }
            if count > 1 {
                let note =
                    "equal swap devices become one of their sum, which serves every processor";
                self.notes.add(&section.place, format!("{count} {note}"));
            }
            self.sections.push(section);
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
        let is_swap = |it: &&DeviceConfig| it.skipped.is_none() && it.is_swap();
        let sizes = Vec::from_iter(devices.iter().filter(is_swap).map(|it| it.size));
        if let count @ 2.. = sizes.len() {
            let sum = amount::write(
                sizes
                    .iter()
                    .sum::<u64>()
                    .next_multiple_of(denseram_size::MIB),
            );
            let note = format!(
                "each of these {count} swap devices has fixed costs, and one serves every \
                 processor; better keep one, with size = \"{sum}\""
            );
            self.notes.add(&FileLocation::whole(path), note);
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
        toml.extend(self.sections.iter().map(|section| format!("\n{section}")));
        for (index, line) in self.switch_off.instructions().iter().enumerate() {
            toml += &format!("{}# {line}\n", if index == 0 { "\n" } else { "" });
        }
        toml
    }
}
