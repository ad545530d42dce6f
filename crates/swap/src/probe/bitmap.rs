//! Maps the probe's BPF arrays and ring buffer into a worker.
//!
//! A probe outlives an upgrade, so their layout must stay that of the first release.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use denseram_linux::memory::KernelWords;
use denseram_store::Marks;
use rustix::param::page_size;

/// The index of the array's word that is nonzero if a slot was marked since the last sweep.
pub(super) const PENDING: usize = 0;
/// The index of the word that says which swap area is ours. It holds our device number, or our swap type
/// plus one. While it is 0, the probe marks nothing.
pub(super) const ARMED: usize = 1;
/// The index of the first word of the bitmap, which has one bit for each swap slot.
pub(super) const BITS: usize = 2;

/// The number of 64-bit words in a bitmap of all the swap slots on a device of `bytes`.
pub(super) fn words_for(bytes: u64) -> usize {
    (bytes / page_size() as u64).div_ceil(64) as usize
}

pub struct ProbeBitmap {
    array: KernelWords,
    swept: Option<KernelWords>,
}

impl ProbeBitmap {
    pub fn map(array: BorrowedFd, swept: Option<BorrowedFd>, bytes: u64) -> io::Result<Self> {
        let words = words_for(bytes);
        Ok(Self {
            array: KernelWords::map(array, 0, BITS + words, true)?,
            swept: swept
                .map(|swept| KernelWords::map(swept, 0, words, true))
                .transpose()?,
        })
    }

    pub fn is_armed(&self) -> bool {
        self.array[ARMED].load(SeqCst) != 0
    }
}

impl Marks for ProbeBitmap {
    fn bits(&self) -> &[AtomicU64] {
        &self.array[BITS..]
    }

    fn pending(&self) -> &AtomicU64 {
        &self.array[PENDING]
    }

    fn swept(&self) -> &[AtomicU64] {
        self.swept.as_deref().unwrap_or_default()
    }
}

/// The probe's ring buffer, used only as a wake-up: it becomes readable when there are new marks.
pub struct Ring {
    pub fd: BorrowedFd<'static>,
    consumed: KernelWords,
    produced: KernelWords,
}

impl Ring {
    pub fn map(fd: BorrowedFd<'static>) -> io::Result<Self> {
        let (page, words) = (page_size() as u64, page_size() / 8);
        Ok(Self {
            fd,
            consumed: KernelWords::map(fd, 0, words, true)?,
            produced: KernelWords::map(fd, page, words, false)?,
        })
    }

    pub fn drain(&self) {
        self.consumed[0].store(self.produced[0].load(Relaxed), SeqCst);
    }
}
