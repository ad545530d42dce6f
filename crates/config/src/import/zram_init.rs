//! Imports `/etc/conf.d/zram-init`, of Gentoo and Alpine. Each variable's name ends in its device's number.

use denseram_device::amount;

use super::draft::Draft;
use super::notes::ImportNotes;
use super::shell::{self, ShellVariables};
use super::values::{
    allow_dev_and_suid, mebibytes, set_algorithm, set_backing, set_disk_limit, set_limit,
    set_options, set_parameters, set_priority,
};
use crate::section::{MAX_DEVICES, Section, Setting};
use crate::text::{FileLocation, Text};

const DEFAULT_PRIORITY: &str = "16383";

/// True if `line` gives a device its type, as in `type0=swap`.
pub fn is_own_syntax(line: &str) -> bool {
    let is_type = |name: &&str| matches!(split_name(name), ("type", Some(_)));
    shell::assigned_names(line).iter().any(is_type) && (line.contains("swap") || line.contains('/'))
}

/// Splits a variable's name into its stem and its device's number.
fn split_name(name: &str) -> (&str, Option<usize>) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem, name[stem.len()..].parse().ok())
}

pub fn read(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let mut variables = ShellVariables::read(text, &mut draft.notes)?;
    let count = match variables.take("num_devices")? {
        Some(Setting { text, place }) => {
            let count = text.parse().ok().filter(|&count| count <= MAX_DEVICES);
            count.ok_or_else(|| {
                place.error(format!(
                    "num_devices is a number up to {MAX_DEVICES}, not {text:?}"
                ))
            })?
        }
        None => {
            let note = "num_devices is not set, so zram-init makes no device";
            draft.notes.add(&FileLocation::whole(&text.path), note);
            0
        }
    };
    let mut imported = Vec::new();
    for number in 0..count {
        let device = Device {
            number,
            variables: &mut variables,
            notes: &mut draft.notes,
        };
        if let Some(section) = device.convert()? {
            imported.push(number);
            draft.add(section)?;
        }
    }
    // The packaged file lists every variable, mostly empty, and has examples beyond num_devices.
    variables.retain(|name, Setting { text, place }| match split_name(name) {
        _ if text.is_empty() => false,
        ("type", Some(number)) if number >= count => {
            draft.notes.add(
                place,
                format!("zram{number} is left out: num_devices is {count}"),
            );
            false
        }
        (_, Some(number)) => imported.contains(&number),
        (name, None) => !["load_on_start", "unload_on_stop"].contains(&name),
    });
    variables.note_the_rest(&mut draft.notes, |name| match split_name(name).0 {
        "icmp" | "idle" => Some("is not needed: pages go to the backing store by themselves"),
        "wlim" => Some("has no equivalent; write-budget limits the writes of each day"),
        "args" => Some("is not imported; check whether its flags change the device"),
        _ => None,
    });
    Ok(())
}

/// Converts the variables of one device, and removes those that it handles.
struct Device<'a> {
    number: usize,
    variables: &'a mut ShellVariables,
    notes: &'a mut ImportNotes,
}

impl Device<'_> {
    fn take(&mut self, stem: &str) -> anyhow::Result<Option<Setting>> {
        self.variables.take(&format!("{stem}{}", self.number))
    }

    fn convert(mut self) -> anyhow::Result<Option<Section>> {
        let Some(kind) = self.take("type")? else {
            return Ok(None);
        };
        let mut section = Section::new(&format!("zram{}", self.number), kind.place.clone());
        let is_swap = kind.text == "swap";
        let size = match self.size()? {
            _ if !is_swap && !kind.text.starts_with('/') => Err("it is neither swap nor mounted"),
            size => size.ok_or("it has no size"),
        };
        match size {
            Ok(Setting { text, place }) => section.set("size", text, &place),
            Err(reason) => {
                self.notes.add(
                    &kind.place,
                    format!("{} is left out: {reason}", section.name),
                );
                return Ok(None);
            }
        }
        match (is_swap, self.take("flag")?) {
            (true, None) => set_priority(&mut section, DEFAULT_PRIORITY, &kind.place)?,
            (true, Some(Setting { text, place })) => {
                set_priority(&mut section, if text == "-" { "-1" } else { &text }, &place)?
            }
            (false, file_system) => self.mount(&mut section, &kind, file_system)?,
        }
        if let Some(limit) = self.take("mlim")? {
            let set = if is_swap { set_limit } else { set_disk_limit };
            set(
                &mut section,
                &amount::write(mebibytes(&limit)?),
                &limit.place,
            )?;
        }
        if let Some(Setting { text, place }) = self.take("algo")? {
            set_algorithm(&mut section, &text, &place, self.notes);
            if let Some(given) = self.take("para")? {
                let parameters = given
                    .text
                    .split_whitespace()
                    .filter(|it| !it.starts_with("algo="));
                set_parameters(&mut section, &text, parameters, &given.place, self.notes);
            }
        }
        if let Some(device) = self.take("back")? {
            set_backing(&mut section, &device, self.notes);
        }
        Ok(Some(section))
    }

    /// The size in denseram's syntax. `None` if it is missing or 0, which turns the device off.
    fn size(&mut self) -> anyhow::Result<Option<Setting>> {
        let name = format!("size{}", self.number);
        if let Some(text) = self.variables.peek(&name).and_then(share_of_ram) {
            let written = self.variables.take_as_written(&name);
            return Ok(written.map(|size| Setting { text, ..size }));
        }
        let Some(size) = self.variables.take(&name)? else {
            return Ok(None);
        };
        let bytes = mebibytes(&size)?;
        Ok((bytes > 0).then(|| Setting {
            text: amount::write(bytes),
            ..size
        }))
    }

    fn mount(
        &mut self,
        section: &mut Section,
        directory: &Setting,
        file_system: Option<Setting>,
    ) -> anyhow::Result<()> {
        section.set("mount", &directory.text, &directory.place);
        if let Some(Setting { text, place }) = file_system.filter(|it| it.text != "ext4") {
            self.notes
                .add(&place, format!("{text} becomes ext4, as every mount is"));
        }
        match self.take("opts")? {
            Some(options) => set_options(section, &options, self.notes),
            None => allow_dev_and_suid(section),
        }
        for (stem, key) in [("mode", "mode"), ("owgr", "owner")] {
            if let Some(Setting { text, place }) = self.take(stem)? {
                section.set(key, text, &place);
            }
        }
        let mut mkfs = Vec::new();
        for (stem, flag) in [("irat", "-i"), ("inod", "-N")] {
            mkfs.extend(self.take(stem)?.map(|it| format!("{flag} {}", it.text)));
        }
        if !mkfs.is_empty() {
            section.set("mkfs-options", mkfs.join(" "), &directory.place);
        }
        Ok(())
    }
}

/// Translates the command that zram-init's own file suggests for a share of RAM, in which awk scales the total
/// from `free -m`. `None` for any other text.
fn share_of_ram(command: &str) -> Option<String> {
    let command = command
        .replace([' ', '\'', '"'], "")
        .replacen("LC_ALL=C", "", 1);
    let inner = command.strip_prefix("$(").map_or_else(
        || command.strip_prefix('`')?.strip_suffix('`'),
        |rest| rest.strip_suffix(')'),
    )?;
    let scale = inner
        .strip_prefix("free-m|awk/^Mem:/{printint($2")?
        .strip_suffix(")}")?;
    let is_plain = scale
        .chars()
        .all(|c| c.is_ascii_digit() || "*/.".contains(c));
    is_plain.then(|| {
        format!(
            "floor(ram{})",
            scale.replace('*', " * ").replace('/', " / ")
        )
    })
}
