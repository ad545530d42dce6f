//! Everything that a keeper holds. A standby is a forked copy, and so holds the same.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use denseram_linux::memory::SharedMemory;
use denseram_linux::process;
use denseram_swap::boost::Boost;
use denseram_swap::supplier::{Supplier, SupplierOrder};

use super::own_memory::OwnMemory;
use super::signals::KeeperSignals;
use crate::daemon::commands::Commands;
use crate::daemon::memory_plan::MemoryPlan;
use crate::daemon::record::Record;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::daemon::swap_device::ProtectedDevice;

/// The pause after a fork or a `poll` has failed.
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct Keeper {
    pub record: Record,
    pub state: SharedState,
    pub own_pid: u64,
    pub own_pidfd: OwnedFd,
    pub own_memory: OwnMemory,
    /// The keeper's command line, which a standby restores when it becomes the keeper.
    pub command_line: Vec<u8>,
    pub signals: KeeperSignals,
    pub commands: Commands,
    /// A pidfd of the standby process.
    pub standby: Option<OwnedFd>,
    /// Swap only.
    pub swap_device: Option<Arc<ProtectedDevice>>,
    /// Swap only.
    pub supplier: Option<Supplier>,
    /// Swap only.
    pub boost: Option<Boost>,
    /// Swap only: the shared memory for a worker's buffers and codec contexts, which the keeper never
    /// touches. It outlives each worker; otherwise the ballast would have to hold the same amount again.
    pub scratch: Option<Arc<SharedMemory>>,
    /// The front end's request journal, if it has one. The keeper holds it, but never touches it.
    pub journal: Option<Arc<SharedMemory>>,
    /// The plan from which `scratch` was sized. Workers must follow it, even if settings have changed
    /// since.
    pub plan: MemoryPlan,
    /// Prevents hibernation while the device is in use as swap.
    pub hibernation_ban: Option<OwnedFd>,
    /// True if an upgrade started this keeper, and that upgrade is not yet complete.
    pub is_successor: bool,
    /// During an upgrade: a pidfd of the old keeper, which resumes if this keeper cannot start a worker.
    pub predecessor: Option<OwnedFd>,
    /// True if this process was the standby, and has not yet finished taking over.
    pub has_taken_over: bool,
}

impl Keeper {
    pub(super) fn order(&self, order: SupplierOrder) {
        self.supplier
            .iter()
            .for_each(|supplier| supplier.order(order));
    }

    pub(super) fn order_and_wait(&self, order: SupplierOrder, stop: impl Fn() -> bool) {
        self.order(order);
        self.supplier
            .iter()
            .for_each(|supplier| supplier.wait(&stop));
    }

    /// The front end's descriptor, if it is of a kind that the kernel's driver may drop.
    pub(super) fn droppable_frontend_fd(&self) -> Option<BorrowedFd<'static>> {
        let may_lose = self.record.route.frontend().may_lose_fd();
        process::inherited(self.record.fds.front)
            .ok()
            .filter(|_| may_lose)
    }

    /// Opens a pidfd of the process whose id is in the field `process`.
    pub(super) fn watch(&self, process: StateField) -> Option<OwnedFd> {
        process::watch(self.state.get(process))
    }

    pub(super) fn note_own_memory(&self) {
        let scratch = self.scratch.as_ref().map_or(0, |it| it.length() as u64);
        self.state
            .set(StateField::KeeperBytes, self.own_memory.bytes() + scratch);
    }
}
