//! Creating a device. The work is done by a child that no signal from the terminal reaches, and
//! that undoes everything unless its parent is still there to hear of success.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use rustix::process::{WaitOptions, waitpid};

use super::file_system::{self, mount_point};
use super::sysctls::Sysctls;
use super::{
    Force, Spec, Usage, backing, cgroup, checks, client, persist, remove, route, stable_name,
    swap_area,
};
use crate::daemon::probe::{self, Probe};
use crate::daemon::record::{FORMAT, Fds, Mount, Record};
use crate::daemon::registry::Entry;
use crate::daemon::shared_state::SharedState;
use crate::daemon::startup;
use crate::serve::Created;
use crate::size;
use crate::store::{Options, SharedRegion};
use crate::sys::process::{self, Spawner};
use crate::sys::systemd::JournalClosed;
use crate::sys::watermarks;

const ENDING_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

const NO_REAL_TIME: &str = "real-time scheduling is refused, so swap runs at the best nice value \
    and can stall when memory runs out; grant CAP_SYS_NICE, or on a kernel with \
    CONFIG_RT_GROUP_SCHED boot with rt_group_sched=0 or cgroup_disable=cpu";

/// Creates a device, and returns its path or URI once I/O works. Warnings go to standard error.
/// It forks, so no other thread may be running.
pub fn create(spec: &Spec) -> anyhow::Result<String> {
    checks::check_rights(spec)?;
    // Caught before the first file is made. The child inherits that, until it has its own session.
    let interrupted = Arc::new(AtomicBool::new(false));
    let hooks =
        ENDING_SIGNALS.map(|signal| signal_hook::flag::register(signal, interrupted.clone()));
    let outcome = create_unless(spec, &interrupted);
    for hook in hooks.into_iter().flatten() {
        signal_hook::low_level::unregister(hook);
    }
    outcome
}

fn create_unless(spec: &Spec, interrupted: &AtomicBool) -> anyhow::Result<String> {
    let check = || match interrupted.load(SeqCst) {
        true => Err(anyhow!("interrupted; nothing was created")),
        false => Ok(()),
    };
    // Both processes hold it, and whichever outlives the other clears it.
    let mut command = Some(client::wait_for_turn(&Entry::new(&spec.name)?, check)?);
    let (parent, child) = UnixStream::pair()?;
    let build = || {
        let _ = rustix::process::setsid();
        process::ignore_signals(&ENDING_SIGNALS);
        build_for(spec, child);
        drop(command.take());
    };
    #[allow(unsafe_code)]
    // SAFETY: the verbs that create devices start no thread before they have done so.
    let (builder, mut parent) = unsafe { process::fork(parent, build) }?;

    parent.set_read_timeout(Some(Duration::from_millis(20)))?;
    let mut answer = Vec::new();
    while !answer.ends_with(b"\0")
        && !interrupted.load(SeqCst)
        && parent.read_to_end(&mut answer).is_err()
    {}
    let answer = answer.strip_suffix(b"\0").unwrap_or_default();
    let outcome =
        check().and_then(
            |()| match serde_json::from_slice::<Result<String, String>>(answer) {
                Ok(Ok(device)) => parent.write_all(b"y").map(|()| device).map_err(Into::into),
                Ok(Err(why)) => Err(anyhow!(why)),
                Err(_) => Err(anyhow!(
                    "the creation was killed; `denseram remove {}` clears what it left",
                    spec.name
                )),
            },
        );
    drop(parent);
    while matches!(
        waitpid(Some(builder), WaitOptions::empty()),
        Err(rustix::io::Errno::INTR)
    ) {}
    outcome
}

fn build_for(spec: &Spec, mut parent: UnixStream) {
    let mut site = Builder::default();
    let outcome = site.build(spec).map_err(|error| format!("{error:#}"));
    let told = serde_json::to_writer(&parent, &outcome).is_ok()
        && parent.write_all(b"\0").is_ok()
        && parent.shutdown(std::net::Shutdown::Write).is_ok();
    if outcome.is_err() || !told || parent.read_exact(&mut [0]).is_err() {
        site.undo();
    }
}

/// What exists so far.
#[derive(Default)]
struct Builder {
    name: Option<(Entry, File)>,
    cgroup: Option<PathBuf>,
    new_backing: Option<PathBuf>,
    sysctls: Option<Sysctls>,
    record: Option<Record>,
    /// What the keeper will inherit.
    held: Vec<OwnedFd>,
}

impl Builder {
    fn build(&mut self, spec: &Spec) -> anyhow::Result<String> {
        let spec = &checks::checked(spec)?;
        let swap = matches!(spec.usage, Usage::Swap { .. });
        let lock = self.take_name(&spec.name)?;
        let entry = Entry::new(&spec.name)?;
        // Only now, since taking the name unmounts what a dead device has left.
        let mut _closed = None;
        if let Usage::Mount(directory) = &spec.usage {
            mount_point::check(directory, spec.file_system.persist.is_some())?;
            if let (Some(_), Ok(real)) = (spec.file_system.persist, directory.canonicalize()) {
                _closed = JournalClosed::for_use_of(&real);
                persist::check(&real)?;
            }
        }
        // Before the queues are counted: the creator's cgroup may allow fewer processors.
        let placement = cgroup::enter(spec, &entry);
        self.cgroup = placement.cgroup.clone();
        let mut warnings = Vec::from_iter(placement.warning);

        let backing = spec
            .backing
            .as_ref()
            .map(|backing| backing::open(backing, spec))
            .transpose()?;
        self.new_backing = backing
            .as_ref()
            .filter(|backing| backing.created)
            .map(|backing| backing.path.clone());
        // Examined before anything is locked, since it takes a few mebibytes for a moment.
        let kernel = swap.then(probe::Kernel::examine);

        let (mailbox_in, mailbox_out) = UnixDatagram::pair()?;
        self.hold(lock);
        let mut fds = Fds {
            control: self.hold(entry.listen()?),
            mailbox: [self.hold(mailbox_in), self.hold(mailbox_out)],
            ..Fds::default()
        };
        self.sysctls = swap.then(|| Sysctls::lock(&entry.directory)).transpose()?;
        let Created {
            route,
            fd,
            address: device,
            publishing,
            journal: _attached,
            warning,
        } = route::create(spec, self.sysctls.as_ref())?;
        fds.front = self.hold(fd);
        warnings.extend(warning);
        let mut record = Record {
            format: FORMAT,
            name: spec.name.clone(),
            usage: spec.usage.clone(),
            directory: entry.directory.clone(),
            backing: backing.as_ref().map(|backing| backing.path.clone()),
            made_directories: match &spec.usage {
                Usage::Mount(directory) => mount_point::missing_directories(directory),
                _ => 0,
            },
            region: -1,
            device,
            device_number: 0,
            mount: Mount {
                options: spec.file_system.mount_options.clone(),
                sync_interval: spec.file_system.persist.unwrap_or_default(),
                ends_when_unmounted: spec.file_system.ends_when_unmounted,
            },
            kept: None,
            route,
            reserve_bytes: 0,
            overhead_bytes: 0,
            warnings,
            cgroup: placement.cgroup,
            ends_at_shutdown: placement.ends_at_shutdown,
            fds,
        };
        let finished = self.finish(spec, &entry, &mut record, backing, kernel, publishing);
        let device = record.device.clone();
        self.record = Some(record);
        finished.map(|()| device)
    }

    /// The steps after which there is a record to undo.
    fn finish(
        &mut self,
        spec: &Spec,
        entry: &Entry,
        record: &mut Record,
        backing: Option<backing::Opened>,
        kernel: Option<anyhow::Result<probe::Kernel>>,
        publishing: Option<OwnedFd>,
    ) -> anyhow::Result<()> {
        let plan = record.plan_for(
            spec.size,
            spec.limit,
            spec.algorithm,
            backing.as_ref().map_or(0, |backing| backing.bytes),
        );
        plan.check_limit(spec.limit)?;
        (record.reserve_bytes, record.overhead_bytes) = (plan.reserve, plan.process_bytes());
        if record.is_swap() && !crate::daemon::may_use_real_time() {
            record.warnings.push(NO_REAL_TIME.into());
            record.reserve_bytes =
                plan.reserve_without_real_time(watermarks::min_free_bytes(), spec.limit);
        }
        if let (Usage::Mount(directory), 1..) = (&spec.usage, record.made_directories) {
            mount_point::make(directory)?;
        }
        let shared_region = make_region(spec, backing.as_ref())?;
        let state = SharedState(shared_region.clone());
        state.set_limit_formula(
            spec.limit.and(spec.limit_formula.as_deref()),
            size::total_ram(),
        );
        record.region = shared_region.segment().id();
        if let Some(backing) = backing {
            record.warnings.extend(backing.warning);
            record.fds.backing = Some(self.hold(backing.file));
        }
        let probe = kernel.and_then(|kernel| self.prepare_swap(spec, record, kernel));
        record.fds.all = self.held.iter().map(AsRawFd::as_raw_fd).collect();
        entry.save(record)?;
        self.sysctls = None;

        let log = if record.is_swap() {
            File::options().write(true).open("/dev/kmsg")
        } else {
            entry.create("log")
        };
        let log = log.or_else(|_| entry.create("log"))?;
        startup::start_keeper(
            &mut Spawner::new()?,
            File::open("/proc/self/exe")?.as_fd(),
            record,
            startup::Role::First,
            log.as_fd(),
        )?;
        // Close our copies of the descriptors: should the daemons die, nothing may wait on them.
        self.held.clear();

        publish(spec, record, publishing)?;
        match &spec.usage {
            Usage::Swap { priority, .. } => {
                let device = Path::new(&record.device);
                if let Err(why) = swap_area::deepen_queue(device, &record.route) {
                    record.warnings.push(format!("{why:#}"));
                }
                record
                    .warnings
                    .extend(swap_area::turn_on(spec, device, *priority, probe)?);
            }
            Usage::Mount(directory) => file_system::set_up(spec, record, &state, directory)?,
            Usage::Bare | Usage::Nbd(_) => {}
        }
        record.warnings.iter().for_each(super::warn);
        Ok(())
    }

    /// Opens what only a swap device needs. Returns the probe, if there can be one.
    fn prepare_swap(
        &mut self,
        spec: &Spec,
        record: &mut Record,
        kernel: anyhow::Result<probe::Kernel>,
    ) -> Option<Probe> {
        match process::forbid_hibernation() {
            Ok(guard) => _ = self.hold(guard),
            Err(_) if can_hibernate() => record.warnings.push(
                "hibernating would lose what is in this swap, and the kernel cannot be kept from it; boot with nohibernate".into(),
            ),
            Err(_) => {}
        }
        if let Usage::Swap { oom_kill: true, .. } = spec.usage {
            match File::options().write(true).open("/proc/sysrq-trigger") {
                Ok(trigger) => record.fds.sysrq = Some(self.hold(trigger)),
                Err(error) => record.warnings.push(format!(
                    "the OOM killer cannot be started (/proc/sysrq-trigger: {error}), so running out of memory can stall the machine; use a kernel with CONFIG_MAGIC_SYSRQ"
                )),
            }
        }
        let (probe, fds) = kernel
            .and_then(|kernel| Probe::attach(kernel, spec.size))
            .inspect_err(|why| {
                record
                    .warnings
                    .push(swap_area::warning_without_probe(spec, why))
            })
            .ok()?;
        record.fds.probe = Some([self.hold(fds.array), self.hold(fds.ring)]);
        record.fds.swept = Some(self.hold(fds.swept));
        self.held.extend(fds.events);
        Some(probe)
    }

    fn take_name(&mut self, name: &str) -> anyhow::Result<File> {
        let entry = Entry::new(name)?;
        // The socket counts too, in case a cleaner has deleted the lock's file.
        let Some(lock) = entry.lock_once_ended()?.filter(|_| entry.has_ended()) else {
            bail!(
                "the name {name} is taken; choose another, or run `denseram remove {name}`, which deletes its data"
            )
        };
        if entry.is_damaged_remnant() {
            fs::remove_file(entry.path("json"))?;
        } else if let Some(stale) = entry.load()? {
            remove::tear_down(&entry, &stale, 0, Force::No)
                .with_context(|| format!("an earlier {name} has ended, but cannot be cleared"))?;
            fs::remove_file(entry.path("json"))?;
        }
        let copy = lock.try_clone()?;
        self.name = Some((entry, lock));
        Ok(copy)
    }

    fn hold(&mut self, fd: impl Into<OwnedFd>) -> RawFd {
        let fd = fd.into();
        let number = fd.as_raw_fd();
        self.held.push(fd);
        number
    }

    fn undo(mut self) {
        self.held.clear();
        let Some((entry, _lock)) = &self.name else {
            return;
        };
        if let Some(sysctls) = self.sysctls.take() {
            let _ = sysctls.restore(&entry.name);
        }
        if let Some(Err(error)) = self
            .record
            .as_ref()
            .map(|record| remove::tear_down(entry, record, 0, Force::No))
        {
            let _ = writeln!(
                std::io::stderr(),
                "denseram: {} stays: {error:#}",
                entry.name
            );
            return;
        }
        self.cgroup
            .as_deref()
            .inspect(|directory| remove::remove_cgroup(directory));
        self.new_backing
            .iter()
            .for_each(|path| drop(fs::remove_file(path)));
        entry.erase();
    }
}

/// Makes a device that is served ready for its users.
fn publish(spec: &Spec, record: &mut Record, publishing: Option<OwnedFd>) -> anyhow::Result<()> {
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

fn make_region(spec: &Spec, backing: Option<&backing::Opened>) -> anyhow::Result<SharedRegion> {
    let options = Options::new(spec.size).algorithm(spec.algorithm);
    let options = spec
        .limit
        .map_or(options.clone(), |limit| options.limit(limit));
    backing.map(backing::Opened::claim).transpose()?;
    let shared_region = SharedRegion::create(&options, backing.map(|backing| (&backing.file, backing.bytes))).context(
        "cannot make the store (it needs System V shared memory, kernel.shmmax and kernel.shmall at their \
         defaults, and vm.overcommit_memory below 2)",
    )?;
    shared_region.set_write_budget(
        spec.backing
            .as_ref()
            .and_then(|backing| backing.write_budget),
    );
    // Any device is better off unswapped, but only swap cannot do without.
    match shared_region.segment().pin() {
        Err(error) if matches!(spec.usage, Usage::Swap { .. }) => {
            Err(error).context("cannot lock the store in RAM; swap needs CAP_IPC_LOCK")
        }
        _ => Ok(shared_region),
    }
}

fn can_hibernate() -> bool {
    fs::read_to_string("/sys/power/state").is_ok_and(|states| states.contains("disk"))
}
