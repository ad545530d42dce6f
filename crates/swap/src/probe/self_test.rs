//! Tests the probe on the running kernel. It swaps pages out and frees some of them: the freed slots must
//! be marked, and no others.
//!
//! A probe that attaches can still be wrong. The compiler may have inlined the function, so that the probe
//! never fires. And without BTF, only the kernel's version says what the function's arguments are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, bail};
use denseram_linux::memory::Buffer;
use rustix::param::page_size;

use super::Probe;
use super::bitmap::BITS;

/// The most slots that the trial swap area needs.
pub const SLOTS: u64 = 4096;
/// The pages to swap out in one round. It is well above the 64 freed slots that the kernel may hold back on
/// each CPU.
const PAGES: usize = 256;
/// The most rounds to try. Another swap area may get the first rounds' pages, until the cluster that this
/// CPU is using there is full.
const ROUNDS: u32 = 12;
/// The wait for swap-outs to complete, multiplied by the square of the round's number. The kernel does not free a
/// slot while its page is being written, which can take half a second in a virtual machine on a busy host.
const PAUSE: Duration = Duration::from_millis(5);

/// A swapped-out page: its slot, whether the test has freed it, and whether the probe has marked it.
#[derive(Clone, Copy)]
struct SwappedPage {
    swap_type: u64,
    slot: u64,
    is_freed: bool,
    is_marked: bool,
}

/// Runs the test. `probe` must be armed for a swap area of `slots` slots that has the highest priority. No
/// store may read this probe's marks, as they are not yet trusted.
pub fn run(probe: &Probe, slots: u64) -> anyhow::Result<()> {
    let pagemap = File::open("/proc/self/pagemap").context("cannot open /proc/self/pagemap")?;
    let mut fault = "";
    for round in 1..=ROUNDS {
        let samples = sample(
            probe,
            &pagemap,
            PAGES.min(slots as usize / 2),
            PAUSE * round * round,
        )?;
        // Some pages may have gone to other swap areas, so it is enough that one area passes.
        let mut areas = samples.chunk_by(|one, other| one.swap_type == other.swap_type);
        if areas.any(|area| judge(area).inspect_err(|found| fault = found).is_ok()) {
            return Ok(());
        }
    }
    let function = probe.kernel.hook.function().to_string_lossy();
    match fault {
        "" => {
            bail!("the probe's self-test could not swap; run denseram in a cgroup that allows swap")
        }
        fault => bail!("a probe on {function} fails its self-test on this kernel: {fault}"),
    }
}

fn sample(
    probe: &Probe,
    pagemap: &File,
    pages: usize,
    pause: Duration,
) -> anyhow::Result<Vec<SwappedPage>> {
    let mut memory = Buffer::new(pages * page_size())?;
    // The kernel does not write out a page of zeros, so make each page nonzero.
    memory.chunks_mut(page_size()).for_each(|page| page[0] = 1);
    memory.page_out()?;
    sleep(pause);
    let mut entries = vec![0; pages * size_of::<u64>()];
    pagemap.read_exact_at(
        &mut entries,
        (memory.as_ptr().addr() / page_size() * size_of::<u64>()) as u64,
    )?;

    // Ignore the marks so far. In real use, the write to a slot clears any earlier mark.
    let bits = &probe.words[BITS..];
    bits.iter().for_each(|word| word.store(0, SeqCst));
    // Out of every eight pages, free a run of three and a single page, with live pages between them.
    let freed = |eighth: usize| [eighth + 1..eighth + 4, eighth + 6..eighth + 7];
    for run in (0..pages).step_by(8).flat_map(freed) {
        memory.release_part(run.start * page_size()..run.end * page_size());
    }
    let to_sample = |(page, &entry)| {
        let entry = u64::from_ne_bytes(entry);
        let (is_swapped, slot) = (entry >> 62 & 1 == 1, entry << 9 >> 14);
        is_swapped.then(|| SwappedPage {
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

/// Checks the marks of one swap area. The error says what is wrong with them.
fn judge(samples: &[SwappedPage]) -> Result<(), &'static str> {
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
    fn the_self_test_fails_on_one_false_mark_or_too_few_marks() {
        let judged = |marks: fn(u64) -> bool| {
            let sample = |slot| SwappedPage {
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
