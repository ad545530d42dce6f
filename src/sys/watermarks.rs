//! The kernel's last free pages, and who may have them.

use std::fs;
use std::io;
use std::sync::LazyLock;

use super::machine::{self, ProcFile};

const BOOST_FACTOR: &str = "/proc/sys/vm/watermark_boost_factor";

/// `/proc/meminfo`, on a machine that sets memory aside for contiguous allocations.
static WITH_CMA: LazyLock<Option<ProcFile>> = LazyLock::new(|| {
    let meminfo = ProcFile::open("/proc/meminfo").ok();
    meminfo.filter(|meminfo| meminfo.read(["CmaTotal"]) != [0])
});

/// The bytes that nothing uses, and that the kernel could put its own data in. Only the first call
/// allocates.
pub fn free_ram() -> u64 {
    if let Some(meminfo) = &*WITH_CMA {
        let [free, contiguous] = meminfo.read(["MemFree", "CmaFree"]);
        return free.saturating_sub(contiguous);
    }
    let info = rustix::system::sysinfo();
    info.freeram as u64 * u64::from(info.mem_unit)
}

/// Of this many bytes of [`free_ram`], only real-time threads and the kernel get any.
pub fn min_free_bytes() -> u64 {
    let text = fs::read_to_string("/proc/sys/vm/min_free_kbytes").unwrap_or_default();
    text.trim().parse::<u64>().unwrap_or(0) << 10
}

/// From Linux 6.3 a real-time thread counts as one of high priority to the page allocator.
fn favours_real_time() -> bool {
    machine::kernel_version() >= (6, 3)
}

/// The part of [`min_free_bytes`] that real-time threads get.
pub fn real_time_margin() -> u64 {
    min_free_bytes() / if favours_real_time() { 2 } else { 4 }
}

/// Older kernels raise their watermarks against real-time threads too, until swap-outs have freed
/// that much. This turns that off there, and returns the factor that it was.
pub fn stop_boost_against_real_time() -> io::Result<Option<u32>> {
    if favours_real_time() {
        return Ok(None);
    }
    match fs::read_to_string(BOOST_FACTOR)?
        .trim()
        .parse()
        .map_err(io::Error::other)?
    {
        0 => Ok(None),
        factor => set_boost_factor(0).map(|()| Some(factor)),
    }
}

pub fn set_boost_factor(factor: u32) -> io::Result<()> {
    fs::write(BOOST_FACTOR, factor.to_string())
}

/// The part of [`free_ram`] that low zones keep for devices, and give to no program.
pub fn protected_ram() -> u64 {
    let zones = fs::read_to_string("/proc/zoneinfo").unwrap_or_default();
    protected_pages(&zones) * rustix::param::page_size() as u64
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
    fn a_zone_protects_no_more_than_it_has() {
        let zones = "  pages free     3840\n   protection: (0, 2991, 16000, 16000)\n\
                     pages free     9000\n   protection: (0, 0, 500, 500)\n\
                     pages free     7000\n   protection: (0, 0, 0, 0)\n";
        assert_eq!(protected_pages(zones), 3840 + 500);
    }
}
