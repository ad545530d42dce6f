//! Tells the swap crate about the device that it protects.

use std::os::fd::{BorrowedFd, RawFd};

use denseram_linux::process;
use denseram_swap::oom::SwapDevice;

use super::record::Record;
use super::shared_state::{SharedState, StateField};

pub struct ProtectedDevice {
    name: String,
    state: SharedState,
    kills: bool,
    /// True for a bare device on which someone has written a swap header.
    is_swap_by_hand: bool,
    sysrq: Option<RawFd>,
}

impl ProtectedDevice {
    pub fn new(record: &Record, state: &SharedState) -> Self {
        Self {
            name: record.name.clone(),
            state: state.clone(),
            kills: record.kills(),
            is_swap_by_hand: record.swap.is_expected,
            sysrq: record.fds.sysrq,
        }
    }

    /// False for a bare device that is not yet in `/proc/swaps`. Until swap-outs depend on such a device, it
    /// must not change kernel settings or kill programs.
    pub fn is_swapped_on(&self) -> bool {
        !self.is_swap_by_hand || self.state.is_set(StateField::IsSwappedOn)
    }
}

impl SwapDevice for ProtectedDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn may_kill(&self) -> bool {
        self.kills && self.is_swapped_on()
    }

    fn sysrq_trigger(&self) -> Option<BorrowedFd<'_>> {
        process::inherited(self.sysrq?).ok()
    }

    fn count_kill(&self) {
        self.state.count(StateField::OomKills);
    }
}
