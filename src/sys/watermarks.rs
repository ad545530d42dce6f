//! The kernel's last free pages, and who may have them.

use std::io;
use std::sync::LazyLock;

use super::machine::{self, ProcFile};
use super::sysctl::Sysctl;
use super::zones::{Zone, Zones};

pub const MIN_FREE_KBYTES: &str = "min_free_kbytes";
/// How far the kernel raises its watermarks when memory fragments, until kswapd has had its turn.
pub const BOOST_FACTOR: &str = "watermark_boost_factor";

/// `/proc/meminfo`, on a machine that sets memory aside for contiguous allocations.
static WITH_CMA: LazyLock<Option<ProcFile>> = LazyLock::new(|| {
    let meminfo = ProcFile::open("/proc/meminfo").ok();
    meminfo.filter(|meminfo| meminfo.read(["CmaTotal"]) != [0])
});

pub fn has_cma() -> bool {
    WITH_CMA.is_some()
}

/// The most that anything of ours takes between two looks at what is free.
pub const LARGEST_STEP: u64 = 256 << 10;

/// The bytes that nothing uses.
#[derive(Clone, Copy)]
pub struct Free {
    /// Those that the kernel could put its own data in.
    regular: u64,
    /// Those in CMA, which only movable pages may use, as programs' and the store's are.
    cma: u64,
}

impl Free {
    /// Only the first call allocates.
    pub fn read() -> Self {
        let [free, cma] = match &*WITH_CMA {
            Some(meminfo) => meminfo.read(["MemFree", "CmaFree"]),
            None => {
                let info = rustix::system::sysinfo();
                [info.freeram as u64 * u64::from(info.mem_unit), 0]
            }
        };
        let regular = free.saturating_sub(cma);
        Self { regular, cma }
    }

    /// What the kernel holds against its watermarks for a movable page.
    pub fn total(self) -> u64 {
        self.regular + self.cma
    }

    /// What counts for a taker of movable pages who must leave the kernel its own. Such pages come
    /// from CMA only while that has most of the free ones.
    pub fn without_harm(self) -> u64 {
        if self.cma >= self.regular + LARGEST_STEP {
            self.total()
        } else {
            self.regular
        }
    }
}

/// The free bytes that the kernel could put its own data in. Only the first call allocates.
pub fn free_ram() -> u64 {
    Free::read().regular
}

/// Of this many bytes of [`free_ram`], only real-time threads and the kernel get any. Only the first
/// call allocates.
pub fn min_free_bytes() -> u64 {
    static KBYTES: LazyLock<io::Result<Sysctl>> = LazyLock::new(|| Sysctl::open(MIN_FREE_KBYTES));
    let kbytes = KBYTES.as_ref().ok().and_then(|kbytes| kbytes.get().ok());
    kbytes.unwrap_or(0) << 10
}

/// Real-time threads get this fraction of [`min_free_bytes`]. From Linux 6.3 they count as of high
/// priority to the page allocator.
fn real_time_fraction() -> u64 {
    if machine::kernel_version() >= (6, 3) {
        2
    } else {
        4
    }
}

pub fn real_time_margin() -> u64 {
    min_free_bytes() / real_time_fraction()
}

/// The bytes that a route needs as its [`real_time_margin`].
#[derive(Clone, Copy, Default)]
pub struct Margin {
    pub fixed: u64,
    /// For all processors together. They get more if their own lists of free pages call for it.
    pub for_processors: u64,
}

impl Margin {
    /// Pages on a processor's list do not count as free. All lists must fit in either half of the
    /// margin: in the upper, or the reserve might never be refilled again, and in the lower, or a
    /// real-time thread would get nothing.
    pub fn min_free_bytes(self) -> u64 {
        let lists: u64 = Zones::open().read().iter().map(Zone::lists).sum();
        (self.fixed + self.for_processors.max(2 * lists)) * real_time_fraction()
    }
}

/// The level of free bytes at which programs get no more, and how far below it real-time threads do.
#[derive(Clone, Copy)]
pub struct MinWatermark {
    protected: u64,
    min_free: u64,
    real_time_fraction: u64,
}

impl MinWatermark {
    /// Only the first call allocates.
    pub fn read(zones: &mut Zones) -> Self {
        Self {
            protected: protected_ram(zones.read()),
            min_free: min_free_bytes(),
            real_time_fraction: real_time_fraction(),
        }
    }

    /// Anyone may change the watermark, and once it is lowered the old one is never reached again.
    /// This is quicker than reading the zones.
    pub fn refreshed(self) -> Self {
        let min_free = min_free_bytes();
        Self { min_free, ..self }
    }

    pub fn bytes(self) -> u64 {
        self.protected + self.min_free
    }

    pub fn real_time_margin(self) -> u64 {
        self.min_free / self.real_time_fraction
    }

    /// What a real-time thread could get in one `zone` now, and that zone's share of the margin.
    pub fn for_real_time(self, zone: Zone) -> (u64, u64) {
        let margin = zone.min / self.real_time_fraction;
        let closed = zone.protection + zone.min;
        // A zone that is all kept for devices has nothing to be drained of.
        match zone.managed > closed {
            true => ((zone.free + margin).saturating_sub(closed), margin),
            false => (0, 0),
        }
    }
}

/// The part of [`free_ram`] that low zones keep for devices, and give to no program.
fn protected_ram(zones: &[Zone]) -> u64 {
    let protected = |zone: &Zone| zone.protection.min(zone.free);
    zones.iter().map(protected).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cma_counts_only_while_the_next_pages_come_from_it() {
        let counted =
            [(2000, 0), (2000, 2000), (2000, 2200), (1600, 2200)].map(|(regular, cma)| {
                let (regular, cma) = (regular << 10, cma << 10);
                Free { regular, cma }.without_harm() >> 10
            });
        assert_eq!(counted, [2000, 2000, 2000, 3800]);
    }

    fn zone(free: u64, protection: u64) -> Zone {
        Zone {
            managed: 15_000,
            free,
            min: 400,
            protection,
            batches: 0,
        }
    }

    #[test]
    fn a_zone_protects_no_more_than_it_has() {
        let zones = [zone(3840, 16_000), zone(9000, 500), zone(7000, 0)];
        assert_eq!(protected_ram(&zones), 3840 + 500);
    }

    #[test]
    fn real_time_threads_get_a_part_of_the_watermark_and_nothing_that_is_protected() {
        let min = MinWatermark {
            protected: 0,
            min_free: 0,
            real_time_fraction: 4,
        };
        let zones = [(400, 0), (200, 0), (950, 500), (15_000, 16_000)];
        let shares = zones.map(|(free, protection)| min.for_real_time(zone(free, protection)));
        assert_eq!(shares, [(100, 100), (0, 100), (150, 100), (0, 0)]);
    }
}
