//! The scale of a page's *age*: how long the page has been unused.
//!
//! A request sets a page's age to 0, and scans of the slot table raise it at doubling intervals. A page of
//! age `a` has been unused for about 2^(a-2) to 2^(a-1) seconds. So an idle store needs only twenty scans in
//! all.

use std::time::Duration;

use crate::core::Core;

/// The ages at which an idle page moves to the warm tier, and to a difference or the cold tier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct IdleAges {
    pub warm: u8,
    pub cold: u8,
}

impl IdleAges {
    /// A store with a reserve holds swap, whose pages the kernel has already seen idle. They are warm after 4 to
    /// 8 seconds, and cold after 8 to 16. Other pages are warm after 16 to 32 seconds, and cold after 64 to 128.
    pub fn of(core: &Core) -> Self {
        Self::for_store(core.frames.has_reserve())
    }

    pub fn for_store(has_reserve: bool) -> Self {
        match has_reserve {
            true => Self { warm: 4, cold: 5 },
            false => Self { warm: 6, cold: 8 },
        }
    }

    /// The longest time for which a page is idle before it is due for the cold tier.
    pub fn longest_wait(self) -> Duration {
        Duration::from_secs(1 << (self.cold - 1))
    }
}

/// The age at which a page is written to flash without memory pressure: unused for 9 to 18 hours.
pub const LONG_IDLE: u8 = 17;
/// The highest age: unused for three days or more.
pub const OLDEST: u8 = 20;

/// The age of a page that has been unused for `idle`, accurate to within a factor of two.
pub fn after(idle: Duration) -> u8 {
    match idle.as_secs() {
        0 => 0,
        seconds => (seconds.min(1 << OLDEST).next_power_of_two().ilog2() as u8 + 1).min(OLDEST),
    }
}

/// The first time after `second` at which pages of `age` get one older. Both times are in seconds since 1970.
pub fn next_increment(age: u8, second: u64) -> u64 {
    (second + 1).next_multiple_of(1 << age.saturating_sub(1))
}
