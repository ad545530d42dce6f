//! Making a device swap: how large an area to offer the kernel, and proving the probe on it first.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, ensure};
use rustix::param::page_size;

use super::Spec;
use crate::daemon::probe::{Probe, as_arming_thread, self_test};
use crate::daemon::record::Record;
use crate::serve::Route;
use crate::size::{self, MIB};
use crate::sys::block::Queue;
use crate::sys::machine::ProcFile;
use crate::sys::swap::Area;
use crate::sys::{block, cgroup, machine, swap};

/// Without the probe dead slots stay, so the whole swap area must fit in RAM at this density.
const DENSITY_WITHOUT_PROBE: u64 = 2;
/// More than reclaim takes off its lists at once, for several threads.
const QUEUED_REQUESTS: usize = 128;

/// Lets swap-outs wait in an I/O scheduler, rather than in the thread that reclaims.
///
/// The classic LRU frees a written page promptly only if it was back on its list when the write
/// ended. A thread that sleeps for one of a shallow queue's tags keeps its pages off the list, so
/// swapping would take memory and free none. The multi-generational LRU looks at such pages again,
/// and on ublk is faster without a scheduler.
pub fn deepen_queue(device: &Path, route: &Route) -> anyhow::Result<()> {
    if matches!(route, Route::Ublk(_)) && machine::has_multi_gen_lru() {
        return Ok(());
    }
    Queue::of(device.file_name().unwrap_or_default())
        .set_scheduler("mq-deadline", QUEUED_REQUESTS)
        .context("swap will be slow, and may have a program killed early, without the mq-deadline I/O scheduler")
}

/// What a user should know when there is no probe, and `why`.
pub fn warning_without_probe(spec: &Spec, why: &anyhow::Error) -> String {
    format!(
        "freed swap slots are not noticed one by one, so more RAM stays in use and the swap area is {}: {why:#}",
        size::format(bytes_without_probe(spec))
    )
}

/// Turns swap on, in an area of at most `largest` bytes. Returns a warning if the `probe` has failed its
/// self-test.
pub fn turn_on(
    spec: &Spec,
    record: &mut Record,
    largest: u64,
    priority: i16,
    probe: Option<Probe>,
) -> anyhow::Result<Option<String>> {
    let verdict = probe.as_ref().map(|probe| prove(record, probe, spec.size));
    let verdict = verdict.transpose()?;
    if let (Some(probe), Some(Ok(()))) = (&probe, &verdict) {
        record.swap.is_probe_proven = true;
        probe.arm_for_any_swapon(record.device_number);
        return turn_on_area(record, spec.size.min(largest), priority, true).map(|()| None);
    }
    turn_on_area(
        record,
        bytes_without_probe(spec).min(largest),
        priority,
        false,
    )?;
    Ok(verdict
        .and_then(Result::err)
        .map(|why| warning_without_probe(spec, &why)))
}

/// Makes the device's first `bytes` an active swap area.
pub fn turn_on_area(
    record: &Record,
    bytes: u64,
    priority: i16,
    has_probe: bool,
) -> anyhow::Result<()> {
    // From Linux 6.18, a cluster that needs no discard is used again at once, over its dead pages.
    let discards = has_probe || machine::kernel_version() < (6, 18);
    let arming_thread = has_probe.then_some(&*record.swap.arming_thread);
    activate(record, bytes, priority, discards, arming_thread)
}

/// Turns the device's `area` off, unless its pages would fit nowhere else. That frees `held_bytes` of RAM.
pub fn turn_off(record: &Record, area: &Area, held_bytes: u64) -> anyhow::Result<()> {
    let meminfo = ProcFile::open("/proc/meminfo")?;
    let [free_swap] = meminfo.read(["SwapFree"]);
    let other_swap = free_swap.saturating_sub(area.size_bytes - area.used_bytes);
    let room = meminfo.available_ram() + held_bytes + other_swap;
    ensure!(
        area.used_bytes <= room,
        "{} holds {} of swap, and only {} would fit elsewhere; end some programs first",
        record.name,
        size::format(area.used_bytes),
        size::format(room)
    );
    swap::turn_off(record.device.as_ref()).context("cannot turn swap off")
}

fn bytes_without_probe(spec: &Spec) -> u64 {
    let ram = spec.limit.unwrap_or(u64::MAX).min(size::total_ram());
    let flash = spec
        .backing
        .as_ref()
        .and_then(|backing| backing.size)
        .unwrap_or(0);
    spec.size
        .min((ram + flash) * DENSITY_WITHOUT_PROBE / MIB * MIB)
}

fn activate(
    record: &Record,
    bytes: u64,
    priority: i16,
    discards: bool,
    arming_thread: Option<&str>,
) -> anyhow::Result<()> {
    swap::write_header(&open(record)?, bytes, &record.name)
        .context("cannot write the swap header")?;
    let swap_on = || swap::turn_on(record.device.as_ref(), priority, discards);
    match arming_thread {
        Some(name) => as_arming_thread(name, swap_on),
        None => swap_on(),
    }
    .context("cannot turn swap on")
}

/// Tests a twin of `probe` on a small area, which is then turned off again. The inner result is the verdict.
fn prove(record: &Record, probe: &Probe, size: u64) -> anyhow::Result<anyhow::Result<()>> {
    let slots = self_test::SLOTS.min(size / page_size() as u64);
    let bytes = slots * page_size() as u64;
    let (twin, _attached) = match Probe::attach(probe.kernel, bytes) {
        Ok(attached) => attached,
        Err(why) => return Ok(Err(why)),
    };
    // The device's own cgroup may not swap. Its processes are there by now, and this one is not needed.
    let _ = cgroup::join_root();
    twin.arm_for_any_swapon(record.device_number);
    activate(record, bytes, i16::MAX, false, Some(&twin.thread_name))?;
    let verdict = self_test::run(&twin, slots);
    swap::turn_off(record.device.as_ref())
        .context("cannot turn swap off after the probe's self-test")?;
    block::discard(&open(record)?, 0, bytes).context("cannot discard the self-test's pages")?;
    Ok(verdict)
}

fn open(record: &Record) -> std::io::Result<File> {
    File::options().write(true).open(&record.device)
}
