//! Imports the running zram devices, from `/sys` and `/proc`.

use std::fs;
use std::path::{Path, PathBuf};

use denseram_device::amount;
use denseram_linux::{fstab, swap};
use denseram_size as size;

use super::draft::Draft;
use super::values::{set_algorithm, set_backing, set_limit, set_options};
use crate::section::{Section, Setting};
use crate::text::FileLocation;

const PERSIST_SETTING: &str = "persist = true";

/// What a zram device is used for.
enum ZramUsage {
    Swap {
        priority: i16,
    },
    Mount {
        directory: PathBuf,
        kind: String,
        options: String,
    },
}

pub struct RunningZram {
    name: String,
    directory: PathBuf,
    bytes: u64,
    usage: Option<ZramUsage>,
}

/// The zram devices of the system at `root` that have a size, ordered by number.
pub fn find(root: &Path) -> Vec<RunningZram> {
    let (swaps, mounts) = (
        swap::areas_under(root),
        fstab::read(&root.join("proc/mounts")),
    );
    let device = |entry: fs::DirEntry| {
        let (name, directory) = (entry.file_name().into_string().ok()?, entry.path());
        name.strip_prefix("zram")?.parse::<u32>().ok()?;
        let bytes = attribute(&directory, "disksize")
            .parse()
            .ok()
            .filter(|&it| it > 0)?;
        let node = format!("/dev/{name}");
        let as_swap = swaps.iter().find(|area| area.path == Path::new(&node));
        let usage = match (as_swap, mounts.iter().find(|mount| mount.source == node)) {
            (Some(area), _) => Some(ZramUsage::Swap {
                priority: area.priority.try_into().ok()?,
            }),
            (_, Some(mount)) => Some(ZramUsage::Mount {
                directory: mount.directory.clone(),
                kind: mount.kind.clone(),
                options: mount.options.clone(),
            }),
            _ => None,
        };
        Some(RunningZram {
            name,
            directory,
            bytes,
            usage,
        })
    };
    let entries = fs::read_dir(root.join("sys/block")).into_iter().flatten();
    let mut devices = Vec::from_iter(entries.flatten().filter_map(device));
    devices.sort_by_key(|device| (device.name.len(), device.name.clone()));
    devices
}

fn attribute(directory: &Path, name: &str) -> String {
    let text = fs::read_to_string(directory.join(name)).unwrap_or_default();
    text.trim().into()
}

impl RunningZram {
    pub fn swap_path(&self) -> Option<String> {
        matches!(self.usage, Some(ZramUsage::Swap { .. })).then(|| format!("/dev/{}", self.name))
    }

    /// Adds the device to the draft, and returns true. Returns false if a tool's file already describes the
    /// device, or if the device is unused or has to stay on zram.
    pub fn import(&self, draft: &mut Draft, has_swap: bool) -> anyhow::Result<bool> {
        let place = FileLocation::whole(&self.directory);
        let mut section = Section::new(&self.name, place.clone());
        match &self.usage {
            None => {
                draft
                    .notes
                    .add(&place, "this is neither swap nor mounted, and is left out");
                return Ok(false);
            }
            Some(ZramUsage::Swap { .. }) if has_swap => {
                let size = size::format(self.bytes);
                let note =
                    "runs now; it is assumed to be the swap that the imported files describe";
                draft.notes.add(&place, format!("swap of {size} {note}"));
                return Ok(false);
            }
            // Negative priorities are assigned by the kernel. Import them all as -1, which lets the kernel
            // choose.
            Some(ZramUsage::Swap { priority }) => {
                section.set("priority", priority.max(&-1), &place)
            }
            Some(ZramUsage::Mount {
                directory,
                kind,
                options,
            }) => {
                let is_here = |it: &Section| {
                    it.get("mount")
                        .is_some_and(|it| Path::new(&it.text) == directory)
                };
                if draft.sections.iter().any(is_here) {
                    return Ok(false);
                }
                let shown = directory.to_string_lossy();
                // Leave /var/log alone: it would start empty, and programs expect their log directories to
                // exist.
                if draft.leaves_mounts || directory.starts_with("/var/log") {
                    draft.notes.add(
                        &place,
                        format!("{shown} stays on zram; once its tool is off, a mount with {PERSIST_SETTING} keeps it"),
                    );
                    return Ok(false);
                }
                section.set("mount", &shown, &place);
                let note = format!(
                    "if the old tool keeps its files across reboots, add {PERSIST_SETTING}"
                );
                draft
                    .notes
                    .add(&place, format!("{shown} will start empty; {note}"));
                if kind != "ext4" {
                    draft
                        .notes
                        .add(&place, format!("{kind} becomes ext4, as every mount is"));
                }
                let is_general = |it: &&str| ["nodev", "nosuid", "noexec"].contains(it);
                let general = options.split(',').filter(is_general);
                let (text, place) = (Vec::from_iter(general).join(","), place.clone());
                set_options(&mut section, &Setting { text, place }, &mut draft.notes);
            }
        }
        self.set_attributes(&mut section, draft)?;
        draft.add(section).map(|()| true)
    }

    fn set_attributes(&self, section: &mut Section, draft: &mut Draft) -> anyhow::Result<()> {
        const MEM_LIMIT: usize = 3;
        let (place, read) = (section.place.clone(), |name| {
            attribute(&self.directory, name)
        });
        section.set("size", amount::write(self.bytes), &place);
        if let Some(limit) = read("mm_stat").split_whitespace().nth(MEM_LIMIT) {
            set_limit(section, limit, &place)?;
        }
        // sysfs shows the selected algorithm in brackets.
        if read("recomp_algorithm").contains('[') {
            draft.notes.add(
                &place,
                "recompression becomes auto, which does it by itself",
            );
        } else if let Some(algorithm) = read("comp_algorithm").split(['[', ']']).nth(1) {
            set_algorithm(section, algorithm, &place, &mut draft.notes);
        }
        let device = read("backing_dev");
        if let Some(name) = device.strip_prefix("/dev/") {
            let file = attribute(&self.directory.with_file_name(name), "loop/backing_file");
            let text = if file.is_empty() { device } else { file };
            set_backing(section, &Setting { text, place }, &mut draft.notes);
        }
        Ok(())
    }
}
