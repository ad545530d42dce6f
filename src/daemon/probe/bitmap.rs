//! The probe's arrays and ring, as a worker sees them. Their layout is that of the first release.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::param::page_size;

use crate::store::Marks;
use crate::sys::memory::KernelWords;

/// The array's words: whether any mark is new; our device's number, or our swap type plus one, or
/// 0 to mark nothing; then a bit for each slot.
pub(super) const PENDING: usize = 0;
pub(super) const ARMED: usize = 1;
pub(super) const BITS: usize = 2;

/// The words that have a bit for each slot of a device of `bytes`.
pub(super) fn words_for(bytes: u64) -> usize {
    (bytes / page_size() as u64).div_ceil(64) as usize
}

pub struct Bitmap {
    array: KernelWords,
    swept: Option<KernelWords>,
}

impl Bitmap {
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

impl Marks for Arc<Bitmap> {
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

/// The probe's ring. It is readable when there are new marks; what it carries means nothing.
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
