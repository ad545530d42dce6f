//! A lock-free set of free numbers, such as frame numbers or slab numbers.

use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use denseram_linux::memory::{Buffer, Words};

pub struct NumberPool {
    bits: Words,
    /// Never exceeds the number of set bits. So a thread that has decremented it is sure to find a bit.
    count: AtomicU32,
    /// The bitmap word at which a search starts. Preferring low numbers keeps the kernel's page tables small.
    lowest: AtomicUsize,
    /// One past the highest bitmap word ever used. A search wraps around here.
    end: AtomicUsize,
}

impl NumberPool {
    /// Creates an empty pool for the numbers up to `highest`.
    pub fn new(highest: u32) -> io::Result<Self> {
        Buffer::scratch(Self::bytes_for(highest)).map(Self::in_buffer)
    }

    /// Like [`new`](Self::new), but for short-lived use: the memory returns to the kernel when the pool is
    /// dropped.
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

    /// The numbers in the pool, lowest first.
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

    /// Removes a number from the pool. `None` if the pool holds `leave` numbers or fewer.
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
