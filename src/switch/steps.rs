//! Takes the steps of a switch and of its undoing, in the order that makes every interruption safe.
//!
//! Each direction has one commit point, at which the mark is made or deleted. Until a switch commits, it has only
//! added things that do nothing at boot. Swap is never turned off before its successor is on.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use denseram_device::JOURNAL_DIRECTORY;
use denseram_linux::swap::Area;
use denseram_linux::systemd::swap_unit;
use denseram_size as size;

use super::change::Content;
use super::disk::Disk;
use super::gates::{AWAITS_REBOOT, MARK};
use super::packaged::PROGRAM;
use super::plan::Plan;
use super::record::Record;
use super::room;
use super::system::{RunningDevice, System};

const SERVICES: [&str; 2] = ["denseram-swap.service", "denseram.service"];

/// What is left after a switch or an undo that has succeeded.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Why a reboot is needed, as sentences. Empty if none is.
    pub until_reboot: Vec<String>,
    pub notes: Vec<String>,
}

pub struct Switch<'a> {
    pub disk: &'a Disk,
    pub system: &'a dyn System,
}

impl Switch<'_> {
    /// True if a boot would start denseram, and not the old tools.
    pub fn is_committed(&self) -> bool {
        self.disk.has(MARK)
    }

    /// Carries the plan out. If denseram does not start, everything is put back.
    pub fn forward(&self, plan: &Plan) -> anyhow::Result<Outcome> {
        let Err(error) = self.commit_and_start(plan) else {
            return Ok(self.retire_old_swap(&plan.record));
        };
        // Ctrl-C may be what made a program fail. It must not stop the way back as well.
        let _ = self.system.may_go_on();
        Err(match self.undo(&plan.record) {
            Ok(left) if left.until_reboot.is_empty() => {
                anyhow!("{error:#}\nThe old set-up is as it was.")
            }
            Ok(left) => anyhow!(
                "{error:#}\nThe next boot starts the old set-up. {}",
                left.until_reboot.join(" ")
            ),
            Err(second) => anyhow!(
                "{error:#}\nGoing back failed too: {second:#}\nFix that, and run `denseram switch --undo`."
            ),
        })
    }

    /// Repeats what follows the commit, for a switch that was interrupted or had too little RAM.
    pub fn finish(&self, record: &Record) -> anyhow::Result<Outcome> {
        self.start_services()?;
        Ok(self.retire_old_swap(record))
    }

    /// Goes back to the old set-up, from any point of a switch or of an earlier undo.
    pub fn undo(&self, record: &Record) -> anyhow::Result<Outcome> {
        let mut outcome = Outcome::default();
        if self.configured()?.iter().any(|device| !device.is_swap) {
            self.await_reboot()?;
        }
        self.step(|| self.disk.remove(MARK.as_ref()))?;
        self.systemctl("daemon-reload", &[])?;
        if let Err(why) = self.give_swap_back(record) {
            outcome.notes.push(format!("{why:#}"));
        }

        // The services need their files to stop a device, and to sync a kept directory at shutdown. Recovering
        // any device needs the program.
        let has_installed_program =
            (record.changes.iter()).any(|it| matches!(it.content, Content::Program { .. }));
        let mut staying = self.system.devices()?;
        staying.retain(|device| device.is_configured || has_installed_program);
        if !staying.is_empty() {
            let names = Vec::from_iter(staying.iter().map(|it| it.name.as_str())).join(", ");
            outcome.until_reboot.push(format!(
                "denseram serves {names} until a reboot. After that, `denseram switch --undo` deletes the \
                 files that are left."
            ));
            return Ok(outcome);
        }
        // A device deletes its journal when it ends, unless the power fails first.
        let journals = record
            .mount_points
            .iter()
            .map(|it| it.join(JOURNAL_DIRECTORY));
        outcome.notes.extend(journals.filter(|it| self.disk.has(it)).map(|journal| {
            format!(
                "{} is left from a power cut; if that came during a sync, files that were being moved or deleted lie inside",
                journal.display()
            )
        }));
        // This fails for units that were never installed. No device is left for them to stop.
        let _ = self.systemctl("stop", &SERVICES);
        let _ = self.systemctl("reset-failed", &SERVICES);
        self.put_files_back(record, &mut outcome.notes)?;
        Ok(outcome)
    }

    fn commit_and_start(&self, plan: &Plan) -> anyhow::Result<()> {
        self.step(|| plan.record.save(self.disk))?;
        for change in &plan.record.changes {
            self.step(|| change.apply(self.disk, self.system.own_program()))?;
        }
        if plan.directories().next().is_some() {
            self.await_reboot()?;
        }
        // The gates still hold the services back, so start swap directly. No boot must depend on swap that
        // has never worked.
        if plan.has_swap() {
            self.step(|| self.system.denseram(&["start", "--only", "swap"]))?;
        }
        self.step(|| self.disk.link(MARK.as_ref(), PROGRAM.as_ref()))?;
        self.start_services()
    }

    fn start_services(&self) -> anyhow::Result<()> {
        self.systemctl("daemon-reload", &[])?;
        self.systemctl("start", &SERVICES)
    }

    /// No failure here undoes the switch: the old swap then merely stays on until the next boot.
    fn retire_old_swap(&self, record: &Record) -> Outcome {
        let mut outcome = Outcome::default();
        if let Err(why) = self.move_pages(record) {
            outcome.until_reboot.push(format!(
                "The old swap stays on until a reboot, or until `denseram switch` is run again: {why:#}."
            ));
        }
        if self.disk.has(AWAITS_REBOOT) {
            let reason = "denseram takes over the directories at the next boot.";
            outcome.until_reboot.push(reason.into());
        }
        outcome
    }

    fn move_pages(&self, record: &Record) -> anyhow::Result<()> {
        for area in self.old_areas(record) {
            let path = area.path.to_string_lossy();
            let mut own = self.disk.swap_areas();
            let devices = self.configured()?;
            own.retain(|area| {
                devices
                    .iter()
                    .any(|it| it.path.as_ref() == Some(&area.path))
            });
            ensure!(!own.is_empty(), "denseram's swap is not on");
            ensure!(
                room::can_read_back(&self.disk.root, area.used_bytes, &own),
                "{path} holds {}, too much to read back safely",
                size::format(area.used_bytes)
            );
            // If RAM runs out after all, the kernel kills the caller of swapoff first. So it is another process.
            self.step(|| self.system.run("swapoff", &[&path]))?;
            if let Some(name) = path.strip_prefix("/dev/") {
                // This resets a device of zram-generator's, which then can be set up again. Other tools have
                // no such unit.
                let _ = self.systemctl("stop", &[&format!("systemd-zram-setup@{name}.service")]);
            }
        }
        // A unit that turns off swap which we have not checked could get a program killed.
        ensure!(
            record.swap_units.is_empty() || !self.disk.swap_areas().iter().any(Area::is_zram),
            "more zram swap was turned on meanwhile"
        );
        for unit in &record.swap_units {
            self.systemctl("stop", &[unit])?;
            // zram-tools fails if it cannot unload zram, which log2ram may be using.
            let _ = self.systemctl("reset-failed", &[unit]);
        }
        Ok(())
    }

    fn give_swap_back(&self, record: &Record) -> anyhow::Result<()> {
        for unit in &record.swap_units {
            // The result that counts is whether its swap comes on.
            let _ = self.systemctl("start", &[unit]);
        }
        for path in &record.swap_areas {
            if !self.disk.swap_areas().iter().any(|area| area.path == *path) {
                // Only a generator's swap has such a unit.
                let _ = self.systemctl("start", &[&swap_unit(path)]);
            }
        }
        if !self.configured()?.iter().any(|device| device.is_swap) {
            return Ok(());
        }
        ensure!(
            record.swap_areas.is_empty() || !self.old_areas(record).is_empty(),
            "the old swap did not start now, so denseram's stays on"
        );
        // Unlike `systemctl stop`, this reports pages that fit nowhere, and leaves the service active.
        self.step(|| self.system.denseram(&["stop", "--only", "swap"]))
            .context("denseram's swap stays on")
    }

    fn put_files_back(&self, record: &Record, notes: &mut Vec<String>) -> anyhow::Result<()> {
        for change in record.changes.iter().rev() {
            if !self.step(|| change.revert(self.disk))? {
                let path = change.path.display();
                notes.push(format!("{path} has changed since the switch, so it stays"));
            }
        }
        let others = record.backing_files.iter().map(Path::new);
        for file in others.chain([Path::new(AWAITS_REBOOT)]) {
            self.step(|| self.disk.remove(file))?;
        }
        for directory in record.directories.iter().rev() {
            self.disk.remove_if_empty(directory);
        }
        self.systemctl("daemon-reload", &[])?;
        self.step(|| Record::delete(self.disk))
    }

    fn old_areas(&self, record: &Record) -> Vec<Area> {
        let mut areas = self.disk.swap_areas();
        areas.retain(|area| record.swap_areas.contains(&area.path));
        areas
    }

    fn configured(&self) -> anyhow::Result<Vec<RunningDevice>> {
        let devices = self.system.devices()?.into_iter();
        Ok(devices.filter(|device| device.is_configured).collect())
    }

    fn await_reboot(&self) -> anyhow::Result<()> {
        self.step(|| self.disk.write(AWAITS_REBOOT.as_ref(), b"", 0o644))
    }

    fn systemctl(&self, verb: &str, units: &[&str]) -> anyhow::Result<()> {
        self.step(|| self.system.run("systemctl", &[&[verb], units].concat()))
    }

    fn step<T>(&self, act: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        self.system.may_go_on().and_then(|()| act())
    }
}
