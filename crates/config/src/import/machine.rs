//! Imports a whole system: the tools that start at boot, and the zram devices that are running.

use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::draft::Draft;
use super::tool::{Starter, Tool, UDEV_RULES};
use super::{generator, running, tool_file, udev};
use crate::section::Section;
use crate::text::{self, FileLocation, Text};

/// Imports everything that the system at `root` uses. Returns false if no tool and no device was found.
pub fn read(draft: &mut Draft, root: &Path) -> anyhow::Result<bool> {
    let devices = running::find(root);
    let mut has_found = !devices.is_empty();
    for &tool in Tool::value_variants() {
        for file in files_of(tool, root, draft)? {
            has_found = true;
            let has_zram = has_swap(draft) || devices.iter().any(|it| it.swap_path().is_some());
            let beside_zram = (tool == Tool::DphysSwapfile && has_zram)
                .then_some("keeps its swap file, for when the compressed swap is full");
            match why_off(tool, root).or(beside_zram) {
                Some(reason) => {
                    let note = format!("this is not imported: {tool} {reason}");
                    draft.notes.add(&FileLocation::whole(&file), note);
                }
                None => {
                    let text = text::is_present(&file).then(|| Text::read(&file));
                    tool_file::read(draft, tool, &file, text.transpose()?)?;
                }
            }
        }
    }
    // dphys-swapfile is not imported while zram swap runs. So if a zram swap device is running, any swap in
    // the draft comes from a zram tool and describes that device.
    let has_swap = has_swap(draft);
    for device in &devices {
        if device.import(draft, has_swap)? {
            draft.switch_off.unknown_starter();
        }
    }
    if !devices.is_empty() || root.join("proc/swaps").exists() {
        let areas = devices.iter().filter_map(running::RunningZram::swap_path);
        draft.switch_off.set_running_swap(areas.collect());
    }
    Ok(has_found)
}

fn has_swap(draft: &Draft) -> bool {
    let is_swap = |it: &Section| it.get("mount").or(it.get("enabled")).is_none();
    draft.sections.iter().any(is_swap)
}

/// The main files to import for `tool`. For a tool that works without its file, that file may not exist.
fn files_of(tool: Tool, root: &Path, draft: &mut Draft) -> anyhow::Result<Vec<PathBuf>> {
    let mut mains = tool.files().iter().map(|file| root.join(file));
    if tool == Tool::Udev {
        let mut files = text::drop_ins(&[root.join(UDEV_RULES)], "rules")?;
        files.retain(|file| match Text::read(file) {
            Ok(rules) => rules
                .statements()
                .any(|(_, rule)| udev::is_own_syntax(rule)),
            Err(error) => {
                draft
                    .notes
                    .add(&FileLocation::whole(file), format!("{error:#}"));
                false
            }
        });
        return Ok(files);
    }
    let Some(layers) = tool.layers() else {
        let is_installed = mains.clone().any(|file| text::is_present(&file));
        return Ok(Vec::from_iter(mains.next().filter(|_| is_installed)));
    };
    let main = mains.next().unwrap_or_default();
    let is_used =
        layers.has_files(&main)? || tool == Tool::ZramGenerator && generator::is_asked_for(&main);
    Ok(Vec::from_iter(
        is_used.then(|| layers.file_in_force(&main).unwrap_or(main)),
    ))
}

/// Why `tool` does not run at boot, or `None` if it does. On a system with no sign of systemd, a tool that
/// has a file is assumed to run.
fn why_off(tool: Tool, root: &Path) -> Option<&'static str> {
    let at = |path: String| root.join(path);
    let is_masked = |path| fs::read_link(at(path)).is_ok_and(|it| it == Path::new("/dev/null"));
    let is_booted = root.join("run/systemd/system").is_dir();
    let is_installed = |path: String| {
        let homes = ["etc", "usr/local/lib", "usr/lib", "lib"];
        homes
            .iter()
            .any(|home| at(format!("{home}/systemd/{path}")).exists())
    };
    match tool.starter() {
        Starter::File => None,
        Starter::InitScript(name) => match fs::read_dir(root.join("etc/runlevels")) {
            Ok(levels) => {
                let is_wanted = levels
                    .flatten()
                    .any(|level| level.path().join(name).is_symlink());
                (!is_wanted).then_some("is in no runlevel")
            }
            Err(_) => is_booted.then_some("reads this file only under OpenRC"),
        },
        Starter::Generator(name) if is_masked(format!("etc/systemd/system-generators/{name}")) => {
            Some("is masked")
        }
        Starter::Generator(name) => (is_booted
            && !is_installed(format!("system-generators/{name}")))
        .then_some("is not installed"),
        Starter::Service(name) if is_masked(format!("etc/systemd/system/{name}.service")) => {
            Some("is masked")
        }
        Starter::Service(name) => {
            let units = ["etc", "usr/lib", "lib"].map(|home| at(format!("{home}/systemd/system")));
            let mut entries = units.iter().flat_map(fs::read_dir).flatten().flatten();
            let is_wanted =
                entries.any(|it| it.path().join(format!("{name}.service")).is_symlink());
            let has_systemd = is_booted || is_installed(format!("system/{name}.service"));
            (has_systemd && !is_wanted).then_some("is not enabled")
        }
    }
}
