//! Creates a device.
//!
//! A child process does the work, in its own session, so that no signal from the terminal interrupts it. The
//! child undoes everything unless its parent is still there to acknowledge success.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, anyhow};
use denseram_block::CreatedRoute;
use denseram_linux::systemd::JournalClosed;
use denseram_linux::{mounts, process, segments};
use denseram_size as size;
use denseram_store::{Options, SharedRegion};
use denseram_swap::probe::{self, Probe};
use rustix::process::{WaitOptions, waitpid};

use super::file_system::{self, mount_point};
use super::launch::{self, KeeperLaunch};
use super::sysctls::LockedSysctls;
use super::{
    Force, Spec, Usage, backing, cgroup, checks, client, recovery_unit, remove, revive, route,
    swap_area, swap_share,
};
use crate::command_lock;
use crate::daemon::record::{FORMAT, MountSettings, Record, Swap};
use crate::daemon::registry::RegistryEntry;
use crate::daemon::shared_state::SharedState;
use crate::sleep::offer;

const ENDING_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// Creates a device, and returns its path or URI once I/O works. Warnings go to standard error.
/// It forks, so no other thread may be running.
pub fn create(spec: &Spec) -> anyhow::Result<String> {
    checks::check_rights(spec)?;
    // Catch these signals before the first file is made. The child inherits the handlers, which protect it
    // until it has its own session.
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
    // The parent and the child both hold the command lock, and whichever ends last cleans it up.
    let entry = RegistryEntry::new(&spec.name)?;
    let command = command_lock::wait_for_turn(&entry, check)?;
    if let Some(device) = resume(spec, &entry)? {
        return Ok(device);
    }
    let (mut parent, child) = UnixStream::pair()?;
    #[allow(unsafe_code)]
    // SAFETY: the verbs that create devices start no thread before they have done so.
    let Some(builder) = (unsafe { process::fork() })? else {
        drop(parent);
        process::exit_after(|| {
            let _ = rustix::process::setsid();
            process::ignore_signals(&ENDING_SIGNALS);
            build_for(spec, child);
            drop(command);
        })
    };
    drop(child);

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

/// If a device of this name has data but no processes, restarts it, since a new device would destroy that
/// data. Returns its address if it matches `spec`, and fails if it does not. `None` if there is no such
/// device.
fn resume(spec: &Spec, entry: &RegistryEntry) -> anyhow::Result<Option<String>> {
    let dead = entry.load().ok().flatten().filter(|_| entry.has_ended());
    let Some((state, record)) = dead.and_then(|it| Some((client::lasting_state(&it)?, it))) else {
        return Ok(None);
    };
    revive::ensure_served(entry).map_err(|error| {
        anyhow!(
            "{error:#}. Fix that, or drop its data with `denseram remove --force {}`",
            spec.name
        )
    })?;
    let wanted = checks::checked(spec)?;
    let is_kept = wanted.file_system.persist.is_some();
    if (&wanted.usage, wanted.size, is_kept)
        != (&record.usage, state.capacity(), record.kept.is_some())
    {
        return Err(name_is_taken(&spec.name));
    }
    let record = client::load(entry)?;
    if let Usage::Mount(directory) = &record.usage
        && mounts::directories_of(record.device_number)?.is_empty()
    {
        file_system::mount(&record, directory)?;
    }
    denseram_linux::warn(format_args!(
        "the processes of an earlier {} had died; it is served again, with its data and its settings",
        spec.name
    ));
    Ok(Some(record.device))
}

fn name_is_taken(name: &str) -> anyhow::Error {
    anyhow!(
        "the name {name} is taken; choose another, or run `denseram remove {name}`, which deletes its data"
    )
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

/// Everything that has been created so far, so that a failure can undo it.
#[derive(Default)]
struct Builder {
    name: Option<(RegistryEntry, File)>,
    cgroup: Option<PathBuf>,
    new_backing: Option<PathBuf>,
    sysctls: Option<LockedSysctls>,
    record: Option<Record>,
    launch: KeeperLaunch,
}

impl Builder {
    fn build(&mut self, spec: &Spec) -> anyhow::Result<String> {
        let spec = &checks::checked(spec)?;
        let swap = spec.is_swap();
        let lock = self.take_name(&spec.name)?;
        let entry = RegistryEntry::new(&spec.name)?;
        // Check the mount point only after taking the name, which unmounts what a dead device has left there.
        let mut _closed = None;
        if let Usage::Mount(directory) = &spec.usage {
            mount_point::check(directory, spec.file_system.persist.is_some())?;
            if let (Some(_), Ok(real)) = (spec.file_system.persist, directory.canonicalize()) {
                _closed = JournalClosed::for_use_of(&real);
                denseram_dirsync::check(&real, &spec.file_system.pass_through)?;
            } else if let Some(warning) = mount_point::warning_if_busy(directory, false) {
                denseram_linux::warn(warning);
            }
        }
        // This must come before the queues are sized, because the creator's cgroup may allow fewer CPUs.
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
        // Examine the kernel before any memory is locked, because that briefly takes a few MiB.
        let kernel = swap.then(probe::Kernel::examine);

        let mut fds = self.launch.open_common(&entry, lock)?;
        self.sysctls = swap
            .then(|| LockedSysctls::lock(&entry.directory))
            .transpose()?;
        let whole = &spec.whole();
        let CreatedRoute {
            route,
            fd,
            address: device,
            publishing,
            journal: _attached,
            warning,
        } = route::create(whole, self.sysctls.as_ref())?;
        fds.front = self.launch.hold(fd);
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
            region_key: None,
            sector_bytes: spec.sector_bytes,
            supervised: spec.supervised,
            swap: Swap {
                has_default_size: swap && spec.has_default_size,
                ..Swap::default()
            },
            device,
            device_number: 0,
            mount: MountSettings {
                options: spec.file_system.mount_options.clone(),
                sync_interval: spec.file_system.persist.unwrap_or_default(),
                ends_when_unmounted: spec.file_system.ends_when_unmounted,
            },
            kept: None,
            replaced: None,
            route,
            reserve_bytes: 0,
            warnings,
            cgroup: placement.cgroup,
            ends_at_shutdown: placement.ends_at_shutdown,
            fds,
        };
        let finished = self.finish(spec, &mut record, backing, kernel, publishing);
        let device = record.device.clone();
        self.record = Some(record);
        finished.map(|()| device)
    }

    /// The steps that follow once the route exists. If one fails, the caller needs `record` to undo the rest.
    fn finish(
        &mut self,
        spec: &Spec,
        record: &mut Record,
        backing: Option<backing::OpenedBacking>,
        kernel: Option<anyhow::Result<probe::Kernel>>,
        publishing: Option<OwnedFd>,
    ) -> anyhow::Result<()> {
        let plan = record.plan_for(
            spec.whole().size,
            None,
            spec.limit,
            spec.algorithm,
            backing.as_ref().map_or(0, |backing| backing.bytes),
        );
        plan.check_limit(spec.limit)?;
        let warning = launch::apply_plan(record, &plan, spec.limit);
        record.warnings.extend(warning);
        if let (Usage::Mount(directory), 1..) = (&spec.usage, record.made_directories) {
            mount_point::make(directory)?;
        }
        let state = SharedState(make_region(spec, record, backing.as_ref())?);
        state.set_limit_formula(
            spec.limit.and(spec.limit_formula.as_deref()),
            size::total_ram(),
        );
        if let Some(backing) = backing {
            record.warnings.extend(backing.warning);
            record.fds.backing = Some(self.launch.hold(backing.file));
        }
        let probe = kernel.and_then(|kernel| self.prepare_swap(spec, record, kernel));
        self.launch.save(record)?;
        self.sysctls = None;
        self.launch.start(record, &state)?;

        launch::publish(&spec.whole(), record, publishing)?;
        match &spec.usage {
            Usage::Swap { priority, .. } => turn_swap_on(spec, record, *priority, probe)?,
            Usage::Mount(directory) => {
                crate::mounted_disk::set_up(spec, record, &state, directory)?
            }
            Usage::Bare | Usage::Nbd(_) => {}
        }
        if let Err(error) = recovery_unit::add(record) {
            record.warnings.push(format!(
                "should all its processes be killed, systemd will not start them again: {error:#}"
            ));
        }
        record.warnings.iter().for_each(denseram_linux::warn);
        Ok(())
    }

    /// Opens what only a swap device needs. Returns the probe, or `None` after adding a warning that says why
    /// there is none.
    fn prepare_swap(
        &mut self,
        spec: &Spec,
        record: &mut Record,
        kernel: anyhow::Result<probe::Kernel>,
    ) -> Option<Probe> {
        let warnings = self.launch.open_for_swap(record);
        record.warnings.extend(warnings);
        let probe = kernel.and_then(|kernel| self.launch.attach_probe(record, kernel, spec.size));
        let warn = |why: &_| {
            record
                .warnings
                .push(swap_area::warning_without_probe(spec, why))
        };
        probe.inspect_err(warn).ok()
    }

    fn take_name(&mut self, name: &str) -> anyhow::Result<File> {
        let entry = RegistryEntry::new(name)?;
        // Check the control socket too, in case a cleaner of temporary files has deleted the lock file.
        let Some(lock) = entry.lock_once_ended()?.filter(|_| entry.has_ended()) else {
            return Err(name_is_taken(name));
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

    fn undo(mut self) {
        self.launch = KeeperLaunch::default();
        let Some((entry, _lock)) = &self.name else {
            return;
        };
        if let Some(sysctls) = self.sysctls.take() {
            let _ = sysctls.restore_after(&entry.name);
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

fn turn_swap_on(
    spec: &Spec,
    record: &mut Record,
    priority: i16,
    probe: Option<Probe>,
) -> anyhow::Result<()> {
    let deepened = swap_area::deepen_queue(Path::new(&record.device), &record.route);
    let troubles = [deepened, offer::update_for(record)].map(Result::err);
    (record.warnings).extend(troubles.iter().flatten().map(|why| format!("{why:#}")));
    let largest = swap_share::largest_area(record)?;
    let warning = swap_area::turn_on(spec, record, largest, priority, probe)?;
    record.warnings.extend(warning);
    let entry = record.entry();
    let status = client::ask_status(&entry)?;
    swap_share::warning(record, &status)
        .iter()
        .for_each(denseram_linux::warn);
    entry.save(record)
}

/// Creates the shared memory region. Its id is put in `record` even if a later step fails, because the region
/// outlives every process, and only a removal frees it.
fn make_region(
    spec: &Spec,
    record: &mut Record,
    backing: Option<&backing::OpenedBacking>,
) -> anyhow::Result<SharedRegion> {
    let key = segments::free_key();
    let size = spec.whole().size;
    let options = Options::new(size)
        .arena(Options::arena_for(
            size,
            denseram_size::total_ram(),
            record.is_swap(),
        ))
        .algorithm(spec.algorithm)
        .lasting(key);
    let options = spec
        .limit
        .map_or(options.clone(), |limit| options.limit(limit));
    backing.map(backing::OpenedBacking::claim).transpose()?;
    let made = SharedRegion::create(
        &options,
        backing.map(|backing| (&backing.file, backing.bytes)),
    );
    if let Ok(id) = segments::id_of(key) {
        (record.region, record.region_key) = (id, Some(key));
    }
    let shared_region = made.context(
        "cannot make the store (it needs System V shared memory, kernel.shmmax and kernel.shmall at their \
         defaults, and vm.overcommit_memory below 2)",
    )?;
    shared_region.set_write_budget(
        spec.backing
            .as_ref()
            .and_then(|backing| backing.write_budget),
    );
    // Lock the region in RAM, with a lock that outlasts the device's processes. Any device is faster
    // unswapped. Swap depends on the lock: otherwise the worker could wait for its own swapped-out pages.
    match shared_region.segment().pin() {
        Err(error) if spec.is_swap() => {
            Err(error).context("cannot lock the store in RAM; swap needs CAP_IPC_LOCK")
        }
        _ => Ok(shared_region),
    }
}
