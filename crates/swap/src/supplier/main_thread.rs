//! The supplier's main thread, which takes and frees the ballast as it is ordered to.

use std::io::PipeReader;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use denseram_linux::log;
use denseram_linux::process::{self, is_hung_up};
use rustix::event::PollFlags;

use super::ballast::{Ballast, POLL_INTERVAL};
use super::host::SupplierHost;
use super::kill_timer::KillTimer;
use super::orders::{NumberedOrder, Orders};
use crate::oom::SwapDevice;
use crate::scheduling::{SUPPLYING_PRIORITY, SUPPORT_PRIORITY};

/// The poll interval once the ballast is gone, when all that is left to do is to see whether memory returns.
const SLOW_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// While a worker starts, one chunk of ballast is freed this often even if enough memory seems free. That
/// memory may be in a zone which the worker cannot use.
const TRICKLE_INTERVAL: Duration = Duration::from_millis(60);

pub(super) struct MainThread<'a> {
    pub device: &'a dyn SwapDevice,
    pub host: &'a dyn SupplierHost,
    pub orders: &'a Orders,
    pub timer: &'a KillTimer,
    pub lifeline: PipeReader,
}

impl MainThread<'_> {
    /// Carries out orders until the keeper and the standby have both exited.
    pub fn run(&self) {
        let mut ballast = Ballast::new();
        process::set_real_time(SUPPLYING_PRIORITY);
        while !is_hung_up(self.lifeline.as_fd()) {
            match self.orders.latest() {
                order if order.supplies() => self.supply(order, &mut ballast),
                order => self.hold(order, &mut ballast),
            }
        }
    }

    fn hold(&self, order: NumberedOrder, ballast: &mut Ballast) {
        self.timer.watch_worker();
        // Log a kill only now that a worker serves, because logging allocates.
        if self.timer.take_kill() {
            let why = "there was no memory to restart the worker in";
            log(
                self.device.name(),
                format_args!("{why}; started the OOM killer"),
            );
        }
        process::set_real_time(SUPPORT_PRIORITY);
        ballast.resize(self.host.ballast_bytes(), || {
            self.is_superseded(order, Some(Duration::ZERO))
        });
        process::set_real_time(SUPPLYING_PRIORITY);
        self.host.report_memory();
        self.orders.report_done(order, ballast.floor());
        while !self.is_superseded(order, None) {}
    }

    /// Frees ballast until the next order arrives.
    fn supply(&self, order: NumberedOrder, ballast: &mut Ballast) {
        let may_kill = order.kills() && self.device.may_kill();
        let mut trickled = Instant::now();
        loop {
            ballast.drop_as_needed();
            if order.trickles() && trickled.elapsed() >= TRICKLE_INTERVAL {
                ballast.drop_chunk();
                trickled = Instant::now();
            }
            if !(may_kill && ballast.is_exhausted()) {
                self.timer.note_memory();
                self.orders.report_done(order, ballast.floor());
            }
            let pause = match ballast.is_empty() {
                true => SLOW_POLL_INTERVAL,
                false => POLL_INTERVAL,
            };
            if self.is_superseded(order, Some(pause)) {
                return;
            }
        }
    }

    /// Waits up to `limit`. True if a newer order has replaced `order`, or both the keeper and the standby
    /// have exited.
    fn is_superseded(&self, order: NumberedOrder, limit: Option<Duration>) -> bool {
        let is_replaced = || self.orders.latest() != order;
        let (lifeline, wake_up) = (self.lifeline.as_fd(), &self.orders.wakes_supplier);
        is_replaced()
            || wake_up.wait(Some((lifeline, PollFlags::HUP)), limit)
                && (is_replaced() || is_hung_up(lifeline))
    }
}
