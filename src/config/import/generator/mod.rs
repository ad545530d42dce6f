//! zram-generator.conf and its drop-ins.

mod ini;

use std::path::Path;

pub use ini::owns;

use super::{Draft, Notes, set_algorithm, set_priority};
use crate::amount;
use crate::config::section::{Section, Setting};
use crate::config::text::{Place, Text};
use crate::size::MIB;
use crate::store::Algorithm;

const DEFAULT_SIZE: &str = "min(ram / 2, 4096)";
/// In MiB. Past a TiB, an expression with a suffix is surely the mistake that it looks like.
const LARGEST_WITH_SUFFIX: f64 = (1 << 20) as f64;

/// Whether zram-generator has a configuration although this main file of its is missing.
pub fn stands_in_for(missing: &Path) -> anyhow::Result<bool> {
    Ok(ini::file_in_force(missing).is_some() || !ini::drop_ins(missing)?.is_empty())
}

/// Reads `main`, which is the file at `path` if that exists, and then the drop-ins.
pub fn read(
    draft: &mut Draft,
    path: &Path,
    mut main: Option<Text>,
    ram: u64,
) -> anyhow::Result<()> {
    if let Some(other) = ini::file_in_force(path) {
        let outcome = if main.is_some() {
            "import that to match it"
        } else {
            "so that is imported"
        };
        let note = format!(
            "zram-generator reads {} instead; {outcome}",
            other.display()
        );
        draft.notes.add(&Place::whole(path), note);
        if main.is_none() {
            main = Some(Text::read(&other)?);
        }
    }
    let mut zrams = ini::Zrams::new();
    let later = ini::drop_ins(path)?
        .into_iter()
        .map(|path| Text::read(&path));
    for text in main.map(Ok).into_iter().chain(later) {
        ini::read_into(&mut zrams, &text?, &mut draft.notes)?;
    }
    for (number, zram) in zrams {
        let section = Section::new(&format!("zram{number}"), zram.place.clone());
        let conversion = Conversion {
            zram,
            section,
            notes: &mut draft.notes,
            ram,
        };
        draft.sections.extend(conversion.run()?);
    }
    Ok(())
}

/// One `[zramN]` on its way to a section. Each step takes the keys that it deals with.
struct Conversion<'a> {
    zram: ini::Zram,
    section: Section,
    notes: &'a mut Notes,
    ram: u64,
}

impl Conversion<'_> {
    fn run(mut self) -> anyhow::Result<Option<Section>> {
        let file_system = self.take("fs-type").filter(|kind| kind.text != "swap");
        match (self.take("mount-point"), file_system) {
            (Some(directory), file_system) => self.mount(&directory, file_system),
            (None, Some(Setting { text, place })) => {
                let name = &self.section.name;
                let note = format!("{name} is left out: it is {text} with no mount-point");
                self.notes.add(
                    &place,
                    format!("{note}; `denseram create` makes a bare device"),
                );
                return Ok(None);
            }
            (None, None) => {
                if let Some(Setting { text, place }) = self.take("swap-priority") {
                    set_priority(&mut self.section, &text, &place)?;
                }
            }
        }
        self.sizes()?;
        self.algorithm();
        self.options();
        if let Some(Setting { text, place }) = self.take("writeback-device") {
            self.section.set("backing", text, &place);
        }
        for (key, Setting { text, place }) in self.zram.settings {
            if !text.is_empty() {
                self.notes
                    .add(&place, format!("{key} has no equivalent for this device"));
            }
        }
        Ok(Some(self.section))
    }

    fn take(&mut self, key: &str) -> Option<Setting> {
        self.zram
            .settings
            .remove(key)
            .filter(|setting| !setting.text.is_empty())
    }

    fn mount(&mut self, Setting { text, place }: &Setting, file_system: Option<Setting>) {
        self.section.set("mount", text, place);
        if let Some(Setting { text, place }) = file_system.filter(|kind| kind.text != "ext4") {
            self.notes.add(
                &place,
                format!("fs-type {text} becomes ext4, as every mount is"),
            );
        }
    }

    fn sizes(&mut self) -> anyhow::Result<()> {
        if let Some(most) = self.take("host-memory-limit")
            && let Some(bytes) = optional_mebibytes(&most)?
        {
            self.section
                .set("host-memory-limit", amount::write(bytes), &most.place);
        }
        if let Some(limit) = self.take("zram-resident-limit") {
            match self.expression(&limit) {
                Ok((_, 0.0)) => {}
                Ok((expression, _)) => self.section.set("limit", expression, &limit.place),
                // A device works without a limit, though not without a size.
                Err(error) => self
                    .notes
                    .0
                    .push(format!("{error}. For now there is no limit")),
            }
        }
        let size = match (self.obsolete_size()?, self.take("zram-size")) {
            (Some(obsolete), Some(overridden)) => {
                let note = "zram-size is overridden by zram-fraction or max-zram-size";
                self.notes.add(&overridden.place, note);
                obsolete
            }
            (obsolete, size) => obsolete.or(size).unwrap_or_else(|| Setting {
                text: DEFAULT_SIZE.into(),
                place: self.zram.place.clone(),
            }),
        };
        let (expression, _) = self.expression(&size)?;
        self.section.set("size", expression, &size.place);
        Ok(())
    }

    /// The expression that `zram-fraction` and `max-zram-size` amount to.
    fn obsolete_size(&mut self) -> anyhow::Result<Option<Setting>> {
        let (fraction, most) = (self.take("zram-fraction"), self.take("max-zram-size"));
        let Some(place) = fraction
            .as_ref()
            .or(most.as_ref())
            .map(|given| given.place.clone())
        else {
            return Ok(None);
        };
        let fraction = fraction.map_or("0.5".into(), |fraction| fraction.text);
        let Ok(fraction) = fraction.parse::<f64>() else {
            return Err(place.error(format!("{fraction:?} is not a fraction like 0.5")));
        };
        if most.is_none() {
            let note = "zram-fraction alone gets no cap, as in zram-generator 1.2, though its \
                        manual speaks of 4096 MiB";
            self.notes.add(&place, note);
        }
        let share = format!("floor(ram * {fraction})");
        let text = match most.as_ref().map(optional_mebibytes).transpose()?.flatten() {
            Some(bytes) => format!("min({share}, {})", bytes / MIB),
            None => share,
        };
        Ok(Some(Setting { text, place }))
    }

    /// The same size in our words, and its value in MiB. Only suffixes differ: there they are
    /// decimal factors, here binary units.
    fn expression(&mut self, Setting { text, place }: &Setting) -> anyhow::Result<(String, f64)> {
        let mut mistake = None;
        let plain = amount::rewrite_units(text, |number, suffix| {
            let exponent = match suffix {
                "k" | "K" => 3,
                "M" => 6,
                "G" => 9,
                "T" => 12,
                "m" => -3,
                _ => {
                    return Err(format!(
                        "zram-generator reads no {number}{suffix}; write MiB"
                    ));
                }
            };
            let value = format!("{number}e{exponent}")
                .parse()
                .map_err(|_| "not a number")?;
            if exponent > 3 {
                mistake = Some(format!(
                    "zram-generator counts in MiB, so {number}{suffix} means {value} MiB there"
                ));
            }
            Ok(value)
        });
        let unreadable = |problem| {
            place.error(format!(
                "cannot work out {text:?}: {problem}. No set! command is run; if the value needs \
                 one, import a copy with its result written out"
            ))
        };
        let plain = plain.map_err(|problem| place.error(problem))?;
        let mebibytes = amount::evaluate(&plain, self.ram).map_err(unreadable)?;
        match mistake {
            Some(mistake) if mebibytes > LARGEST_WITH_SUFFIX => {
                return Err(
                    place.error(format!("{mistake}; write plain MiB, as in 4096 for 4 GiB"))
                );
            }
            Some(mistake) => self
                .notes
                .add(place, format!("{mistake}; that is kept, so check it")),
            None => {}
        }
        let is_amount = !plain.contains("ram") && mebibytes >= 0.0;
        let ours = if is_amount {
            amount::write((mebibytes * MIB as f64) as u64)
        } else {
            plain
        };
        Ok((ours, mebibytes))
    }

    /// Reads `primary(key=value,...) recompression...`.
    fn algorithm(&mut self) {
        let Some(Setting { text, place }) = self.take("compression-algorithm") else {
            return;
        };
        let (name, rest) = text.split_at(text.find(['(', ' ', '\t']).unwrap_or(text.len()));
        let bracketed = rest
            .strip_prefix('(')
            .and_then(|inner| inner.split_once(')'));
        let (parameters, recompression) = bracketed.unwrap_or(("", rest));
        if !recompression.is_empty() {
            let note = "becomes auto, which recompresses idle pages by itself";
            return self.notes.add(&place, format!("{text} {note}"));
        }
        set_algorithm(&mut self.section, name, &place, self.notes);
        for parameter in parameters
            .split(',')
            .map(str::trim)
            .filter(|text| !text.is_empty())
        {
            let level = parameter.strip_prefix("level=");
            match level.map(|level| format!("{name}:{level}").parse::<Algorithm>()) {
                Some(Ok(algorithm)) => self.section.set("algorithm", algorithm, &place),
                _ => self
                    .notes
                    .add(&place, format!("{name}'s {parameter} has no equivalent")),
            }
        }
    }

    fn options(&mut self) {
        let Some(Setting { text, place }) = self.take("options") else {
            return;
        };
        let mounted = self.section.get("mount").is_some();
        let (mut user, mut group) = ("", None);
        for option in text.split(',').map(str::trim) {
            match option.split_once('=').unwrap_or((option, "")) {
                ("discard" | "defaults" | "", _) => {}
                ("X-mount.mode", mode) if mounted => self.section.set("mode", mode, &place),
                ("X-mount.owner", name) if mounted => user = name,
                ("X-mount.group", name) if mounted => group = Some(name),
                _ => self
                    .notes
                    .add(&place, format!("the option {option} has no equivalent")),
            }
        }
        match group {
            Some(group) => self.section.set("owner", format!("{user}:{group}"), &place),
            None if !user.is_empty() => self.section.set("owner", user, &place),
            None => {}
        }
    }
}

fn optional_mebibytes(Setting { text, place }: &Setting) -> anyhow::Result<Option<u64>> {
    match text.parse::<u32>() {
        Ok(count) => Ok(Some(u64::from(count) * MIB)),
        Err(_) if text == "none" => Ok(None),
        Err(_) => Err(place.error(format!("{text:?} is neither a number of MiB nor none"))),
    }
}
