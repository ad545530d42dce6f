//! Reads the kernel's free memory and min watermark, which decide who can still allocate.
//!
//! Ordinary programs cannot allocate below the *min watermark*. Real-time threads can go further, by an
//! amount that we call the *real-time margin*. *CMA* is memory that the kernel sets aside for contiguous
//! allocations. It lends CMA to movable pages, such as those of programs and of the store, but cannot use
//! it for its own data.

use std::io;
use std::sync::LazyLock;

use denseram_linux::machine;
use denseram_linux::meminfo::ProcFile;
use denseram_linux::sysctl::Sysctl;
use denseram_linux::zones::{RealTimeMargin, Zone, Zones};

use crate::tuning::REFILL_MARGIN_DIVISOR;

pub const MIN_FREE_KBYTES: &str = "min_free_kbytes";
/// The sysctl for how far the kernel raises its watermarks when memory fragments. Such a boost lasts until
/// kswapd has reclaimed.
pub const BOOST_FACTOR: &str = "watermark_boost_factor";

/// `/proc/meminfo`, kept open, if the machine has CMA.
static MEMINFO_IF_CMA: LazyLock<Option<ProcFile>> = LazyLock::new(|| {
    let meminfo = ProcFile::open("/proc/meminfo").ok();
    meminfo.filter(|meminfo| meminfo.read(["CmaTotal"]) != [0])
});

/// The most bytes that any of our threads allocates between two checks of free memory.
pub const LARGEST_STEP: u64 = 256 << 10;

/// The machine's free memory, in bytes.
#[derive(Clone, Copy)]
pub struct FreeMemory {
    /// Free memory outside CMA, which the kernel can use for its own data.
    regular: u64,
    /// Free memory in CMA, which only movable pages can use.
    cma: u64,
}

impl FreeMemory {
    /// Reads the current free memory. Only the first call allocates.
    pub fn read() -> Self {
        let [free, cma] = match &*MEMINFO_IF_CMA {
            Some(meminfo) => meminfo.read(["MemFree", "CmaFree"]),
            None => {
                let info = rustix::system::sysinfo();
                [info.freeram as u64 * u64::from(info.mem_unit), 0]
            }
        };
        let regular = free.saturating_sub(cma);
        Self { regular, cma }
    }

    /// All free memory. The kernel compares this with its watermarks when it allocates a movable page.
    pub fn total(self) -> u64 {
        self.regular + self.cma
    }

    /// Free memory, without CMA unless our allocations would come from it.
    ///
    /// The kernel takes movable pages from CMA only while CMA has over half of the free pages. Counting CMA
    /// at other times would let us use up the only memory that the kernel can use for its own data.
    pub fn safely_usable(self) -> u64 {
        if self.cma >= self.regular + LARGEST_STEP {
            self.total()
        } else {
            self.regular
        }
    }
}

/// The free memory outside CMA, in bytes. Only the first call allocates.
pub fn free_ram() -> u64 {
    FreeMemory::read().regular
}

/// `vm.min_free_kbytes`, in bytes. Once [`free_ram`] is below this, only real-time threads and the kernel
/// can allocate. The kernel takes a small buffer for each reading, which on rare occasions needs a new page.
pub fn min_free_bytes() -> u64 {
    static KBYTES: LazyLock<io::Result<Sysctl>> = LazyLock::new(|| Sysctl::open(MIN_FREE_KBYTES));
    let kbytes = KBYTES.as_ref().ok().and_then(|kbytes| kbytes.get().ok());
    kbytes.unwrap_or(0) << 10
}

/// Real-time threads can allocate 1/N of [`min_free_bytes`]; this returns N. From Linux 6.3 the page
/// allocator treats them as high priority, and so gives them more.
fn real_time_divisor() -> u64 {
    if machine::kernel_version() >= (6, 3) {
        2
    } else {
        4
    }
}

/// How many bytes below the min watermark a real-time thread can still allocate.
pub fn real_time_margin() -> u64 {
    min_free_bytes() / real_time_divisor()
}

/// The `vm.min_free_kbytes`, in bytes, that gives real-time threads `margin`.
///
/// Pages on a per-CPU list do not count as free, and even the shortest lists hold up to 1 MiB each. So
/// all lists together must fit in half of the margin. Otherwise a few CPUs could use up the upper half,
/// so that the reserve is never refilled and a program that fits is killed. Or they could use up the
/// lower half, so that a real-time thread gets no memory.
pub(crate) fn min_free_for(margin: RealTimeMargin) -> u64 {
    let lists: u64 = Zones::open().read().iter().map(Zone::lists).sum();
    (margin.fixed + margin.for_processors.max(2 * lists)) * real_time_divisor()
}

/// What one memory zone offers to real-time threads, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ZoneMargin {
    /// What a real-time thread could allocate in the zone now.
    pub usable: u64,
    /// The zone's real-time margin: how far below the min watermark a real-time thread may allocate.
    pub margin: u64,
    /// A bound on what one allocation can move to a per-CPU list, where pages stop counting as free.
    pub lists: u64,
}

impl ZoneMargin {
    fn of(zone: &Zone, real_time_divisor: u64) -> Self {
        let margin = zone.min / real_time_divisor;
        let closed = zone.protection + zone.min;
        // A zone that is wholly reserved for devices has no margin, so that it never counts as drained.
        let (usable, margin) = match zone.managed > closed {
            true => ((zone.free + margin).saturating_sub(closed), margin),
            false => (0, 0),
        };
        Self {
            usable,
            margin,
            lists: zone.lists(),
        }
    }
}

/// Reads the level of free memory at which programs can no longer allocate, and the real-time margin below it.
/// It keeps its files open, because opening a file allocates.
pub(crate) struct MinWatermark {
    zones: Zones,
    protected: u64,
    min_free: u64,
    real_time_divisor: u64,
}

impl MinWatermark {
    pub fn open() -> Self {
        let mut min = Self {
            zones: Zones::open(),
            protected: 0,
            min_free: 0,
            real_time_divisor: real_time_divisor(),
        };
        min.read_all();
        min
    }

    /// Reads the zones and `vm.min_free_kbytes` again.
    pub fn read_all(&mut self) {
        self.protected = protected_ram(self.zones.read());
        self.refresh();
    }

    /// Reads only `vm.min_free_kbytes` again, which is quicker than reading the zones. Anyone may lower that
    /// sysctl, and free memory would then never reach the old watermark again.
    pub fn refresh(&mut self) {
        self.min_free = min_free_bytes();
    }

    pub fn bytes(&self) -> u64 {
        self.protected + self.min_free
    }

    /// `vm.min_free_kbytes` as last read, in bytes.
    pub fn setting(&self) -> u64 {
        self.min_free
    }

    pub fn real_time_margin(&self) -> u64 {
        self.min_free / self.real_time_divisor
    }

    /// The least free memory, in bytes, at which the reserve may still be refilled. Refills may use half of
    /// the real-time margin, and leave the other half for I/O requests.
    pub fn refill_floor(&self) -> u64 {
        self.bytes() - self.real_time_margin() / REFILL_MARGIN_DIVISOR
    }

    /// Reads what each zone offers now.
    pub fn zone_margins(&mut self) -> impl Iterator<Item = ZoneMargin> {
        let divisor = self.real_time_divisor;
        self.zones
            .read()
            .iter()
            .map(move |zone| ZoneMargin::of(zone, divisor))
    }
}

/// The part of [`free_ram`] that low zones reserve for devices, and never give to programs.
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
                FreeMemory { regular, cma }.safely_usable() >> 10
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
    fn a_zones_protected_ram_is_capped_at_its_free_ram() {
        let zones = [zone(3840, 16_000), zone(9000, 500), zone(7000, 0)];
        assert_eq!(protected_ram(&zones), 3840 + 500);
    }

    #[test]
    fn real_time_threads_get_a_part_of_the_watermark_and_nothing_that_is_protected() {
        let zones = [(400, 0), (200, 0), (950, 500), (15_000, 16_000)];
        let shares = zones.map(|(free, protection)| ZoneMargin::of(&zone(free, protection), 4));
        let shares = shares.map(|zone| (zone.usable, zone.margin));
        assert_eq!(shares, [(100, 100), (0, 100), (150, 100), (0, 0)]);
    }
}
