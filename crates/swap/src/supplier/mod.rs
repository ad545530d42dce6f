//! The supplier process, which finds the memory that a swap device needs to restart its worker.
//!
//! Without a worker nothing is swapped out, and the kernel kills nobody while it sees free swap slots. So
//! whatever took the last free pages would keep a worker from starting for ever. Until a worker serves, the
//! supplier's main thread therefore frees ballast whenever real-time threads run short. If they still get no
//! memory, a second thread starts the OOM killer.
//!
//! The keeper cannot do either job, because it may be stuck inside `fork`.

mod ballast;
mod host;
mod kill_timer;
mod main_thread;
mod orders;

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use denseram_linux::memory::SharedMemory;
use denseram_linux::process::{self, is_readable};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use self::ballast::{Ballast, POLL_INTERVAL};
pub use self::host::SupplierHost;
use self::kill_timer::KillTimer;
use self::main_thread::MainThread;
use self::orders::Orders;
pub use self::orders::{SupplierOrder, WhenExhausted};
use crate::oom::SwapDevice;

/// The keeper's handle to its supplier.
pub struct Supplier {
    pub process: OwnedFd,
    orders: Orders,
    /// The supplier exits once both the keeper and the standby have closed this pipe.
    _lifeline: PipeWriter,
}

impl Supplier {
    /// Sends an order. This neither allocates nor waits.
    pub fn order(&self, order: SupplierOrder) {
        self.orders.give(order);
    }

    /// Waits until the latest order is carried out, the supplier has died, or `stop` returns true.
    pub fn wait(&self, stop: impl Fn() -> bool) {
        while !self.orders.is_done() && !stop() && !is_readable(&self.process, Some(POLL_INTERVAL))
        {
        }
    }

    /// The free memory, in bytes, that a starting worker should wait for.
    pub fn floor(&self) -> u64 {
        self.orders.floor()
    }
}

/// What a keeper creates before it forks a supplier. Each process then keeps its own end.
pub struct SupplierLink {
    orders: Orders,
    lifeline: (PipeReader, PipeWriter),
}

impl SupplierLink {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            orders: Orders::new()?,
            lifeline: io::pipe()?,
        })
    }

    /// In the keeper: makes the handle to the supplier that has been forked as `pid`.
    pub fn into_handle(self, pid: Pid) -> io::Result<Supplier> {
        Ok(Supplier {
            process: pidfd_open(pid, PidfdFlags::empty())?,
            orders: self.orders,
            _lifeline: self.lifeline.1,
        })
    }

    /// In the forked child: carries out orders until the keeper and the standby have both exited.
    pub fn run(self, device: Arc<dyn SwapDevice>, host: Arc<dyn SupplierHost>) -> io::Result<()> {
        let (lifeline, keepers_end) = self.lifeline;
        drop(keepers_end);
        let orders = Arc::new(self.orders);
        let timer = Arc::new(KillTimer::new(device.clone(), host.clone(), orders.clone()));
        let running = timer.clone();
        process::start_thread("kill-timer", move || running.run())?;
        MainThread {
            device: &*device,
            host: &*host,
            orders: &orders,
            timer: &timer,
            lifeline,
        }
        .run();
        Ok(())
    }
}

/// Faults in the pages of `segment` as carefully as the supplier takes ballast, so that the swap-outs which
/// free that memory can go on.
pub fn populate_gently(segment: &SharedMemory) -> io::Result<()> {
    Ballast::new().populate(segment)
}
