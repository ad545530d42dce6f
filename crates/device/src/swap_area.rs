//! Turns a device's swap on and off. It chooses the size of the swap area, and tests the probe first.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, ensure};
use denseram_block::Route;
use denseram_linux::block::SysfsQueue;
use denseram_linux::meminfo::ProcFile;
use denseram_linux::swap::Area;
use denseram_linux::{block, cgroup, machine, swap};
use denseram_size::{self as size, MIB};
use denseram_swap::probe::{Probe, as_arming_thread, self_test};
use rustix::param::page_size;

use super::Spec;
use super::disk_swap::free_on_disks;
use crate::daemon::record::Record;

/// The compression ratio that we assume without the probe. Pages that the kernel has freed then stay in the
/// store, so the whole swap area must fit in RAM and flash at this ratio.
const DENSITY_WITHOUT_PROBE: u64 = 2;
/// How many requests the I/O scheduler holds. It is more than several threads in reclaim submit at once.
const QUEUED_REQUESTS: usize = 128;

/// Makes swap-outs wait in the mq-deadline I/O scheduler, instead of blocking the thread that reclaims.
///
/// The classic LRU frees a written page promptly only if the page was back on its LRU list when the write
/// ended. With a shallow queue, the reclaiming thread sleeps for a free tag while its pages are off the list.
/// Swapping would then take memory and free none. The multi-generational LRU looks at such pages again, and
/// on ublk it is faster without a scheduler.
pub fn deepen_queue(device: &Path, route: &Route) -> anyhow::Result<()> {
    if matches!(route, Route::Ublk(_)) && machine::has_multi_gen_lru() {
        return Ok(());
    }
    SysfsQueue::of(device.file_name().unwrap_or_default())
        .set_scheduler("mq-deadline", QUEUED_REQUESTS)
        .context("swap will be slow, and may have a program killed early, without the mq-deadline I/O scheduler")
}

/// The warning for swap that has no probe. `why` is the reason that it has none.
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
    let verdict = probe
        .as_ref()
        .map(|probe| run_probe_self_test(record, probe, spec.size));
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

/// Makes the device's first `bytes` bytes an active swap area.
pub fn turn_on_area(
    record: &Record,
    bytes: u64,
    priority: i16,
    has_probe: bool,
) -> anyhow::Result<()> {
    // Without a probe, only discard returns the RAM of a program that has ended. If that program had filled the
    // store, every other program would be killed in turn.
    let arming_thread = has_probe.then_some(&*record.swap.arming_thread);
    activate(record, bytes, priority, true, arming_thread)
}

/// Turns the device's swap `area` off. Fails if its pages would not fit in RAM and other swap. `held_bytes`
/// is the RAM that the device uses, which becomes free as the pages leave.
pub fn turn_off(record: &Record, area: &Area, held_bytes: u64) -> anyhow::Result<()> {
    let meminfo = ProcFile::open("/proc/meminfo")?;
    let [free_swap] = meminfo.read(["SwapFree"]);
    let elsewhere = free_swap.saturating_sub(area.size_bytes - area.used_bytes);
    let on_disks = free_on_disks().min(elsewhere);
    let room = room_for_pages(
        meminfo.available_ram() + held_bytes,
        on_disks,
        elsewhere - on_disks,
    );
    ensure!(
        area.used_bytes <= room,
        "{} holds {} of swap, and only {} would fit elsewhere; end some programs first",
        record.name,
        size::format(area.used_bytes),
        size::format(room)
    );
    swap::turn_off(record.device.as_ref()).context("cannot turn swap off")
}

/// The bytes of pages that fit in this much free RAM, swap on disks, and compressed swap such as zram. Compressed
/// swap takes RAM itself, so count on no better than 2:1.
fn room_for_pages(ram: u64, on_disks: u64, compressed: u64) -> u64 {
    ram + on_disks + ram.min(compressed / 2)
}

/// The most bytes that the swap area may have without the probe.
pub fn bytes_without_probe(spec: &Spec) -> u64 {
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

/// Runs the probe's self-test, with a second copy of `probe` on a small swap area that is then turned off
/// again. The inner result says whether the probe passed. The outer one fails if swap could not be turned on
/// or off.
fn run_probe_self_test(
    record: &Record,
    probe: &Probe,
    size: u64,
) -> anyhow::Result<anyhow::Result<()>> {
    let slots = self_test::SLOTS.min(size / page_size() as u64);
    let bytes = slots * page_size() as u64;
    let (twin, _attached) = match Probe::attach(probe.kernel, bytes) {
        Ok(attached) => attached,
        Err(why) => return Ok(Err(why)),
    };
    // The test must swap this process's pages out, and the device's cgroup may forbid swapping. The device's
    // processes are already in that cgroup, so this process can leave it.
    let _ = cgroup::join_root();
    twin.arm_for_any_swapon(record.device_number);
    activate(record, bytes, i16::MAX, false, Some(&twin.thread_name))?;
    let verdict = self_test::run(&twin, slots);
    swap::turn_off(record.device.as_ref())
        .context("cannot turn swap off after the probe's self-test")?;
    discard(record, bytes).context("cannot discard the self-test's pages")?;
    Ok(verdict)
}

/// Discards the device's first `bytes` bytes. Its swap must be off.
pub fn discard(record: &Record, bytes: u64) -> std::io::Result<()> {
    block::discard(&open(record)?, 0, bytes)
}

fn open(record: &Record) -> std::io::Result<File> {
    File::options().write(true).open(&record.device)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressed_swap_adds_room_only_as_far_as_ram_can_back_it() {
        let rooms =
            [(0, 0), (5, 0), (0, 4), (0, 80)].map(|(disks, zram)| room_for_pages(3, disks, zram));
        assert_eq!(rooms, [3, 8, 5, 6]);
    }
}
