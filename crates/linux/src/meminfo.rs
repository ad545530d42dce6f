//! Reads memory figures from `/proc` without allocating, as a swap worker must. The `procfs` crate
//! allocates for every read, so it is used only off that path.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::Unpoisoned;

/// A `/proc` file of `Name: 123 kB` lines. It is kept open and read once in advance, so that later reads
/// allocate nothing, either here or in the kernel.
pub struct ProcFile(File);

impl ProcFile {
    pub fn open(path: impl AsRef<std::path::Path>) -> io::Result<Self> {
        let gauges = Self(File::open(path)?);
        gauges.read([]);
        Ok(gauges)
    }

    /// The named values, in bytes. A missing value is 0.
    pub fn read<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        let mut text = [0; 4096];
        let length = self.0.read_at(&mut text, 0).unwrap_or(0);
        let mut figures = [0; N];
        for line in text[..length].split(|&byte| byte == b'\n') {
            let named = |name: &&str| {
                line.strip_prefix(name.as_bytes())
                    .is_some_and(|rest| rest.starts_with(b":"))
            };
            if let Some(place) = names.iter().position(named) {
                let digits = line.iter().filter(|byte| byte.is_ascii_digit());
                figures[place] =
                    1024 * digits.fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
            }
        }
        figures
    }

    /// The machine's [`available_ram`]. This file must be `/proc/meminfo`.
    pub fn available_ram(&self) -> u64 {
        available_ram(self.read(["MemAvailable", "CmaFree"]))
    }
}

/// `MemAvailable` minus `CmaFree`, in bytes. The kernel cannot use CMA (memory set aside for contiguous
/// allocations) for its own data. On a small board, CMA may be most of the available memory.
pub fn available_ram([available, contiguous]: [u64; 2]) -> u64 {
    available.saturating_sub(contiguous)
}

/// The machine's memory in bytes, from `/proc/meminfo`.
#[derive(Clone, Copy, Debug, Default)]
pub struct MachineMemory {
    pub total: u64,
    /// The [`available_ram`].
    pub available: u64,
    /// Programs' anonymous memory, which could still be swapped out.
    pub anonymous: u64,
    pub free_swap: u64,
}

/// Reads [`MachineMemory`], and shares the latest reading between threads.
pub struct MemoryGauge {
    meminfo: ProcFile,
    latest: Mutex<Option<(Instant, MachineMemory)>>,
}

impl MemoryGauge {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            meminfo: ProcFile::open("/proc/meminfo")?,
            latest: Mutex::default(),
        })
    }

    /// Takes a new reading. All figures are 0 if the read fails.
    pub fn read(&self) -> MachineMemory {
        let [total, available, contiguous, active, inactive, free_swap] = self.meminfo.read([
            "MemTotal",
            "MemAvailable",
            "CmaFree",
            "Active(anon)",
            "Inactive(anon)",
            "SwapFree",
        ]);
        let memory = MachineMemory {
            total,
            available: available_ram([available, contiguous]),
            anonymous: active + inactive,
            free_swap,
        };
        *self.latest.lock().unpoisoned() = Some((Instant::now(), memory));
        memory
    }

    /// The latest reading if it is younger than `max_age`, and otherwise a new one.
    pub fn recent(&self, max_age: Duration) -> MachineMemory {
        let latest = *self.latest.lock().unpoisoned();
        let recent = latest.filter(|(taken, _)| taken.elapsed() < max_age);
        recent.map_or_else(|| self.read(), |(_, memory)| memory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_kept_for_contiguous_allocations_is_not_available() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let available = |text: &str| {
            std::fs::write(&file, text).unwrap();
            ProcFile::open(&file).unwrap().available_ram() >> 10
        };
        assert_eq!(
            available("MemAvailable:  300 kB\nCmaTotal: 256 kB\nCmaFree: 200 kB\n"),
            100
        );
        assert_eq!(available("MemAvailable:  300 kB\nCmaFree: 400 kB\n"), 0);
        assert_eq!(available("MemAvailable:  300 kB\n"), 300);
    }
}
