//! Converts the kinds of value that several tools share: algorithms, sizes, priorities and mount options.

use std::path::Path;

use denseram_codec::zstd::MAX_LEVEL;
use denseram_device::{check_mount_options, parse_name};
use denseram_size::{self as size, MIB};

use super::notes::ImportNotes;
use super::shell;
use crate::device::parse_priority;
use crate::section::{Section, Setting};
use crate::text::FileLocation;

pub const ONE_DEVICE_IS_ENOUGH: &str = "is not needed: one device serves every processor";
/// The directory where rpi-swap links each loop device, under the systemd-escaped path of its file.
const LOOP_LINKS: &str = "/dev/disk/by-backingfile/";

/// A section for a kept (persistent) directory. The device is named after the path's last component.
pub fn kept_directory(directory: &Path, place: &FileLocation) -> Section {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    // Keep the name short, so that a number can be appended if the name is taken.
    let name = parse_name(&name)
        .ok()
        .filter(|name| name.len() < 24 && !name.contains('.'));
    let mut section = Section::new(name.as_deref().unwrap_or("kept"), place.clone());
    section.set("mount", directory.components().as_path().display(), place);
    section.set("persist", true, place);
    section
}

/// Sets the algorithm that is closest to the kernel's algorithm `name`. An unknown name leaves it at `auto`.
pub fn set_algorithm(
    section: &mut Section,
    name: &str,
    place: &FileLocation,
    notes: &mut ImportNotes,
) {
    let note = match name.to_ascii_lowercase().as_str() {
        "" => return,
        same @ ("lz4" | "zstd") => return section.set("algorithm", same, place),
        "lzo" | "lzo-rle" | "lz4hc" => {
            section.set("algorithm", "lz4", place);
            format!("there is no {name}; auto takes its place, and lz4 is the closest")
        }
        _ => format!("there is no algorithm {name:?}; auto takes its place"),
    };
    notes.add(place, note);
}

/// Applies an algorithm's `key=value` parameters. Only zstd's level has an equivalent.
pub fn set_parameters<'a>(
    section: &mut Section,
    algorithm: &str,
    parameters: impl Iterator<Item = &'a str>,
    place: &FileLocation,
    notes: &mut ImportNotes,
) {
    for parameter in parameters.filter(|text| !text.is_empty()) {
        let level = parameter.strip_prefix("level=");
        match level.and_then(|level| level.parse::<i64>().ok()) {
            // Level 0 means zstd's default, which denseram writes as plain `zstd`.
            Some(0) if algorithm == "zstd" => {}
            Some(level) if algorithm == "zstd" => {
                let nearest = level.clamp(1, MAX_LEVEL.into());
                section.set("algorithm", format!("zstd:{nearest}"), place);
                if nearest != level {
                    let note = format!("zstd's levels are 1 to {MAX_LEVEL} here");
                    notes.add(
                        place,
                        format!("{note}, so the closest to {level} is {nearest}"),
                    );
                }
            }
            _ => notes.add(
                place,
                format!("{algorithm}'s {parameter} has no equivalent"),
            ),
        }
    }
}

/// Sets the priority, normalised to a valid TOML integer: `05` and `+5` become `5`.
pub fn set_priority(section: &mut Section, text: &str, place: &FileLocation) -> anyhow::Result<()> {
    let priority = parse_priority(text).map_err(|problem| place.error(problem))?;
    section.set("priority", priority, place);
    Ok(())
}

/// Uses zram's writeback device as the backing store. A loop device disappears with the tool that created it,
/// so its file is used instead. If that file is not known, the setting is dropped.
pub fn set_backing(
    section: &mut Section,
    Setting { text, place }: &Setting,
    notes: &mut ImportNotes,
) {
    if let Some(file) = text.strip_prefix(LOOP_LINKS).and_then(unescaped_path) {
        notes.add(
            place,
            format!("the backing store is {file} itself, with no loop device"),
        );
        section.set("backing", file, place);
    } else if text.starts_with("/dev/loop") || text.starts_with(LOOP_LINKS) {
        let note = "is a loop device, which is left out; give its file as backing = \"PATH\"";
        notes.add(place, format!("{text} {note}"));
    } else if text.starts_with("/dev/zram") || text.starts_with("/dev/disk/by-label/zram") {
        let note = "is left out as a backing store: it is zram too, and ends with the old tool";
        notes.add(place, format!("{text} {note}"));
    } else {
        section.set("backing", text, place);
    }
}

/// Undoes `systemd-escape --path`.
fn unescaped_path(name: &str) -> Option<String> {
    let name = name.replace('-', "/");
    let mut pieces = name.split("\\x");
    let mut path = Vec::from(format!("/{}", pieces.next()?));
    for piece in pieces {
        let (code, rest) = piece.split_at_checked(2)?;
        path.push(u8::from_str_radix(code, 16).ok()?);
        path.extend(rest.bytes());
    }
    String::from_utf8(path).ok()
}

/// Makes a mounted disk allow device files and setuid programs, as mount(8) does and denseram by itself does
/// not. A `nodev` or `nosuid` among its options still applies.
pub fn allow_dev_and_suid(section: &mut Section) {
    let own = section.get("mount-options").map_or("", |it| &it.text);
    let has = |wanted| own.split(',').any(|option| option == wanted);
    if !(has("defaults") || has("nodev") && has("nosuid")) {
        let (options, place) = (format!("defaults,{own}"), section.place.clone());
        section.set("mount-options", options.trim_end_matches(','), &place);
    }
}

/// Applies the options of an fstab line.
pub fn set_options(section: &mut Section, options: &Setting, notes: &mut ImportNotes) {
    let (mounted, place) = (section.get("mount").is_some(), &options.place);
    let (mut user, mut group, mut kept) = ("", None, Vec::new());
    for option in options.text.split(',').map(str::trim) {
        match option.split_once('=').unwrap_or((option, "")) {
            ("discard" | "nofail" | "auto" | "sw" | "", _) => {}
            ("defaults", _) if !mounted => {}
            ("pri", priority) if !mounted && set_priority(section, priority, place).is_ok() => {}
            _ if !mounted => notes.add(place, format!("the option {option} has no equivalent")),
            ("X-mount.mode", mode) => section.set("mode", mode, place),
            ("X-mount.owner", name) => user = name,
            ("X-mount.group", name) => group = Some(name),
            _ => match check_mount_options(option) {
                Ok(option) => kept.push(option),
                Err(why) => notes.add(place, format!("the option {why}")),
            },
        }
    }
    if !kept.is_empty() {
        section.set("mount-options", kept.join(","), place);
    }
    if mounted {
        allow_dev_and_suid(section);
    }
    match group {
        Some(group) => section.set("owner", format!("{user}:{group}"), place),
        None if !user.is_empty() => section.set("owner", user, place),
        None => {}
    }
}

pub fn note_sysctl(knob: &str, value: &str, place: &FileLocation, notes: &mut ImportNotes) {
    let note = format!("put vm.{knob} = {value} in a file in /etc/sysctl.d");
    notes.add(place, format!("denseram sets no {knob}; {note}"));
}

pub fn is_true(flag: &Setting) -> bool {
    ["true", "yes", "y", "1"].contains(&flag.text.to_ascii_lowercase().as_str())
}

fn number(text: &str) -> Option<f64> {
    let number = text.parse::<f64>().ok();
    number.filter(|number| number.is_finite() && *number >= 0.0)
}

pub fn factor(Setting { text, place }: &Setting) -> anyhow::Result<f64> {
    number(text).ok_or_else(|| place.error(format!("{text:?} is not a factor like 1.5")))
}

pub fn percentage(Setting { text, place }: &Setting) -> anyhow::Result<f64> {
    let percent = number(text.trim_end_matches('%'));
    percent.ok_or_else(|| place.error(format!("{text:?} is not a percentage like 50")))
}

/// Formats a setting as a percentage of RAM, such as `50%`.
pub fn share(setting: &Setting) -> anyhow::Result<String> {
    percentage(setting).map(|percent| format!("{percent}%"))
}

/// Parses a number of MiB, and returns bytes. Arithmetic such as `2*1024` is accepted, as it works in the
/// tools' scripts. An explicit unit overrides MiB.
pub fn mebibytes(Setting { text, place }: &Setting) -> anyhow::Result<u64> {
    let bytes = match shell::whole_number(text) {
        Some(count) => Ok(count.saturating_mul(MIB)),
        None if text.contains('%') => Err(String::new()),
        None => size::parse(text),
    };
    bytes.map_err(|_| place.error(format!("{text:?} is not a number of MiB like 1024")))
}

/// Translates a size in the kernel's syntax, where a bare number is bytes. A percentage of RAM is kept.
pub fn kernel_size(text: &str, place: &FileLocation) -> anyhow::Result<String> {
    let bytes = size::parse(text).map_err(|problem| place.error(problem))?;
    Ok(match text.contains('%') {
        true => text.into(),
        false => denseram_device::amount::write(bytes),
    })
}

/// Sets the limit from zram's `mem_limit`, where 0 means no limit.
pub fn set_limit(section: &mut Section, text: &str, place: &FileLocation) -> anyhow::Result<()> {
    let limit = kernel_size(text, place)?;
    if size::parse(&limit) != Ok(0) {
        section.set("limit", limit, place);
    }
    Ok(())
}

/// Adds a quarter to `size` for ext4's tables and directories, so that the disk holds as much as the old one.
pub fn with_ext4_overhead(size: &str) -> String {
    match (
        size.strip_suffix('%').map(str::parse::<f64>),
        size::parse(size),
    ) {
        (Some(Ok(share)), _) => format!("{}%", share * 1.25),
        (None, Ok(bytes)) => denseram_device::amount::write(
            bytes
                .saturating_add(bytes / 4)
                .checked_next_multiple_of(MIB)
                .unwrap_or(bytes),
        ),
        _ => size.into(),
    }
}

/// Sets a disk's limit from zram's `mem_limit`. An absolute limit is raised by 8 MiB, because zram counts
/// only compressed data, while denseram also counts its tables and processes.
pub fn set_disk_limit(
    section: &mut Section,
    text: &str,
    place: &FileLocation,
) -> anyhow::Result<()> {
    const OWN_COSTS: u64 = 8 * size::MIB;
    let limit = kernel_size(text, place)?;
    match size::parse(&limit) {
        Ok(bytes @ 1..) if !limit.contains('%') => section.set(
            "limit",
            denseram_device::amount::write(bytes + OWN_COSTS),
            place,
        ),
        _ => set_limit(section, text, place)?,
    }
    Ok(())
}
