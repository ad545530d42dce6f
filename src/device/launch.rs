//! Starting a device's processes, for a new device or for one whose processes have died.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use super::{Spec, route, stable_name};
use crate::daemon::memory_plan::MemoryPlan;
use crate::daemon::probe::{Kernel, Probe};
use crate::daemon::record::{Fds, Record};
use crate::daemon::registry::Entry;
use crate::daemon::shared_state::{Field, SharedState};
use crate::daemon::{may_use_real_time, startup};
use crate::sys::process::{self, Spawner};
use crate::sys::watermarks;

const NO_REAL_TIME: &str = "real-time scheduling is refused, so swap runs at the best nice value \
    and can stall when memory runs out; grant CAP_SYS_NICE, or on a kernel with \
    CONFIG_RT_GROUP_SCHED boot with rt_group_sched=0 or cgroup_disable=cpu";

/// The descriptors that the keeper will inherit.
#[derive(Default)]
pub struct Launch(Vec<OwnedFd>);

impl Launch {
    pub fn hold(&mut self, fd: impl Into<OwnedFd>) -> RawFd {
        let fd = fd.into();
        let number = fd.as_raw_fd();
        self.0.push(fd);
        number
    }

    /// Opens what every device has, but for its route. `lock` is the name's.
    pub fn open_common(&mut self, entry: &Entry, lock: File) -> anyhow::Result<Fds> {
        let (mailbox_in, mailbox_out) = UnixDatagram::pair()?;
        self.hold(lock);
        // systemd hears when the last process closes this file.
        self.hold(entry.create("alive")?);
        Ok(Fds {
            control: self.hold(entry.listen()?),
            mailbox: [self.hold(mailbox_in), self.hold(mailbox_out)],
            ..Fds::default()
        })
    }

    /// Opens what only swap needs, but for the probe. Returns warnings about what is missing.
    pub fn open_for_swap(&mut self, record: &mut Record) -> Vec<String> {
        let mut warnings = Vec::new();
        // The keeper of a bare device does this once the device is swap.
        match (!record.swap.is_expected).then(process::forbid_hibernation) {
            Some(Ok(guard)) => _ = self.hold(guard),
            Some(Err(_)) if can_hibernate() => warnings.push(
                "hibernating would lose what is in this swap; systemd has been told not to, but this kernel cannot be kept from it, so boot with nohibernate".into(),
            ),
            _ => {}
        }
        if record.kills() {
            match open_sysrq_trigger() {
                Ok(trigger) => record.fds.sysrq = Some(self.hold(trigger)),
                Err(error) => warnings.push(format!(
                    "the OOM killer cannot be started (/proc/sysrq-trigger: {error}), so only what fits uncompressed is swap; use a kernel with CONFIG_MAGIC_SYSRQ"
                )),
            }
        }
        warnings
    }

    /// Attaches a probe that marks nothing yet, for a device of `size` bytes.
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

    /// Saves the record, with the descriptors that are held now.
    pub fn save(&self, record: &mut Record) -> anyhow::Result<()> {
        record.fds.all = self.0.iter().map(AsRawFd::as_raw_fd).collect();
        record.entry().save(record)
    }

    /// Starts the keeper of a [saved](Self::save) record, and returns once a worker serves.
    pub fn start(&mut self, record: &Record, state: &SharedState) -> anyhow::Result<()> {
        for field in [Field::StandbyPid, Field::StandbyBytes, Field::SupplierBytes] {
            state.set(field, 0);
        }
        let started = startup::start_keeper(
            &mut Spawner::new()?,
            File::open("/proc/self/exe")?.as_fd(),
            record,
            startup::Role::First,
            open_log(record)?.as_fd(),
        );
        // Should the daemons die, nothing may wait on our copies.
        self.0.clear();
        started.map(drop)
    }
}

pub fn open_sysrq_trigger() -> std::io::Result<File> {
    File::options().write(true).open("/proc/sysrq-trigger")
}

/// Notes the plan's reserve in the record. Returns a warning if swap is refused real-time scheduling.
pub fn apply_plan(record: &mut Record, plan: &MemoryPlan, limit: Option<u64>) -> Option<String> {
    (record.reserve_bytes, record.overhead_bytes) = (plan.reserve, plan.process_bytes());
    (record.is_swap() && !may_use_real_time()).then(|| {
        record.reserve_bytes = plan.reserve_without_real_time(watermarks::min_free_bytes(), limit);
        NO_REAL_TIME.into()
    })
}

/// Makes a device that is served ready for its users.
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

/// Swap logs to the kernel, since a file in the runtime directory may be swapped out.
fn open_log(record: &Record) -> std::io::Result<File> {
    let kernel_log = record
        .is_swap()
        .then(|| File::options().write(true).open("/dev/kmsg"));
    kernel_log
        .and_then(Result::ok)
        .map_or_else(|| record.entry().create("log"), Ok)
}

fn can_hibernate() -> bool {
    fs::read_to_string("/sys/power/state").is_ok_and(|states| states.contains("disk"))
}
