//! Proving a hook on the running kernel: slots that are freed get marked, and live ones do not.
//!
//! The compiler may have inlined the function, so that a probe attaches and never fires. And without
//! BTF nothing but the kernel's version says what its arguments are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::param::page_size;

use super::Probe;
use super::bitmap::BITS;
use crate::sys::memory::Buffer;

/// The swap area to test on needs no more slots than this.
pub const SLOTS: u64 = 4096;
/// The pages of one round. The kernel may keep 64 freed slots on each processor for later.
const PAGES: usize = 256;
/// Other swap may get the first rounds' pages, until the processor's cluster of it is full.
const ROUNDS: u32 = 12;
/// A slot is not freed while its page is being written. Each round waits this much longer for that.
const PAUSE: Duration = Duration::from_millis(10);

/// A page that is in swap, and whether the test has freed it.
#[derive(Clone, Copy)]
struct Sample {
    swap_type: u64,
    slot: u64,
    is_freed: bool,
    is_marked: bool,
}

/// `probe` must be armed for an area of `slots` that has the highest priority. No store may read its marks.
pub fn run(probe: &Probe, slots: u64) -> anyhow::Result<()> {
    let pagemap = File::open("/proc/self/pagemap").context("cannot open /proc/self/pagemap")?;
    let mut fault = "";
    for round in 1..=ROUNDS {
        let samples = sample(
            probe,
            &pagemap,
            PAGES.min(slots as usize / 2),
            PAUSE * round,
        )?;
        // Not all of the areas that took pages need be ours.
        let mut areas = samples.chunk_by(|one, other| one.swap_type == other.swap_type);
        if areas.any(|area| judge(area).inspect_err(|found| fault = found).is_ok()) {
            return Ok(());
        }
    }
    let function = probe.kernel.hook.function().to_string_lossy();
    match fault {
        "" => {
            bail!("the probe's self-test could not swap; create the device from a cgroup that may")
        }
        fault => bail!("a probe on {function} fails its self-test on this kernel: {fault}"),
    }
}

fn sample(
    probe: &Probe,
    pagemap: &File,
    pages: usize,
    pause: Duration,
) -> anyhow::Result<Vec<Sample>> {
    let mut memory = Buffer::new(pages * page_size())?;
    // The kernel does not write a page of zeros.
    memory.chunks_mut(page_size()).for_each(|page| page[0] = 1);
    memory.page_out()?;
    sleep(pause);
    let mut entries = vec![0; pages * size_of::<u64>()];
    pagemap.read_exact_at(
        &mut entries,
        (memory.as_ptr().addr() / page_size() * size_of::<u64>()) as u64,
    )?;

    // A mark from before a slot's write is harmless, since the write clears it.
    let bits = &probe.words[BITS..];
    bits.iter().for_each(|word| word.store(0, SeqCst));
    // Runs and single pages, between live ones.
    let freed = |eighth: usize| [eighth + 1..eighth + 4, eighth + 6..eighth + 7];
    for run in (0..pages).step_by(8).flat_map(freed) {
        memory.release_part(run.start * page_size()..run.end * page_size());
    }
    let to_sample = |(page, &entry)| {
        let entry = u64::from_ne_bytes(entry);
        let (is_swapped, slot) = (entry >> 62 & 1 == 1, entry << 9 >> 14);
        is_swapped.then(|| Sample {
            swap_type: entry & 31,
            slot,
            is_freed: freed(0).iter().any(|run| run.contains(&(page % 8))),
            is_marked: bits
                .get(slot as usize / 64)
                .is_some_and(|word| word.load(SeqCst) >> (slot % 64) & 1 == 1),
        })
    };
    let mut samples = Vec::from_iter((0_usize..).zip(entries.as_chunks().0).filter_map(to_sample));
    samples.sort_by_key(|sample| (sample.swap_type, sample.slot));
    Ok(samples)
}

/// Says what is wrong with the marks of one area, if anything.
fn judge(samples: &[Sample]) -> Result<(), &'static str> {
    const FEWEST: usize = 16;
    let count = |is_freed, is_marked| {
        samples
            .iter()
            .filter(|sample| (sample.is_freed, sample.is_marked) == (is_freed, is_marked))
            .count()
    };
    if count(false, true) > 0 {
        Err("live slots were marked")
    } else if count(true, true) < FEWEST.max(count(true, false) / 2) || count(false, false) < FEWEST
    {
        Err("freed slots were not marked")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_false_mark_fails_it_and_so_does_silence() {
        let judged = |marks: fn(u64) -> bool| {
            let sample = |slot| Sample {
                swap_type: 0,
                slot,
                is_freed: slot % 2 == 1,
                is_marked: marks(slot),
            };
            judge(&Vec::from_iter((0..256).map(sample)))
        };
        assert_eq!(judged(|slot| slot % 2 == 1), Ok(()));
        assert_eq!(judged(|slot| slot % 2 == 1 && slot < 128), Ok(()));
        assert_eq!(
            judged(|slot| slot % 2 == 1 || slot == 200),
            Err("live slots were marked")
        );
        assert_eq!(
            judged(|slot| slot % 8 == 1),
            Err("freed slots were not marked")
        );
        assert_eq!(judged(|_| false), Err("freed slots were not marked"));
    }
}
