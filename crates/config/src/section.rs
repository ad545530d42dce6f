//! Holds one device's settings as text, before they are validated.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use super::text::FileLocation;

/// The most devices that one configuration may have.
pub const MAX_DEVICES: usize = 256;
/// The keys that only a device with a `mount` may have.
pub const MOUNT_KEYS: [&str; 6] = [
    "persist",
    "sync-interval",
    "pass-through",
    "mount-options",
    "mkfs-options",
    "sector-size",
];
/// The keys whose values TOML writes without quotes.
const UNQUOTED: [&str; 4] = ["enabled", "priority", "oom-kill", "persist"];
/// The value that clears a setting made by an earlier file.
const UNSET: &str = "none";

/// All keys of a `[device.NAME]` table, in the order in which `import` prints them.
pub fn keys() -> impl Iterator<Item = &'static str> {
    let first = [
        "enabled",
        "host-memory-limit",
        "size",
        "limit",
        "algorithm",
        "priority",
        "oom-kill",
        "mount",
    ];
    let last = [
        "nbd",
        "owner",
        "mode",
        "backing",
        "backing-size",
        "write-budget",
    ];
    first.into_iter().chain(MOUNT_KEYS).chain(last)
}

/// A value as text, with the file and line that it came from.
#[derive(Clone, Debug)]
pub struct Setting {
    pub text: String,
    pub place: FileLocation,
}

/// A `[device.NAME]` table.
#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub place: FileLocation,
    settings: BTreeMap<&'static str, Setting>,
}

impl Section {
    pub fn new(name: &str, place: FileLocation) -> Self {
        Self {
            name: name.into(),
            place,
            settings: BTreeMap::new(),
        }
    }

    /// Finds the section called `name`, or appends a new one.
    pub fn find_or_add<'a>(
        sections: &'a mut Vec<Self>,
        name: &str,
        place: &FileLocation,
    ) -> anyhow::Result<&'a mut Self> {
        let index = sections.iter().position(|section| section.name == name);
        let index = index.unwrap_or(sections.len());
        if index == MAX_DEVICES {
            return Err(place.error(format!("there may be at most {MAX_DEVICES} devices")));
        }
        if index == sections.len() {
            sections.push(Self::new(name, place.clone()));
        }
        Ok(&mut sections[index])
    }

    pub fn set(&mut self, key: &'static str, text: impl Display, place: &FileLocation) {
        let (text, place) = (text.to_string(), place.clone());
        if text.eq_ignore_ascii_case(UNSET) {
            self.unset(key);
        } else {
            self.settings.insert(key, Setting { text, place });
        }
    }

    pub fn unset(&mut self, key: &str) {
        self.settings.remove(key);
    }

    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.settings.get(key)
    }

    /// Parses the value of `key`. `None` if the key is not set. Errors name the file, line and key.
    pub fn parse<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> anyhow::Result<Option<T>> {
        let parsed = self.get(key).map(|Setting { text, place }| {
            parse(text).map_err(|problem| place.error(format!("{key}: {problem}")))
        });
        parsed.transpose()
    }

    /// Fails with the message `KEY REASON` if any of `keys` is set.
    pub fn forbid(&self, keys: &[&str], reason: &str) -> anyhow::Result<()> {
        for key in keys {
            if let Some(setting) = self.get(key) {
                return Err(setting.place.error(format!("{key} {reason}")));
            }
        }
        Ok(())
    }
}

/// Writes the section as TOML. The output is sure to be valid only if the section has passed validation.
impl Display for Section {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "[device.{}]", self.name)?;
        for key in keys() {
            match self.get(key).map(|setting| setting.text.as_str()) {
                Some(text) if UNQUOTED.contains(&key) => writeln!(formatter, "{key} = {text}")?,
                Some(text) => writeln!(formatter, "{key} = {}", toml::Value::from(text))?,
                None => {}
            }
        }
        Ok(())
    }
}
