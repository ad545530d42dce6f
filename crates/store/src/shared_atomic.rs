//! Loads and stores the region's integers with the memory ordering that crash recovery relies on.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::test_points::crash_point;

/// An atomic integer in the region.
pub trait SharedAtomic {
    type Value;

    /// Stores `value` with release ordering, so after all earlier writes. The process may crash just
    /// before or just after this store, and the region must be recoverable in both cases.
    fn publish(&self, value: Self::Value);

    fn get(&self) -> Self::Value;
}

macro_rules! shared {
    ($atomic:ty, $value:ty) => {
        impl SharedAtomic for $atomic {
            type Value = $value;

            fn publish(&self, value: $value) {
                crash_point();
                self.store(value, Ordering::Release);
            }

            fn get(&self) -> $value {
                self.load(Ordering::Acquire)
            }
        }
    };
}
shared!(AtomicU32, u32);
shared!(AtomicU64, u64);
