//! Making a device swap: how large an area to offer the kernel, and proving the probe on it first.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;
use rustix::param::page_size;

use super::Spec;
use crate::daemon::probe::{Probe, self_test};
use crate::serve::Route;
use crate::size::{self, MIB};
use crate::sys::block::Queue;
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

/// Turns swap on. Returns a warning if the `probe` has failed its self-test.
pub fn turn_on(
    spec: &Spec,
    device: &Path,
    priority: i16,
    probe: Option<Probe>,
) -> anyhow::Result<Option<String>> {
    let area = Area {
        device,
        label: &spec.name,
    };
    let verdict = probe
        .as_ref()
        .map(|probe| area.prove(probe, spec.size))
        .transpose()?;
    if let (Some(probe), Some(Ok(()))) = (&probe, &verdict) {
        return area
            .turn_on(spec.size, priority, true, Some(probe))
            .map(|()| None);
    }
    // From Linux 6.18, a cluster that needs no discard is used again at once, over its dead pages.
    let discards = machine::kernel_version() < (6, 18);
    area.turn_on(bytes_without_probe(spec), priority, discards, None)?;
    Ok(verdict
        .and_then(Result::err)
        .map(|why| warning_without_probe(spec, &why)))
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

struct Area<'a> {
    device: &'a Path,
    label: &'a str,
}

impl Area<'_> {
    fn turn_on(
        &self,
        bytes: u64,
        priority: i16,
        discards: bool,
        probe: Option<&Probe>,
    ) -> anyhow::Result<()> {
        swap::write_header(&self.open()?, bytes, self.label)
            .context("cannot write the swap header")?;
        let swap_on = || swap::turn_on(self.device, priority, discards);
        match probe {
            Some(probe) => probe.arm(fs::metadata(self.device)?.rdev(), swap_on),
            None => swap_on(),
        }
        .context("cannot turn swap on")
    }

    /// Tests a twin of `probe` on a small area, which is then turned off again. The inner result is the verdict.
    fn prove(&self, probe: &Probe, size: u64) -> anyhow::Result<anyhow::Result<()>> {
        let slots = self_test::SLOTS.min(size / page_size() as u64);
        let bytes = slots * page_size() as u64;
        let (twin, _attached) = match Probe::attach(probe.kernel, bytes) {
            Ok(attached) => attached,
            Err(why) => return Ok(Err(why)),
        };
        // The device's own cgroup may not swap. Its processes are there by now, and this one is not needed.
        let _ = cgroup::root().and_then(|root| cgroup::join(&root));
        self.turn_on(bytes, i16::MAX, false, Some(&twin))?;
        let verdict = self_test::run(&twin, slots);
        swap::turn_off(self.device).context("cannot turn swap off after the probe's self-test")?;
        block::discard(&self.open()?, 0, bytes).context("cannot discard the self-test's pages")?;
        Ok(verdict)
    }

    fn open(&self) -> std::io::Result<File> {
        File::options().write(true).open(self.device)
    }
}
