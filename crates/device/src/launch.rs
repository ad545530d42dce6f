//! Starting a device's processes, for a new device or for one whose processes have died.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use denseram_linux::process::{self, Spawner};
use denseram_swap::probe::{Kernel, Probe};
use denseram_swap::scheduling::may_use_real_time;

use super::{Spec, route, stable_name};
use crate::daemon::memory_plan::MemoryPlan;
use crate::daemon::record::{Fds, Record};
use crate::daemon::registry::RegistryEntry;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::daemon::startup;
use crate::sleep::power_files;

const NO_REAL_TIME: &str = "real-time scheduling is refused, so swap runs at the best nice value \
    and can stall when memory runs out; grant CAP_SYS_NICE, or on a kernel with \
    CONFIG_RT_GROUP_SCHED boot with rt_group_sched=0 or cgroup_disable=cpu";

/// The descriptors that the keeper will inherit.
#[derive(Default)]
pub struct KeeperLaunch(Vec<OwnedFd>);

impl KeeperLaunch {
    pub fn hold(&mut self, fd: impl Into<OwnedFd>) -> RawFd {
        let fd = fd.into();
        let number = fd.as_raw_fd();
        self.0.push(fd);
        number
    }

    /// Opens the descriptors that every device has, except the route's. `lock` is the lock on the device's
    /// name.
    pub fn open_common(&mut self, entry: &RegistryEntry, lock: File) -> anyhow::Result<Fds> {
        let (mailbox_in, mailbox_out) = UnixDatagram::pair()?;
        self.hold(lock);
        // When the last process closes this file, a systemd path unit runs `denseram recover`.
        self.hold(entry.create("alive")?);
        Ok(Fds {
            control: self.hold(entry.listen()?),
            mailbox: [self.hold(mailbox_in), self.hold(mailbox_out)],
            ..Fds::default()
        })
    }

    /// Opens the descriptors that only swap needs, except the probe's. Returns a warning for each that is
    /// missing.
    pub fn open_for_swap(&mut self, record: &mut Record) -> Vec<String> {
        let mut warnings = Vec::new();
        // For a bare device that may become swap, the keeper forbids hibernation once swap is turned on.
        if !record.swap.is_expected {
            if let Err(error) = power_files::remember() {
                warnings.push(format!(
                    "systemd will not offer hibernation; cannot write to {}: {error}",
                    power_files::COPIES
                ));
            }
            // This only tries the call. The keeper holds the ban, so that it can lift the ban for a pause.
            let can_forbid = process::forbid_hibernation().is_ok();
            record.swap.can_pause = Some(can_forbid);
            if !can_forbid && power_files::kernel_can_hibernate() {
                warnings.push(
                    "hibernating would lose what is in this swap; systemd has been told not to hibernate, but this kernel has no way to forbid it, so boot with secretmem.enable=1, or before Linux 5.14 with nohibernate".into(),
                );
            }
        }
        if record.kills() {
            match open_sysrq_trigger() {
                Ok(trigger) => record.fds.sysrq = Some(self.hold(trigger)),
                Err(error) => warnings.push(format!(
                    "the OOM killer cannot be started (/proc/sysrq-trigger: {error}), so the swap area is limited to what fits uncompressed; use a kernel with CONFIG_MAGIC_SYSRQ"
                )),
            }
        }
        warnings
    }

    /// Attaches the probe that marks freed swap slots, for a device of `size` bytes. It marks nothing until
    /// armed.
    pub fn attach_probe(
        &mut self,
        record: &mut Record,
        kernel: Kernel,
        size: u64,
    ) -> anyhow::Result<Probe> {
        let (probe, fds) = Probe::attach(kernel, size)?;
        record.fds.probe = Some([self.hold(fds.array), self.hold(fds.ring)]);
        record.fds.swept = Some(self.hold(fds.swept));
        record.swap.arming_thread = probe.thread_name.clone();
        self.0.extend(fds.events);
        Ok(probe)
    }

    /// Saves the record, including the numbers of all descriptors that are held.
    pub fn save(&self, record: &mut Record) -> anyhow::Result<()> {
        record.fds.all = self.0.iter().map(AsRawFd::as_raw_fd).collect();
        record.entry().save(record)
    }

    /// Starts the keeper of a [saved](Self::save) record, and returns once a worker serves.
    pub fn start(&mut self, record: &Record, state: &SharedState) -> anyhow::Result<()> {
        for field in [
            StateField::StandbyPid,
            StateField::StandbyBytes,
            StateField::SupplierBytes,
        ] {
            state.set(field, 0);
        }
        let started = startup::start_keeper(
            &mut Spawner::new()?,
            File::open("/proc/self/exe")?.as_fd(),
            record,
            startup::KeeperRole::First,
            open_log(record)?.as_fd(),
        );
        // Close our copies of the descriptors. If the device's processes die, our copies must not keep the
        // lock held or leave requests waiting.
        self.0.clear();
        started.map(drop)
    }
}

pub fn open_sysrq_trigger() -> std::io::Result<File> {
    File::options().write(true).open("/proc/sysrq-trigger")
}

/// Copies the plan's reserve into the record. If swap is refused real-time scheduling, picks the
/// reserve for that case, and returns a warning.
pub fn apply_plan(record: &mut Record, plan: &MemoryPlan, limit: Option<u64>) -> Option<String> {
    record.reserve_bytes = plan.reserve;
    (record.is_swap() && !may_use_real_time()).then(|| {
        record.reserve_bytes =
            denseram_swap::sizing::reserve_without_real_time(plan.reserve, limit);
        NO_REAL_TIME.into()
    })
}

/// Makes a device ready for its users, once its worker is serving.
pub fn publish(
    spec: &Spec,
    record: &mut Record,
    publishing: Option<OwnedFd>,
) -> anyhow::Result<()> {
    let frontend = record.route.frontend();
    if let Some(address) = frontend.publish(route::wanted(spec), publishing)? {
        record.device = address;
    }
    if frontend.is_block_device() {
        record.device_number = fs::metadata(&record.device).map_or(0, |node| node.rdev());
        record.entry().save(record)?;
        if let Err(error) = stable_name::add(record) {
            let warning = format!("it has no link in /dev/disk/by-id: {error}");
            record.warnings.push(warning);
        }
    }
    Ok(())
}

/// Writes a line to the device's log.
pub fn log(record: &Record, message: impl std::fmt::Display) {
    let line = format!("denseram: {}: {message}\n", record.name);
    let _ = open_log(record).and_then(|mut log| log.write_all(line.as_bytes()));
}

/// Swap logs to the kernel's log. A file in the runtime directory could be swapped out, and writing to it
/// would then wait for this very device.
fn open_log(record: &Record) -> std::io::Result<File> {
    let kernel_log = record
        .is_swap()
        .then(|| File::options().write(true).open("/dev/kmsg"));
    kernel_log
        .and_then(Result::ok)
        .map_or_else(|| record.entry().create("log"), Ok)
}
