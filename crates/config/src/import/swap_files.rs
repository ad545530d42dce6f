//! Imports Raspberry Pi OS's rpi-swap and dphys-swapfile. Their swap file becomes the backing store.

use std::collections::BTreeMap;
use std::path::Path;

use denseram_device::amount;
use denseram_size::MIB;

use super::draft::Draft;
use super::generator;
use super::ini::{self, IniLine};
use super::layers::RPI_SWAP;
use super::notes::ImportNotes;
use super::shell::ShellVariables;
use super::values::{factor, mebibytes};
use crate::section::{Section, Setting};
use crate::text::{FileLocation, Text};

const DEFAULT_FILE: &str = "/var/swap";
const DEFAULT_MAX_BYTES: u64 = 2048 * MIB;
pub const RPI_SECTIONS: [&str; 3] = ["Main", "File", "Zram"];
/// Keys that identify rpi-swap: no other program's `[Main]` or `[File]` section is likely to have them.
pub const RPI_KEYS: [&str; 6] = [
    "Mechanism",
    "RamMultiplier",
    "MaxSizeMiB",
    "FixedSizeMiB",
    "MaxDiskPercent",
    "WritebackTrigger",
];

/// How both tools choose a size: a fixed size, or a multiple of RAM up to a maximum. An empty maximum means
/// no limit.
struct SizeRule {
    fixed: Option<Setting>,
    factor: Option<Setting>,
    most: Option<Setting>,
}

impl SizeRule {
    /// The size as an expression. `ram` is the expression that the factor multiplies. If `caps_fixed` is
    /// true, the maximum also applies to a fixed size.
    fn size(&self, ram: &str, default_factor: f64, caps_fixed: bool) -> anyhow::Result<String> {
        let is_set = |setting: &&Setting| !setting.text.is_empty();
        let most = match &self.most {
            None => Some(DEFAULT_MAX_BYTES),
            most => most.as_ref().filter(is_set).map(mebibytes).transpose()?,
        };
        if let Some(fixed) = self.fixed.as_ref().filter(is_set) {
            let most = most.filter(|_| caps_fixed).unwrap_or(u64::MAX);
            return Ok(amount::write(mebibytes(fixed)?.min(most)));
        }
        let factor = self
            .factor
            .as_ref()
            .filter(is_set)
            .map_or(Ok(default_factor), factor)?;
        Ok(match most {
            Some(most) => format!("min({ram} * {factor}, {})", most / MIB),
            None => format!("{ram} * {factor}"),
        })
    }
}

fn set_file(swap: &mut Section, path: Option<Setting>, size: &str, notes: &mut ImportNotes) {
    let Setting { text, place } = path.filter(|it| !it.text.is_empty()).unwrap_or(Setting {
        text: DEFAULT_FILE.into(),
        place: swap.place.clone(),
    });
    let note = "is now the backing store, for what does not fit in RAM; denseram does not cut it \
                to a share of the disk's free space";
    notes.add(&place, format!("{text} {note}"));
    swap.set("backing", &text, &place);
    if !text.starts_with("/dev/") {
        swap.set("backing-size", size, &place);
    }
}

pub fn read_rpi_swap(draft: &mut Draft, path: &Path, main: Option<Text>) -> anyhow::Result<()> {
    let mut settings = BTreeMap::new();
    RPI_SWAP.read_each(path, main, &mut draft.notes, |text, _| {
        let mut section = String::new();
        for line in ini::lines(text) {
            match line? {
                IniLine::Section(name, _) => section = name,
                IniLine::Key(key, setting) => {
                    drop(settings.insert(format!("[{section}] {key}"), setting))
                }
            }
        }
        Ok(())
    })?;
    let mut take = |section: &str, key: &str| settings.remove(&format!("[{section}] {key}"));
    let [zram, file] = ["Zram", "File"].map(|section| SizeRule {
        fixed: take(section, "FixedSizeMiB"),
        factor: take(section, "RamMultiplier"),
        most: take(section, "MaxSizeMiB"),
    });
    let (mechanism, file_path) = (take("Main", "Mechanism"), take("File", "Path"));
    let whole = FileLocation::whole(path);
    let place = mechanism.as_ref().map_or(&whole, |it| &it.place);
    let mut swap = Section::new("swap", whole.clone());
    let mechanism = mechanism.as_ref().map_or("", |it| &it.text);
    let (size, has_file) = match mechanism {
        "" | "auto" | "zram+file" => (&zram, true),
        "zram" => (&zram, false),
        "swapfile" => (&file, true),
        "none" => {
            swap.set("enabled", false, place);
            (&zram, false)
        }
        other => {
            let known = "auto, zram, zram+file, swapfile or none";
            return Err(place.error(format!("Mechanism is {known}, not {other:?}")));
        }
    };
    swap.set("size", size.size("ram", 1.0, false)?, &whole);
    let file_size = file.size("ram", 1.0, false)?;
    if has_file && file_size != amount::write(0) {
        set_file(&mut swap, file_path, &file_size, &mut draft.notes);
    }
    for (key, Setting { place, .. }) in settings {
        let reason = match key.starts_with("[Zram] Writeback") {
            true => "is not needed: idle pages go to the backing store by themselves",
            false => "has no equivalent",
        };
        draft.notes.add(&place, format!("{key} {reason}"));
    }
    if matches!(mechanism, "swapfile" | "none") {
        return draft.add_swap_file(swap);
    }
    draft.has_rpi_zram = true;
    let swap = match RPI_SWAP.root_of(path) {
        Some(root) => generator::apply_to_rpi_swap(draft, &root, swap)?,
        None => Some(swap),
    };
    swap.map_or(Ok(()), |swap| draft.add(swap))
}

pub fn read_dphys_swapfile(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let mut variables = ShellVariables::read(text, &mut draft.notes)?;
    let rule = SizeRule {
        fixed: variables.take("CONF_SWAPSIZE")?,
        factor: variables.take("CONF_SWAPFACTOR")?,
        most: variables.take_as_written("CONF_MAXSWAP"),
    };
    // dphys-swapfile adds 10 MiB to the RAM, to allow for memory that the kernel reserves.
    let size = rule.size("(ram + 10)", 2.0, true)?;
    let file = FileLocation::whole(&text.path);
    let mut swap = Section::new("swap", file.clone());
    swap.set("size", &size, &file);
    if size != amount::write(0) {
        set_file(
            &mut swap,
            variables.take("CONF_SWAPFILE")?,
            &size,
            &mut draft.notes,
        );
    }
    variables.note_the_rest(&mut draft.notes, |_| None);
    draft.add_swap_file(swap)
}
