//! Measures the RAM that a keeper, standby or supplier holds.

use denseram_linux::meminfo::ProcFile;

/// The `/proc` files that show how much RAM this process holds and does not share. They stay open, so that
/// reading them allocates nothing.
pub struct OwnMemory([Option<ProcFile>; 2]);

impl OwnMemory {
    pub fn open() -> Self {
        Self(["/proc/self/smaps_rollup", "/proc/self/status"].map(|path| ProcFile::open(path).ok()))
    }

    pub fn bytes(&self) -> u64 {
        let [Some(mappings), Some(status)] = &self.0 else {
            return 0;
        };
        let ([unshared], [anonymous, tables]) = (
            mappings.read(["Private_Dirty"]),
            status.read(["RssAnon", "VmPTE"]),
        );
        unshared.min(anonymous) + tables
    }
}
