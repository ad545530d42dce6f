//! A set of free numbers that threads take from and return to without a lock.

use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::sys::memory::{Buffer, Words};

pub struct Pool {
    bits: Words,
    /// Never more than the bits that are set, so a taker who lowers it is sure to find one.
    count: AtomicU32,
    /// Where a search starts. Low numbers go first, which keeps page tables small.
    lowest: AtomicUsize,
    /// Where a search wraps around.
    end: AtomicUsize,
}

impl Pool {
    /// An empty pool for the numbers up to `highest`.
    pub fn new(highest: u32) -> io::Result<Self> {
        Buffer::scratch(Self::bytes_for(highest)).map(Self::in_buffer)
    }

    /// The same for a short use, whose memory goes back to the kernel.
    pub fn temporary(highest: u32) -> io::Result<Self> {
        Buffer::new(Self::bytes_for(highest)).map(Self::in_buffer)
    }

    pub fn bytes_for(highest: u32) -> usize {
        Buffer::bytes_for(highest as usize / 8 + size_of::<u64>())
    }

    fn in_buffer(zeros: Buffer) -> Self {
        Self {
            bits: zeros.into(),
            count: AtomicU32::new(0),
            lowest: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
        }
    }

    pub fn len(&self) -> u32 {
        self.count.load(Relaxed)
    }

    pub fn contains(&self, number: u32) -> bool {
        self.bits[number as usize / 64].load(Acquire) & 1 << (number % 64) != 0
    }

    /// The numbers in it, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let end = self.end.load(Acquire) as u32 * 64;
        (0..end).filter(|&number| self.contains(number))
    }

    pub fn put(&self, number: u32) {
        let (word, bit) = (number as usize / 64, 1 << (number % 64));
        let before = self.bits[word].fetch_or(bit, AcqRel);
        assert!(before & bit == 0, "freed twice");
        self.end.fetch_max(word + 1, AcqRel);
        self.lowest.fetch_min(word, Relaxed);
        self.count.fetch_add(1, AcqRel);
    }

    /// Takes a number, provided that more than `leave` are there.
    pub fn take(&self, leave: u32) -> Option<u32> {
        let one_less = |count| (count > leave).then(|| count - 1);
        self.count.fetch_update(AcqRel, Acquire, one_less).ok()?;
        let first = self.lowest.load(Relaxed);
        let mut word = first;
        loop {
            let clear_lowest = |bits: u64| (bits != 0).then(|| bits & (bits - 1));
            if let Ok(bits) = self.bits[word].fetch_update(AcqRel, Acquire, clear_lowest) {
                let _ = self.lowest.compare_exchange(first, word, Relaxed, Relaxed);
                return Some(word as u32 * 64 + bits.trailing_zeros());
            }
            word += 1;
            if word >= self.end.load(Acquire) {
                word = 0;
            }
        }
    }
}
