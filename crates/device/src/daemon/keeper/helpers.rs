//! Starts and replaces the keeper's helper processes: the standby, and on swap the supplier.

use std::sync::Arc;

use denseram_linux::log;
use denseram_linux::process::{self, has_ended};
use denseram_swap::sizing;
use denseram_swap::supplier::{Supplier, SupplierHost, SupplierLink, SupplierOrder};
use rustix::process::{Signal, pidfd_send_signal};

use super::own_memory::OwnMemory;
use super::standby::Forked;
use super::state::{Keeper, RETRY_PAUSE};
use crate::daemon::apart;
use crate::daemon::shared_state::{SharedState, StateField};
use crate::daemon::swap_device::ProtectedDevice;

impl Keeper {
    pub(super) fn lacks_helper(&self) -> bool {
        self.standby.is_none() || self.swap_device.is_some() && self.supplier.is_none()
    }

    /// Replaces a standby or supplier that has exited, and orders the ballast to be refilled. A worker must
    /// be serving.
    ///
    /// Returns `None` in the keeper. In a newly forked standby, it returns `Some` once that has taken over.
    pub(super) fn restart_helpers(&mut self) -> Option<Forked> {
        self.restart_supplier();
        self.order(SupplierOrder::Hold);
        let mut forked = None;
        if self.standby.as_ref().is_none_or(has_ended) {
            self.standby = None;
            match self.fork_standby() {
                Ok(Forked::Keeper(standby)) => self.standby = Some(standby),
                Ok(standby) => forked = Some(standby),
                Err(error) => self.log_failed_fork("standby", &error),
            }
        }
        // A keeper that has just taken over keeps the name "dense-standby" until it has a standby of its
        // own, so that another `pkill denseram` misses it.
        if forked.is_none() && self.standby.is_some() {
            self.finish_takeover();
        }
        self.note_own_memory();
        forked
    }

    pub(super) fn restart_supplier(&mut self) {
        let has_supplier = (self.supplier.as_ref()).is_some_and(|it| !has_ended(&it.process));
        let Some(device) = self.swap_device.clone().filter(|_| !has_supplier) else {
            return;
        };
        // The standby is connected only to the old supplier, so it must be replaced too.
        if let Some(standby) = self.standby.take() {
            let _ = pidfd_send_signal(standby, Signal::KILL);
        }
        self.supplier = None;
        match self.fork_supplier(device) {
            Ok(supplier) => self.supplier = Some(supplier),
            Err(error) => self.log_failed_fork("supplier", &error),
        }
    }

    /// Forks a supplier, which holds no ballast until it is ordered to.
    fn fork_supplier(&mut self, device: Arc<ProtectedDevice>) -> anyhow::Result<Supplier> {
        let link = SupplierLink::new()?;
        let Some(pid) = self.fork()? else {
            process::exit_after(|| {
                apart::rename(c"dense-supplier", &self.record.name);
                apart::leave_own_cgroup();
                let outcome = self.lock_in_ram().and_then(|()| {
                    let figures = SupplierFigures {
                        state: self.state.clone(),
                        own_memory: OwnMemory::open(),
                    };
                    Ok(link.run(device, Arc::new(figures))?)
                });
                if let Err(error) = outcome {
                    self.log_failed_fork("supplier", &error);
                }
            })
        };
        Ok(link.into_handle(pid)?)
    }

    fn log_failed_fork(&self, role: &str, error: &anyhow::Error) {
        log(
            &self.record.name,
            format_args!("cannot start a {role}: {error:#}"),
        );
        std::thread::sleep(RETRY_PAUSE);
    }
}

struct SupplierFigures {
    state: SharedState,
    own_memory: OwnMemory,
}

impl SupplierHost for SupplierFigures {
    fn ballast_bytes(&self) -> u64 {
        sizing::ballast_for(
            self.state.get(StateField::WorkerBytes),
            self.state.0.mapped_bytes(),
        )
    }

    fn report_memory(&self) {
        self.state
            .set(StateField::SupplierBytes, self.own_memory.bytes());
    }

    fn worker_pid(&self) -> u64 {
        self.state.get(StateField::WorkerPid)
    }
}
