//! Decides what a switch will change, or refuses. It changes nothing.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use denseram_config::import::{self, ImportPlan, Step};
use denseram_config::{DEFAULT_PATH, DeviceConfig, Host};

use denseram_device::file_system::mount_point;

use super::change::{Change, Content};
use super::disk::Disk;
use super::record::{self, Record};
use super::system::System;
use super::{gates, packaged};

const BY_HAND: &str = "`denseram import` prints a configuration and the steps to take by hand";

pub struct Plan {
    pub record: Record,
    pub imported: ImportPlan,
    /// The paths of the program and the units that no package has installed.
    pub installs: Vec<PathBuf>,
}

impl Plan {
    pub fn make(disk: &Disk, system: &dyn System, host: Host) -> anyhow::Result<Self> {
        let old_config = replaceable_config(disk)?;
        let mut plan = Self {
            record: Record::default(),
            imported: import::import_beside(&disk.root, host)?,
            installs: Vec::new(),
        };
        ensure!(
            plan.devices().next().is_some(),
            "the old set-up starts no device on this machine; for denseram's default swap, run \
             `systemctl enable --now denseram`"
        );
        for running in system.devices()? {
            let name = &running.name;
            ensure!(
                !running.is_swap
                    && !running.is_configured
                    && plan.devices().all(|it| it.name != *name),
                "the device {name} is in the way; end it with `denseram remove {name}` first"
            );
        }
        plan.check_directories(disk)?;
        plan.gate_old_tools(disk)?;
        let installs = packaged::missing(disk, system.own_program())?;
        plan.installs = Vec::from_iter(installs.iter().map(|it| it.path.clone()));
        let backing = plan.devices().filter_map(|it| it.backing.as_ref());
        let new_files = backing.filter(|it| !it.path.starts_with("/dev") && !disk.has(&it.path));
        plan.record.backing_files = Vec::from_iter(new_files.map(|it| it.path.clone()));

        plan.record.mount_points = Vec::from_iter(plan.directories().map(PathBuf::from));

        let record = &mut plan.record;
        record.format = record::FORMAT;
        record.tools = Vec::from_iter(plan.imported.tools.iter().map(ToString::to_string));
        record.changes.extend(gates::of_denseram());
        record.changes.extend(installs);
        record.changes.push(Change {
            path: DEFAULT_PATH.into(),
            content: Content::File {
                text: plan.imported.toml.clone(),
                mode: 0o644,
                old: old_config,
            },
        });
        record.changes.push(packaged::enabling(disk));
        let above = (record.changes.iter()).flat_map(|it| it.path.ancestors().skip(1));
        let missing = BTreeSet::from_iter(above.filter(|it| !disk.has(it)));
        record.directories = Vec::from_iter(missing.into_iter().map(PathBuf::from));
        Ok(plan)
    }

    /// The devices that the new set-up starts.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceConfig> {
        self.imported
            .devices
            .iter()
            .filter(|it| it.skipped.is_none())
    }

    /// The directories that change hands. Programs have files open in them, so that happens at the next boot.
    pub fn directories(&self) -> impl Iterator<Item = &Path> {
        self.devices().filter_map(DeviceConfig::mount)
    }

    pub fn has_swap(&self) -> bool {
        self.devices().any(DeviceConfig::is_swap)
    }

    /// The swap files that the old tools use. They stay, for the way back.
    pub fn old_swap_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.imported
            .switch_off
            .steps()
            .filter_map(|step| match step {
                Step::DeleteSwapFile(file) => Some(file),
                _ => None,
            })
    }

    /// The directories start only at the next boot, when no failure can bring the old tool back.
    fn check_directories(&self, disk: &Disk) -> anyhow::Result<()> {
        for device in self.devices().filter(|it| it.file_system.persist.is_some()) {
            let Some(directory) = device.mount() else {
                continue;
            };
            let name = directory.file_name().unwrap_or_default().display();
            ensure!(
                !(disk.at(directory).is_symlink()
                    && disk.has(directory.with_file_name(format!(".{name}-backup_asd")))),
                "anything-sync-daemon has replaced {} by a link, and a power cut would leave it so; end the programs \
                 that use it, and run `systemctl stop asd` first",
                directory.display()
            );
            let passed = &device.file_system.pass_through;
            if let Some(warning) =
                mount_point::warning_if_too_large(&disk.at(directory), device.size, passed)
            {
                bail!("{warning} in the old tool's configuration");
            }
        }
        Ok(())
    }

    fn gate_old_tools(&mut self, disk: &Disk) -> anyhow::Result<()> {
        ensure!(
            !self.imported.switch_off.has_unknown_starter(),
            "zram is in use, but no tool that denseram knows has set it up, so switch could not keep \
             it off; {BY_HAND}"
        );
        let changes = &mut self.record.changes;
        for step in self.imported.switch_off.steps() {
            match step {
                Step::DisableUnit { name, stops } => {
                    let suffix = if name.contains('.') { "" } else { ".service" };
                    let unit = format!("{name}{suffix}");
                    changes.push(gates::of_old_unit(&unit, !stops));
                    self.record.swap_units.extend(stops.then_some(unit));
                }
                Step::MaskGenerator(name) => changes.extend(gate_generator(disk, name)?),
                Step::AppendLine { file, line } => {
                    changes.push(gates::of_shell_file(file.clone(), line));
                }
                Step::DisableInitScript(_) | Step::SetAside(_) | Step::CommentOutFstab => {
                    bail!(
                        "switch cannot turn a udev rule or an init script off in one step; {BY_HAND}"
                    )
                }
                // What is on now counts, and not what the files describe.
                Step::SwapOff(_) | Step::SwapOffAllZram | Step::DeleteSwapFile(_) => {}
            }
        }
        if self.has_swap() {
            let mut areas = disk.swap_areas();
            areas.retain(|area| area.is_zram() || self.old_swap_files().any(|it| *it == area.path));
            self.record.swap_areas = Vec::from_iter(areas.into_iter().map(|area| area.path));
        }
        Ok(())
    }
}

/// `None` if the generator does not run anyway.
fn gate_generator(disk: &Disk, name: &str) -> anyhow::Result<Option<Change>> {
    let found = packaged::find_in_systemd(disk, &format!("system-generators/{name}"));
    let Some(generator) = found.filter(|it| !packaged::is_masked(disk, it)) else {
        return Ok(None);
    };
    ensure!(
        !generator.starts_with(gates::GENERATORS),
        "{} is in the way; move it to /usr/local/lib/systemd/system-generators",
        generator.display()
    );
    Ok(Some(gates::of_generator(name, &generator)))
}

/// The text of the configuration file, or `None` if there is none. Fails if the user has set denseram up.
fn replaceable_config(disk: &Disk) -> anyhow::Result<Option<String>> {
    ensure!(
        !disk.has(packaged::ENABLING_LINK),
        "denseram is enabled already; to take over another tool's set-up as well, {BY_HAND}"
    );
    let settings = |text: &str| {
        let lines = text.lines().map(str::trim);
        String::from_iter(lines.filter(|line| !line.starts_with('#')))
    };
    let main = Path::new(DEFAULT_PATH);
    let text = disk.read(main)?.map(String::from_utf8).transpose();
    let is_default = text.as_ref().is_ok_and(|text| match text {
        Some(text) => settings(text) == settings(packaged::DEFAULT_CONFIG),
        None => true,
    });
    let drop_ins = main.with_extension("d");
    let has_drop_ins = fs::read_dir(disk.at(&drop_ins)).is_ok_and(|mut it| it.next().is_some());
    let is_own = [
        (main, !is_default || disk.at(main).is_symlink()),
        (&drop_ins, has_drop_ins),
    ];
    if let Some((path, _)) = is_own.iter().find(|(_, is_own)| *is_own) {
        bail!(
            "{} has settings of your own; move it away first. Or keep it: {BY_HAND}",
            path.display()
        );
    }
    Ok(text?)
}
