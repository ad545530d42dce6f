//! Collects zram-generator's `[zramN]` sections and variables from all of its files.

use std::collections::BTreeMap;

use denseram_device::amount;

use crate::import::ini::{self, IniLine};
use crate::import::notes::ImportNotes;
use crate::section::{MAX_DEVICES, Setting};
use crate::text::{FileLocation, Text};

/// The longest value of a variable after other variables have been substituted, in bytes.
const MAX_VALUE_BYTES: usize = 1024;

pub struct Zram {
    pub place: FileLocation,
    pub settings: BTreeMap<String, Setting>,
}

#[derive(Default)]
pub struct Sections {
    /// The `[zramN]` sections, keyed by N.
    pub zrams: BTreeMap<u64, Zram>,
    pub variables: GeneratorVariables,
}

/// True if `line` has syntax that only zram-generator uses.
pub fn is_own_syntax(line: &str) -> bool {
    line.starts_with("set!") || ini::section_name(line).and_then(device_number).is_some()
}

fn device_number(section: &str) -> Option<u64> {
    section.strip_prefix("zram")?.parse().ok()
}

impl Sections {
    /// Reads one file. Its settings override those of earlier files.
    pub fn read(&mut self, text: &Text, notes: &mut ImportNotes) -> anyhow::Result<()> {
        let mut current = None;
        for line in ini::lines(text) {
            match line? {
                IniLine::Section(name, place) => {
                    current = device_number(&name);
                    match current {
                        Some(number) => self.add(number, place)?,
                        None => {
                            let note =
                                format!("[{name}] is not a [zramN] section, and is left out");
                            notes.add(&place, note);
                        }
                    }
                }
                IniLine::Key(key, setting) => self.set(current, &key, setting, notes),
            }
        }
        Ok(())
    }

    /// Adds an empty section for device `number`, unless that device already has a section.
    pub fn add(&mut self, number: u64, place: FileLocation) -> anyhow::Result<()> {
        if self.zrams.len() == MAX_DEVICES && !self.zrams.contains_key(&number) {
            return Err(place.error(format!("there may be at most {MAX_DEVICES} devices")));
        }
        let settings = BTreeMap::new();
        self.zrams.entry(number).or_insert(Zram { place, settings });
        Ok(())
    }

    fn set(&mut self, device: Option<u64>, key: &str, setting: Setting, notes: &mut ImportNotes) {
        let key = match key {
            "memory-limit" => "host-memory-limit",
            key => key,
        };
        if let Some(name) = key.strip_prefix("set!") {
            if !self.variables.set(name, &setting.text) {
                let note = format!("{key} has no equivalent; its command was not run");
                notes.add(&setting.place, note);
            }
        } else if let Some(zram) = device.and_then(|number| self.zrams.get_mut(&number)) {
            zram.settings.insert(key.into(), setting);
        } else {
            let note = format!("{key} is in no [zramN] section, and is left out");
            notes.add(&setting.place, note);
        }
    }
}

/// The variables defined by `set!NAME = COMMAND`. Only commands that echo an arithmetic expression are
/// supported, as their output is known without running them.
#[derive(Default)]
pub struct GeneratorVariables(BTreeMap<String, String>);

impl GeneratorVariables {
    /// Defines a variable. Returns false, and leaves it undefined, if only a shell could compute its value.
    fn set(&mut self, name: &str, command: &str) -> bool {
        let value = echoed(command).map(|expression| self.fill_in(&expression));
        let value =
            value.filter(|it| it.len() <= MAX_VALUE_BYTES && amount::evaluate(it, 0).is_ok());
        self.0.remove(name);
        value.is_some_and(|value| {
            let is_word = value.chars().all(in_word);
            let value = if is_word { value } else { format!("({value})") };
            self.0.insert(name.into(), value);
            true
        })
    }

    pub fn fill_in(&self, expression: &str) -> String {
        let filled = expression
            .split_inclusive(|c| !in_word(c))
            .flat_map(|piece| {
                let (word, end) = piece.split_at(piece.trim_end_matches(|c| !in_word(c)).len());
                let value = self.0.get(word).filter(|_| word != "ram");
                [value.map_or(word, String::as_str), end]
            });
        filled.collect()
    }
}

fn in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._".contains(character)
}

/// The text that `command` prints. `None` unless it is an `echo` in which the shell would expand nothing.
fn echoed(command: &str) -> Option<String> {
    let words = command
        .trim_start_matches(['!', ' '])
        .strip_prefix("echo ")?
        .trim();
    let quoted = ['"', '\'']
        .into_iter()
        .find_map(|quote| words.strip_prefix(quote)?.strip_suffix(quote));
    let signs = if quoted.is_some() {
        " +-/%^,*()<>="
    } else {
        " +-/%^,"
    };
    let text = quoted.unwrap_or(words);
    (text.chars().all(|c| in_word(c) || signs.contains(c))).then(|| text.into())
}
