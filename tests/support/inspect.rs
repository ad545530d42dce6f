//! Looks into a running device: its tiers, its warnings and its RAM.

use std::fs;

use super::sandbox::{Device, Sandbox};

impl Sandbox {
    /// Looks up a device that `Sandbox::create` did not create.
    #[track_caller]
    pub fn device(&self, name: &str) -> Device<'_> {
        let address = self.run(&["list", name, "--noheadings", "--raw", "--output", "DEVICE"]);
        Device {
            sandbox: self,
            name: name.into(),
            address,
        }
    }
}

impl Device<'_> {
    /// The pages in one tier.
    #[track_caller]
    pub fn pages(&self, tier: &str) -> u64 {
        self.status()["tiers"][tier]["pages"].as_u64().unwrap()
    }

    /// Whether `status` has a warning with these words.
    pub fn warns(&self, words: &str) -> bool {
        self.status()["warnings"].to_string().contains(words)
    }

    /// The bytes of RAM that the kernel counts for the device's region and processes. Other tests do not
    /// affect this count.
    pub fn kernel_bytes(&self) -> u64 {
        let figure = |pid, file, name: &str| {
            let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
            let line = text
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap();
            line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
        };
        let own = |pid| figure(pid, "smaps_rollup", "Pss_Anon:") + figure(pid, "status", "VmPTE:");
        let region = self.region();
        let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap();
        let segment = segments
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .find(|fields| fields[1] == region)
            .unwrap();
        segment[14].parse::<u64>().unwrap()
            + own(self.figure("worker_pid"))
            + own(self.figure("keeper_pid"))
            + own(self.figure("standby_pid"))
    }
}
