//! Converts other tools' set-ups to a denseram configuration. No command in their files is ever run.

mod defaults;
mod generator;
mod ini;
mod layers;
mod log2ram;
mod machine;
mod recognise;
mod running;
mod shell;
mod swap_files;
mod switch_off;
mod systemd_swap;
mod tool;
mod udev;
mod values;
mod ztab;

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, bail};
use denseram_device::amount;

use self::switch_off::SwitchOff;
pub use self::tool::Tool;
use super::section::{KEYS, Section};
use super::text::{self, FileLocation, Text};
use super::{DeviceConfig, Host, MAX_DEVICES, toml_file};

/// The result of an import.
pub struct ImportedConfig {
    /// The text of the new configuration file.
    pub toml: String,
    /// The devices that the new configuration describes on this host.
    pub devices: Vec<DeviceConfig>,
    /// One line for each setting that was changed or has no equivalent.
    pub notes: Vec<String>,
    /// The tools whose files were read.
    pub tools: Vec<Tool>,
    /// The shell commands that turn the old tools off.
    pub commands: Vec<String>,
    /// The same commands with explanations, as lines to show to the user.
    pub instructions: Vec<String>,
}

/// Imports one tool's file, a system whose root directory is `path`, or this machine if `path` is `None`. If
/// `tool` is `None`, the tool that a file belongs to is detected.
pub fn import(
    path: Option<&Path>,
    tool: Option<Tool>,
    host: Host,
) -> anyhow::Result<ImportedConfig> {
    let mut draft = Draft {
        ram: host.ram,
        ..Draft::default()
    };
    let source = path.unwrap_or(Path::new("/"));
    match path.map(layers::main_file_of) {
        None => draft.read_machine()?,
        Some(directory) if directory.is_dir() && tool.is_none() => {
            draft.read_directory(&directory)?
        }
        Some(main) => draft.read_file(source, &main, tool)?,
    }
    draft.merge_equal_swaps();
    let devices = super::check(&draft.sections, host)?;
    draft.note_differences(&devices, source);
    let mut seen = HashSet::new();
    draft.notes.0.retain(|note| seen.insert(note.clone()));
    Ok(ImportedConfig {
        toml: draft.to_toml(path),
        devices,
        notes: draft.notes.0,
        tools: draft.tools,
        commands: draft.switch_off.commands(),
        instructions: draft.switch_off.instructions(),
    })
}

/// Messages for the user about settings that were changed or dropped.
#[derive(Default)]
struct ImportNotes(Vec<String>);

impl ImportNotes {
    fn add(&mut self, place: &FileLocation, note: impl std::fmt::Display) {
        self.0.push(place.remark(note));
    }
}

/// The configuration that an import is building.
#[derive(Default)]
struct Draft {
    sections: Vec<Section>,
    notes: ImportNotes,
    tools: Vec<Tool>,
    switch_off: SwitchOff,
    /// True if the old tool stays enabled to keep its directories on zram. Those mounts are not imported.
    leaves_mounts: bool,
    ram: u64,
}

impl Draft {
    fn read_machine(&mut self) -> anyhow::Result<()> {
        let root = Path::new("/");
        machine::read(self, root)?;
        if self.sections.is_empty() {
            let note = "no zram set-up here carries over, so this is denseram's default swap";
            self.notes.0.push(note.into());
            self.add(Section::new("swap", FileLocation::whole(root)))?;
        }
        Ok(())
    }

    /// Imports the system whose root is `directory`. If no set-up is found there and the directory holds
    /// exactly one file, imports that file.
    fn read_directory(&mut self, directory: &Path) -> anyhow::Result<()> {
        if machine::read(self, directory)? {
            return Ok(());
        }
        let entries =
            fs::read_dir(directory).with_context(|| format!("cannot read {directory:?}"))?;
        let mut files = entries
            .flatten()
            .map(|it| it.path())
            .filter(|it| it.is_file());
        match (files.next(), files.next()) {
            (Some(only), None) => self.read_file(&only, &only, None),
            _ => bail!(
                "{directory:?} is not the root of a system with a zram set-up; name the file to import"
            ),
        }
    }

    /// Imports the file at `path`. If `path` is a drop-in, `main` is its main file, and otherwise `main`
    /// equals `path`. A main file need not exist if it has drop-ins.
    fn read_file(&mut self, path: &Path, main: &Path, tool: Option<Tool>) -> anyhow::Result<()> {
        if main != path {
            fs::metadata(path).with_context(|| format!("cannot read {path:?}"))?;
            let note = "drop-ins count only together, so all are imported with their main file";
            self.notes.add(&FileLocation::whole(path), note);
        }
        if !text::is_present(main) {
            let by_contents = || recognise::recognise(&Text::read(path).ok()?).ok();
            let tool = tool
                .or_else(|| recognise::by_name(main))
                .or_else(by_contents);
            if let Some((tool, layers)) = tool.and_then(|tool| Some((tool, tool.layers()?)))
                && (layers.has_files(main)? || generator::is_asked_for(main))
            {
                return self.read(tool, main, None);
            }
        }
        let text = Text::read(main)?;
        let tool = tool.map_or_else(|| recognise::recognise(&text), Ok)?;
        self.read(tool, main, Some(text))
    }

    /// Runs the importer for `tool`. `text` is the file at `path`; it may be `None` only for a tool that has
    /// drop-ins.
    fn read(&mut self, tool: Tool, path: &Path, text: Option<Text>) -> anyhow::Result<()> {
        let (before, mut has_other_rules) = (self.sections.len(), false);
        match (tool, text) {
            (Tool::ZramGenerator, text) => generator::read(self, path, text)?,
            (Tool::RpiSwap, text) => swap_files::read_rpi_swap(self, path, text)?,
            (Tool::SystemdSwap, text) => systemd_swap::read(self, path, text)?,
            (_, None) => bail!("{path:?} does not exist"),
            (Tool::ZramTools, Some(text)) => defaults::read_zramswap(self, &text)?,
            (Tool::Armbian, Some(text)) => defaults::read_armbian(self, &text)?,
            (Tool::PopZram, Some(text)) => defaults::read_pop(self, &text)?,
            (Tool::ZramConfig, Some(text)) => ztab::read(self, &text)?,
            (Tool::Udev, Some(text)) => has_other_rules = udev::read(self, &text)?,
            (Tool::Log2ram, Some(text)) => log2ram::read(self, &text)?,
            (Tool::DphysSwapfile, Some(text)) => swap_files::read_dphys_swapfile(self, &text)?,
        }
        (self.switch_off).add(tool, path, &self.sections[before..], has_other_rules);
        if !self.tools.contains(&tool) {
            self.tools.push(tool);
        }
        Ok(())
    }

    /// Adds a device. If its name is taken, a number is appended to the name.
    fn add(&mut self, mut section: Section) -> anyhow::Result<()> {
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
    fn merge_equal_swaps(&mut self) {
        fn value<'a>(section: &'a Section, key: &str) -> Option<&'a str> {
            section.get(key).map(|setting| setting.text.as_str())
        }
        let mut merged: Vec<(Section, usize)> = Vec::new();
        for section in std::mem::take(&mut self.sections) {
            let is_plain_swap = value(&section, "mount")
                .or(value(&section, "backing"))
                .is_none();
            let is_equal = |other: &Section| {
                KEYS.iter()
                    .all(|key| value(other, key) == value(&section, key))
            };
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
    fn note_differences(&mut self, devices: &[DeviceConfig], path: &Path) {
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

    fn to_toml(&self, path: Option<&Path>) -> String {
        let source = path.map_or("this machine".into(), |it| {
            text::printable(&it.to_string_lossy())
        });
        let tools = Vec::from_iter(self.tools.iter().map(|tool| format!(" ({tool})"))).concat();
        let mut toml =
            format!("# Imported from {source}{tools}. The keys are in denseram.toml(5).\n");
        toml.extend(self.notes.0.iter().map(|note| format!("# {note}\n")));
        toml += &format!("version = {}\n", toml_file::VERSION);
        toml.extend(self.sections.iter().map(|section| format!("\n{section}")));
        for (index, line) in self.switch_off.instructions().iter().enumerate() {
            toml += &format!("{}# {line}\n", if index == 0 { "\n" } else { "" });
        }
        toml
    }
}
