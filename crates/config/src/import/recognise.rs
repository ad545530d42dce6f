//! Detects which tool a configuration file belongs to.
//!
//! The evidence, strongest first: syntax that only one tool uses, the file's name, and variables that fit
//! exactly one tool. A common variable such as `SIZE=` is not enough.

use std::collections::BTreeSet;
use std::path::Path;

use clap::ValueEnum;

use super::swap_files::{RPI_KEYS, RPI_SECTIONS};
use super::tool::Tool;
use super::{asd, folder2ram, generator, ini, shell, udev, zram_init, ztab};
use crate::text::{FileLocation, Text};

/// The variables of a tool whose file is a shell fragment. A name that ends in `_` matches as a prefix.
struct Vocabulary {
    tool: Tool,
    /// The variables that only this tool uses.
    distinctive: &'static [&'static str],
    /// The tool's variables that other programs use too.
    common: &'static [&'static str],
}

const VOCABULARIES: [Vocabulary; 6] = [
    Vocabulary {
        tool: Tool::ZramTools,
        distinctive: &["PERCENT", "PERCENTAGE", "ALLOCATION"],
        common: &["ALGO", "SIZE", "PRIORITY", "CORES"],
    },
    Vocabulary {
        tool: Tool::Armbian,
        distinctive: &[
            "ZRAM_PERCENTAGE",
            "MEM_LIMIT_PERCENTAGE",
            "ZRAM_MAX_DEVICES",
            "ZRAM_BACKING_DEV",
            "SWAP_ALGORITHM",
            "RAMLOG_ALGORITHM",
            "TMP_ALGORITHM",
        ],
        common: &["ENABLED", "SWAP", "SWAP_PRIORITY", "TMP_SIZE"],
    },
    Vocabulary {
        tool: Tool::PopZram,
        distinctive: &["PORTION", "PAGE_CLUSTERS"],
        common: &["ALGO", "MAX_SIZE", "SWAPPINESS"],
    },
    Vocabulary {
        tool: Tool::Log2ram,
        distinctive: &["PATH_DISK", "ZL2R", "LOG_DISK_SIZE", "JOURNALD_AWARE"],
        common: &[
            "SIZE",
            "USE_RSYNC",
            "MAIL",
            "COMP_ALG",
            "NOTIFICATION",
            "NOTIFICATION_",
        ],
    },
    Vocabulary {
        tool: Tool::DphysSwapfile,
        distinctive: &[
            "CONF_SWAPFILE",
            "CONF_SWAPSIZE",
            "CONF_SWAPFACTOR",
            "CONF_MAXSWAP",
            "CONF_MAXDISK_PCT",
        ],
        common: &[],
    },
    Vocabulary {
        tool: Tool::SystemdSwap,
        distinctive: &[
            "zram_enabled",
            "zswap_enabled",
            "swapfc_",
            "swapfu_",
            "swapd_",
        ],
        common: &[
            "zram_size",
            "zram_count",
            "zram_streams",
            "zram_alg",
            "zram_prio",
            "zram_mem_limit",
            "zswap_",
        ],
    },
];

fn is_among(name: &str, names: &[&str]) -> bool {
    let matches = |it: &&str| *it == name || it.ends_with('_') && name.starts_with(it);
    names.iter().any(matches)
}

/// The names of the variables in a file.
struct Names<'a> {
    /// The variables that the file sets, except those that it uses to compute other values.
    set: BTreeSet<&'a str>,
    /// All assigned variables, including commented-out ones. A packaged file may have only comments.
    mentioned: BTreeSet<&'a str>,
}

impl<'a> Names<'a> {
    fn of(text: &'a Text) -> Self {
        let used = text.content.split('$').skip(1).flat_map(|rest| {
            let sum = rest.strip_prefix("((").and_then(|it| it.split_once("))"));
            let words = sum.map_or(rest.trim_start_matches('{'), |it| it.0);
            let words = words.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            words.take(if sum.is_some() { usize::MAX } else { 1 })
        });
        let used = BTreeSet::from_iter(used);
        let set = text
            .statements()
            .flat_map(|(_, line)| shell::assigned_names(line));
        Self {
            set: set.filter(|name| !used.contains(name)).collect(),
            mentioned: uncommented(text).flat_map(shell::assigned_names).collect(),
        }
    }
}

impl Vocabulary {
    fn knows(&self, name: &str) -> bool {
        is_among(name, self.distinctive) || is_among(name, self.common)
    }

    fn count(names: &BTreeSet<&str>, test: impl Fn(&str) -> bool) -> usize {
        names.iter().filter(|name| test(name)).count()
    }

    /// True if the variables alone show that the file belongs to this tool.
    fn fits(&self, names: &Names) -> bool {
        let distinctive = Self::count(&names.mentioned, |name| is_among(name, self.distinctive));
        let known = Self::count(&names.mentioned, |name| self.knows(name));
        match Self::count(&names.set, |name| !self.knows(name)) {
            0 => distinctive > 0 || known > 1,
            // Allow a few unknown variables among many known ones: they may be typos, or from a newer
            // release.
            foreign => {
                distinctive > 0 && Self::count(&names.set, |name| self.knows(name)) > 2 * foreign
            }
        }
    }

    /// True if the variables do not rule this tool out. This weaker test is for a file that has the tool's
    /// name.
    fn allows(&self, names: &Names) -> bool {
        let is_others = |name: &str| {
            let tells = |other: &Self| other.tool != self.tool && is_among(name, other.distinctive);
            VOCABULARIES.iter().any(tells)
        };
        let has_own = Self::count(&names.set, |name| is_among(name, self.distinctive)) > 0;
        let known = Self::count(&names.mentioned, |name| self.knows(name));
        (known > 0 || names.set.is_empty()) && (has_own || Self::count(&names.set, is_others) == 0)
    }
}

fn uncommented(text: &Text) -> impl Iterator<Item = &str> {
    (text.content.lines()).map(|line| line.trim_matches(|c: char| c == '#' || c.is_whitespace()))
}

/// The tool that the file's name or location suggests. `None` if it suggests no tool.
pub fn by_name(path: &Path) -> Option<Tool> {
    let name = path.file_name()?.to_string_lossy();
    let is_named = |tool: &&Tool| {
        tool.mark().is_some_and(|mark| name.contains(mark))
            || tool
                .layers()
                .is_some_and(|layers| layers.root_of(path).is_some())
    };
    Tool::value_variants().iter().find(is_named).copied()
}

fn by_syntax<'a>(lines: impl Iterator<Item = &'a str>) -> Option<Tool> {
    let (mut has_rpi_section, mut has_other_section, mut has_rpi_key) = (false, false, false);
    for line in lines {
        if generator::is_own_syntax(line) {
            return Some(Tool::ZramGenerator);
        } else if udev::is_own_syntax(line) {
            return Some(Tool::Udev);
        } else if ztab::is_own_syntax(line) {
            return Some(Tool::ZramConfig);
        } else if zram_init::is_own_syntax(line) {
            return Some(Tool::ZramInit);
        } else if folder2ram::is_own_syntax(line) {
            return Some(Tool::Folder2ram);
        } else if asd::is_own_syntax(line) {
            return Some(Tool::AnythingSyncDaemon);
        } else if let Some(section) = ini::section_name(line) {
            has_rpi_section |= RPI_SECTIONS.contains(&section);
            has_other_section |= !RPI_SECTIONS.contains(&section);
        } else if let Some((key, _)) = line.split_once('=') {
            has_rpi_key |= RPI_KEYS.contains(&key.trim());
        }
    }
    (has_rpi_section && has_rpi_key && !has_other_section).then_some(Tool::RpiSwap)
}

pub fn recognise(text: &Text) -> anyhow::Result<Tool> {
    let statements = || text.statements().map(|(_, line)| line);
    let sections = Vec::from_iter(statements().filter_map(ini::section_name));
    if let Some(tool) = by_syntax(statements()) {
        return Ok(tool);
    }
    let names = Names::of(text);
    let is_possible = |tool: &Tool| match VOCABULARIES.iter().find(|it| it.tool == *tool) {
        Some(vocabulary) => {
            let is_prose = names.mentioned.is_empty() && statements().next().is_some();
            sections.is_empty() && !is_prose && vocabulary.allows(&names)
        }
        None if *tool == Tool::RpiSwap => sections.iter().all(|it| RPI_SECTIONS.contains(it)),
        None => statements().next().is_none(),
    };
    if let Some(tool) = by_name(&text.path).filter(is_possible) {
        return Ok(tool);
    }
    let mut fitting = VOCABULARIES
        .iter()
        .filter(|it| sections.is_empty() && it.fits(&names));
    if let (Some(only), None) = (fitting.next(), fitting.next()) {
        return Ok(only.tool);
    }
    let has_only_sections = statements().count() == sections.len();
    let commented = by_syntax(uncommented(text)).filter(|_| has_only_sections);
    commented.ok_or_else(|| FileLocation::whole(&text.path).error(refusal(&names, &sections)))
}

/// The error message for a file that was not recognised.
fn refusal(names: &Names, sections: &[&str]) -> String {
    let all = Vec::from_iter(Tool::value_variants().iter().map(Tool::to_string)).join(", ");
    let known = |it: &&Vocabulary| Vocabulary::count(&names.set, |name| it.knows(name));
    let nearest = VOCABULARIES
        .iter()
        .rev()
        .max_by_key(known)
        .filter(|it| known(it) > 0);
    let cause = match (sections.first(), nearest) {
        (Some(section), _) if section.starts_with("device.") => {
            return "this is denseram's own configuration, which needs no import".into();
        }
        (Some(section), _) => format!("[{section}] and its keys are of no tool that is known"),
        (None, None) => "this has no settings of a tool that is known".into(),
        (None, Some(nearest)) => {
            let tool = nearest.tool;
            let (own, foreign): (Vec<&str>, Vec<_>) =
                names.set.iter().partition(|it| nearest.knows(it));
            match foreign.first() {
                Some(foreign) => format!(
                    "{tool} has {} but no {foreign}, so this seems to be another tool's file",
                    own[0]
                ),
                None => format!("{} alone does not show that this is for {tool}", own[0]),
            }
        }
    };
    format!(
        "{cause}. If it is for one of these, name that with --from: {all}. For any other, run \
         `denseram import` with no file while its zram is in use"
    )
}
