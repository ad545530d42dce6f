//! Imports `zram-generator.conf` and its drop-ins.

mod sections;

use std::fs;
use std::path::Path;

use denseram_device::amount;
use denseram_size::MIB;
pub use sections::is_own_syntax;
use sections::{GeneratorVariables, Sections, Zram};

use super::draft::Draft;
use super::layers::GENERATOR;
use super::notes::ImportNotes;
use super::step::Step;
use super::values::{
    allow_dev_and_suid, set_algorithm, set_backing, set_options, set_parameters, set_priority,
};
use crate::section::{Section, Setting};
use crate::text::{FileLocation, Text};

const DEFAULT_SIZE: &str = "min(ram / 2, 4096)";
/// The drop-in that rpi-swap writes at each boot, and the keys of `[zram0]` that it sets. It overrides the main
/// file, and the drop-ins whose names sort before it.
const RPI_DROP_IN: &str = "20-rpi-swap-zram0-ctrl.conf";
const RPI_DROP_IN_KEYS: [&str; 4] = [
    "host-memory-limit",
    "fs-type",
    "zram-size",
    "writeback-device",
];
const ON: [&str; 5] = ["", "=1", "=yes", "=true", "=on"];
const OFF: [&str; 4] = ["=0", "=no", "=false", "=off"];
/// The largest size accepted from an expression with a unit suffix, in MiB (1 TiB). zram-generator reads `4G`
/// as 4 billion MiB, so a larger result is surely a mistake.
const LARGEST_WITH_SUFFIX: f64 = (1 << 20) as f64;

/// The value of `systemd.zram` on the kernel command line of the system that holds the file `main`. `None` if
/// it is not set, or if the command line cannot be read.
fn kernel_switch(main: &Path) -> Option<(bool, FileLocation)> {
    let file = GENERATOR.root_of(main)?.join("proc/cmdline");
    let line = fs::read_to_string(&file).ok()?;
    let mut values = (line.split_whitespace()).filter_map(|word| word.strip_prefix("systemd.zram"));
    let is_on = values.rfind(|it| ON.contains(it) || OFF.contains(it))?;
    Some((ON.contains(&is_on), FileLocation::whole(&file)))
}

/// True if the kernel command line turns zram-generator on. It then creates a device even without a file.
pub fn is_asked_for(main: &Path) -> bool {
    kernel_switch(main).is_some_and(|(is_on, _)| is_on)
}

/// Imports the main file and then its drop-ins. `main` is the text at `path`, or `None` if that file is
/// missing.
pub fn read(draft: &mut Draft, path: &Path, main: Option<Text>) -> anyhow::Result<()> {
    let mut sections = Sections::default();
    GENERATOR.read_each(path, main, &mut draft.notes, |text, notes| {
        sections.read(text, notes)
    })?;
    let switch = kernel_switch(path);
    match &switch {
        Some((true, place)) => sections.add(0, place.clone())?,
        Some((false, place)) => draft.notes.add(
            place,
            "systemd.zram turns zram-generator off, so its devices have enabled = false",
        ),
        None => {}
    }
    if draft.has_rpi_zram {
        sections.zrams.remove(&0);
    }
    for (number, zram) in sections.zrams {
        let mut section = Section::new(&format!("zram{number}"), zram.place.clone());
        if let Some((false, place)) = &switch {
            section.set("enabled", false, place);
        }
        let conversion = Conversion {
            zram,
            section,
            variables: &sections.variables,
            notes: &mut draft.notes,
            ram: draft.ram,
        };
        if let Some(section) = conversion.run()? {
            draft.add(section)?;
        }
    }
    Ok(())
}

/// Applies zram-generator's own settings for `zram0` to `swap`, which is rpi-swap's zram device on the system at
/// `root`. `None` if those settings make the device one that cannot be imported.
pub fn apply_to_rpi_swap(
    draft: &mut Draft,
    root: &Path,
    swap: Section,
) -> anyhow::Result<Option<Section>> {
    let path = root.join("etc/systemd/zram-generator.conf");
    let path = GENERATOR.file_in_force(&path).unwrap_or(path);
    let main = path.exists().then(|| Text::read(&path)).transpose()?;
    let mut sections = Sections::default();
    GENERATOR.read_each(&path, main, &mut draft.notes, |text, notes| {
        sections.read(text, notes)?;
        let is_overridden =
            text.path == path || text.path.file_name() <= Some(RPI_DROP_IN.as_ref());
        if let Some(zram) = sections.zrams.get_mut(&0).filter(|_| is_overridden) {
            zram.settings
                .retain(|key, _| !RPI_DROP_IN_KEYS.contains(&key.as_str()));
        }
        Ok(())
    })?;
    let Some(zram) = sections.zrams.remove(&0) else {
        return Ok(Some(swap));
    };
    // Only rpi-swap's drop-in keeps zram-generator from starting zram0 by itself, and this one overrides it.
    if zram.settings.contains_key("host-memory-limit") {
        draft.switch_off.push(Step::MaskGenerator("zram-generator"));
    }
    let conversion = Conversion {
        zram,
        section: swap,
        variables: &sections.variables,
        notes: &mut draft.notes,
        ram: draft.ram,
    };
    conversion.run()
}

/// Converts one `[zramN]` section. Each step removes the keys that it handles from `zram`, and the keys left
/// over are reported as having no equivalent.
struct Conversion<'a> {
    zram: Zram,
    section: Section,
    variables: &'a GeneratorVariables,
    notes: &'a mut ImportNotes,
    ram: u64,
}

impl Conversion<'_> {
    fn run(mut self) -> anyhow::Result<Option<Section>> {
        let file_system = self.take("fs-type").filter(|kind| kind.text != "swap");
        match (self.take("mount-point"), file_system) {
            (Some(Setting { text, place }), _) if Path::new(&text) == Path::new("/") => {
                let note = "is left out: denseram cannot hold the root file system";
                self.notes
                    .add(&place, format!("{} {note}", self.section.name));
                return Ok(None);
            }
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
        if let Some(options) = self.take("options") {
            set_options(&mut self.section, &options, self.notes);
        }
        if let Some(device) = self.take("writeback-device") {
            // It replaces rpi-swap's file.
            self.section.unset("backing");
            self.section.unset("backing-size");
            set_backing(&mut self.section, &device, self.notes);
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
        allow_dev_and_suid(&mut self.section);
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
                // A limit that cannot be evaluated is only noted, as a device works without one.
                Err(error) => self
                    .notes
                    .add_verbatim(format!("{error}. For now there is no limit")),
            }
        }
        let size = match (self.obsolete_size()?, self.take("zram-size")) {
            (Some(obsolete), Some(overridden)) => {
                let note = "zram-size is overridden by zram-fraction or max-zram-size";
                self.notes.add(&overridden.place, note);
                obsolete
            }
            (None, None) if self.section.get("size").is_some() => return Ok(()),
            (obsolete, size) => obsolete.or(size).unwrap_or_else(|| Setting {
                text: DEFAULT_SIZE.into(),
                place: self.zram.place.clone(),
            }),
        };
        let (expression, _) = self.expression(&size)?;
        self.section.set("size", expression, &size.place);
        Ok(())
    }

    /// The size expression for the obsolete keys `zram-fraction` and `max-zram-size`. `None` if neither is
    /// set.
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
                        manual gives a cap of 4096 MiB";
            self.notes.add(&place, note);
        }
        let share = format!("floor(ram * {fraction})");
        let text = match most.as_ref().map(optional_mebibytes).transpose()?.flatten() {
            Some(bytes) => format!("min({share}, {})", bytes / MIB),
            None => share,
        };
        Ok(Some(Setting { text, place }))
    }

    /// Translates a size expression to denseram's syntax, and also returns its value in MiB. The syntax
    /// differs only in suffixes, which are decimal factors in zram-generator and binary units in denseram.
    fn expression(&mut self, Setting { text, place }: &Setting) -> anyhow::Result<(String, f64)> {
        let mut mistake = None;
        // Put a space before the modulo operator, as denseram reads `50%` as a share of RAM.
        let spaced = self
            .variables
            .fill_in(text)
            .replace(" %", "%")
            .replace('%', " %");
        let plain = amount::rewrite_units(&spaced, |number, suffix| {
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

    /// Imports `compression-algorithm`, whose form is `primary(key=value,...) secondary... (options)`. The
    /// secondary algorithms and the options are for recompression.
    fn algorithm(&mut self) {
        let Some(Setting { text, place }) = self.take("compression-algorithm") else {
            return;
        };
        let words = text.replace(", ", ",");
        let (options, algorithms): (Vec<_>, Vec<_>) = words
            .split_whitespace()
            .partition(|word| word.starts_with('('));
        let [algorithm] = algorithms[..] else {
            let note = "becomes auto, which recompresses idle pages by itself";
            return self.notes.add(&place, format!("{text} {note}"));
        };
        let (name, parameters) = algorithm.split_once('(').unwrap_or((algorithm, ""));
        set_algorithm(&mut self.section, name, &place, self.notes);
        let parameters = parameters.trim_end_matches(')').split(',');
        set_parameters(&mut self.section, name, parameters, &place, self.notes);
        for options in options {
            let note = "is for recompression, and there is no second algorithm to do any";
            self.notes.add(&place, format!("{options} {note}"));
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
