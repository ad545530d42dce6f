//! The kernel's last free pages, and who may have them.

use std::sync::LazyLock;
use std::{fs, io};

use super::machine::{self, ProcFile};
use super::sysctl::Sysctl;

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
        let lists = listed_pages(&zones()) * rustix::param::page_size() as u64;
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
    pub fn read() -> Self {
        Self {
            protected: protected_ram(),
            min_free: min_free_bytes(),
            real_time_fraction: real_time_fraction(),
        }
    }

    /// Anyone may change the watermark, and once it is lowered the old one is never reached again.
    /// This does not allocate.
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
}

/// The part of [`free_ram`] that low zones keep for devices, and give to no program.
fn protected_ram() -> u64 {
    protected_pages(&zones()) * rustix::param::page_size() as u64
}

fn zones() -> String {
    fs::read_to_string("/proc/zoneinfo").unwrap_or_default()
}

/// What the shortest lists can hold: four batches, for each processor in each zone.
fn listed_pages(zones: &str) -> u64 {
    let batch = |line: &str| {
        line.trim()
            .strip_prefix("batch:")?
            .trim()
            .parse::<u64>()
            .ok()
    };
    4 * zones.lines().filter_map(batch).sum::<u64>()
}

fn protected_pages(zones: &str) -> u64 {
    let (mut free, mut protected) = (0, 0);
    for line in zones.lines().map(str::trim_start) {
        if let Some(pages) = line.strip_prefix("pages free") {
            free = pages.trim().parse().unwrap_or(0);
        } else if let Some(list) = line.strip_prefix("protection:") {
            let numbers = list.split(|letter: char| !letter.is_ascii_digit());
            let most = numbers.filter_map(|number| number.parse().ok()).max();
            protected += most.unwrap_or(0_u64).min(free);
        }
    }
    protected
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

    #[test]
    fn a_zone_protects_no_more_than_it_has() {
        let zones = "  pages free     3840\n   protection: (0, 2991, 16000, 16000)\n\
                     pages free     9000\n   protection: (0, 0, 500, 500)\n\
                     pages free     7000\n   protection: (0, 0, 0, 0)\n";
        assert_eq!(protected_pages(zones), 3840 + 500);
    }
}
