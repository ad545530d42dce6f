//! How a check states an invariant: the description of a broken one, and a way to compare two sets.
//!
//! Sets are compared by a sum of hashes. That needs no allocation, so a store can be checked while it is in
//! use.

use super::slot::SlabAddress;

/// The description of a broken invariant.
pub type Violation = &'static str;

pub fn require(holds: bool, otherwise: Violation) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// A hash of a multiset of numbers. Two different multisets have the same fingerprint with probability 2^-64.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// The number of members, including repeats.
    pub count: u64,
    sum: u64,
}

impl Fingerprint {
    pub fn add(&mut self, number: impl Into<u64>, times: u64) {
        let hash = xxhash_rust::xxh3::xxh3_64(&number.into().to_le_bytes());
        self.count += times;
        self.sum = self.sum.wrapping_add(hash.wrapping_mul(times));
    }

    pub fn add_object(&mut self, address: SlabAddress) {
        self.add(u64::from(address.slab) << 8 | u64::from(address.index), 1);
    }
}
