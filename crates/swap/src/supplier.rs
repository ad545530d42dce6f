//! The supplier process, which finds the memory that a swap device needs to restart its worker.
//!
//! Without a worker nothing is swapped out, and the kernel kills nobody while it sees free swap slots. So
//! whatever took the last free pages would keep a worker from starting for ever. Until a worker serves, the
//! supplier therefore frees ballast whenever real-time threads run short. If the ballast is gone and they
//! still get no memory for [`KILL_AFTER_WITHOUT_WORKER`], it starts the OOM killer.
//!
//! A system call that finds no free page never returns in that state. So the keeper cannot do this job, as
//! it may be stuck inside `fork`, and the supplier must make no call that allocates while there is no
//! worker.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use denseram_linux::event_fd::EventFd;
use denseram_linux::log;
use denseram_linux::memory::{KernelWords, SharedMemory};
use denseram_linux::process::{self, is_hung_up, is_readable};
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::ballast::{Ballast, POLL_INTERVAL};
use crate::oom::{self, SwapDevice};
use crate::scheduling::{SERVING_PRIORITY, SUPPORT_PRIORITY};
use crate::tuning::{BETWEEN_KILLS, KILL_AFTER_WITHOUT_WORKER};

/// The poll interval once the ballast is gone, when all that is left to do is to time a kill.
const SLOW_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// While a worker starts, one chunk of ballast is freed this often even if enough memory seems free. That
/// memory may be in a zone which the worker cannot use.
const TRICKLE_INTERVAL: Duration = Duration::from_millis(60);

/// The indices of the shared words: the latest order, the latest order that was carried out, and
/// [`Ballast::floor`].
const ORDERED: usize = 0;
const DONE: usize = 1;
const FLOOR: usize = 2;
/// An order's word has three flags: free ballast as needed, also free it on a timer, and allow a kill. The
/// bits from `SERIAL` upwards hold a serial number.
const SUPPLIES: u64 = 1;
const TRICKLES: u64 = 2;
const KILLS: u64 = 4;
const SERIAL: u64 = 8;

/// What the supplier should do until it gets the next order.
#[derive(Clone, Copy)]
pub enum SupplierOrder {
    /// Allocate and hold as much ballast as the next worker will need.
    Hold,
    /// Free ballast whenever real-time threads cannot get memory. The order counts as done once they can.
    MakeRoom(WhenExhausted),
    /// Like `MakeRoom`, but also free a chunk every [`TRICKLE_INTERVAL`], for a worker that starts or
    /// exits.
    Feed(WhenExhausted),
}

/// What the supplier does if the ballast is gone, and real-time threads still get no memory.
#[derive(Clone, Copy)]
pub enum WhenExhausted {
    /// Start the OOM killer, because the device holds pages that only this worker can serve.
    Kill = KILLS as isize,
    /// Let the start fail, because the device holds no data yet, or an older release can resume.
    GiveUp = 0,
}

/// The memory and the event that the keeper and the supplier share.
struct SupplierChannel {
    words: KernelWords,
    wake_up: EventFd,
}

/// The keeper's handle to its supplier.
pub struct Supplier {
    pub process: OwnedFd,
    channel: SupplierChannel,
    /// The supplier exits once both the keeper and the standby have closed this pipe.
    _lifeline: PipeWriter,
}

impl Supplier {
    /// Sends an order. This neither allocates nor waits.
    pub fn order(&self, order: SupplierOrder) {
        let bits = match order {
            SupplierOrder::Hold => 0,
            SupplierOrder::MakeRoom(last_resort) => SUPPLIES + last_resort as u64,
            SupplierOrder::Feed(last_resort) => SUPPLIES + TRICKLES + last_resort as u64,
        };
        let next = |last: u64| (last / SERIAL + 1) * SERIAL + bits;
        self.channel.words[ORDERED].update(SeqCst, SeqCst, next);
        self.channel.wake_up.wake();
    }

    /// Waits until the latest order is carried out, the supplier has died, or `stop` returns true.
    pub fn wait(&self, stop: impl Fn() -> bool) {
        let words = &self.channel.words;
        while words[DONE].load(SeqCst) != words[ORDERED].load(SeqCst)
            && !stop()
            && !is_readable(&self.process, Some(POLL_INTERVAL))
        {}
    }

    /// The free memory, in bytes, that a starting worker should wait for.
    pub fn floor(&self) -> u64 {
        self.channel.words[FLOOR].load(SeqCst)
    }
}

/// What a keeper creates before it forks a supplier. Each process then keeps its own end.
pub struct SupplierLink {
    channel: SupplierChannel,
    lifeline: (PipeReader, PipeWriter),
}

impl SupplierLink {
    pub fn new() -> io::Result<Self> {
        let channel = SupplierChannel {
            words: KernelWords::shared_with_children(FLOOR + 1)?,
            wake_up: EventFd::new()?,
        };
        // A new supplier holds no ballast until it is ordered to.
        channel.words[ORDERED].store(SERIAL + SUPPLIES, SeqCst);
        Ok(Self {
            channel,
            lifeline: io::pipe()?,
        })
    }

    /// In the keeper: makes the handle to the supplier that has been forked as `pid`.
    pub fn into_handle(self, pid: Pid) -> io::Result<Supplier> {
        Ok(Supplier {
            process: pidfd_open(pid, PidfdFlags::empty())?,
            channel: self.channel,
            _lifeline: self.lifeline.1,
        })
    }

    /// In the forked child: carries out orders until the keeper and the standby have both exited.
    pub fn run(self, device: &dyn SwapDevice, host: &dyn SupplierHost) {
        let Self {
            channel,
            lifeline: (lifeline, keepers_end),
        } = self;
        drop(keepers_end);
        SupplierProcess {
            device,
            host,
            channel,
            lifeline,
            ballast: Ballast::new(),
        }
        .run();
    }
}

/// The figures that the supplier exchanges with the device's other processes. No method may allocate.
pub trait SupplierHost {
    /// The bytes of ballast that the next worker will need.
    fn ballast_bytes(&self) -> u64;

    /// Publishes how much RAM the supplier holds, after the ballast has changed.
    fn report_memory(&self);
}

/// Faults in the pages of `segment` as carefully as the supplier takes ballast, so that the swap-outs which
/// free that memory can go on.
pub fn populate_gently(segment: &SharedMemory) -> io::Result<()> {
    Ballast::new().populate(segment)
}

/// The state of the supplier process.
struct SupplierProcess<'a> {
    device: &'a dyn SwapDevice,
    host: &'a dyn SupplierHost,
    channel: SupplierChannel,
    lifeline: PipeReader,
    ballast: Ballast,
}

impl SupplierProcess<'_> {
    fn run(&mut self) {
        let mut has_killed = false;
        while !is_hung_up(self.lifeline.as_fd()) {
            let order = self.channel.words[ORDERED].load(SeqCst);
            if order & SUPPLIES != 0 {
                has_killed |= self.supply(order);
                continue;
            }
            // Log a kill only now that a worker serves, because logging allocates.
            if std::mem::take(&mut has_killed) {
                let why = "there was no memory to restart the worker in";
                log(
                    self.device.name(),
                    format_args!("{why}; started the OOM killer"),
                );
            }
            self.hold(order);
        }
    }

    fn hold(&mut self, order: u64) {
        let bytes = self.host.ballast_bytes();
        let (channel, lifeline) = (&self.channel, &self.lifeline);
        process::set_real_time(SUPPORT_PRIORITY);
        self.ballast.resize(bytes, || {
            channel.is_superseded(order, lifeline, Some(Duration::ZERO))
        });
        // A worker that is short of memory spins. Run above its priority, so that we still get the CPU.
        process::set_real_time(SERVING_PRIORITY + 1);
        self.host.report_memory();
        self.report_done(order);
        while !channel.is_superseded(order, lifeline, None) {}
    }

    /// Frees ballast until the next order arrives. True if it has started the OOM killer.
    fn supply(&mut self, order: u64) -> bool {
        let may_kill = order & KILLS != 0 && self.device.may_kill();
        // Count down by poll intervals and not by the clock, so that a suspend does not count as waiting.
        let mut until_kill = KILL_AFTER_WITHOUT_WORKER;
        let (mut trickled, mut has_killed) = (Instant::now(), false);
        process::set_real_time(SERVING_PRIORITY + 1);
        loop {
            self.ballast.drop_as_needed();
            if order & TRICKLES != 0 && trickled.elapsed() >= TRICKLE_INTERVAL {
                self.ballast.drop_chunk();
                trickled = Instant::now();
            }
            let pause = match self.ballast.is_empty() {
                true => SLOW_POLL_INTERVAL,
                false => POLL_INTERVAL,
            };
            if !(may_kill && self.ballast.is_exhausted()) {
                until_kill = KILL_AFTER_WITHOUT_WORKER;
                self.report_done(order);
            } else if until_kill.is_zero() {
                has_killed |= oom::start_killer(self.device);
                until_kill = BETWEEN_KILLS;
            }
            if self
                .channel
                .is_superseded(order, &self.lifeline, Some(pause))
            {
                return has_killed;
            }
            until_kill = until_kill.saturating_sub(pause);
        }
    }

    fn report_done(&self, order: u64) {
        self.channel.words[FLOOR].store(self.ballast.floor(), SeqCst);
        self.channel.words[DONE].store(order, SeqCst);
    }
}

impl SupplierChannel {
    /// Waits up to `limit`. True if a newer order has replaced `order`, or both the keeper and the standby
    /// have exited.
    fn is_superseded(&self, order: u64, lifeline: &PipeReader, limit: Option<Duration>) -> bool {
        let is_replaced = || self.words[ORDERED].load(SeqCst) != order;
        let lifeline = lifeline.as_fd();
        is_replaced()
            || self.wake_up.wait(Some((lifeline, PollFlags::HUP)), limit)
                && (is_replaced() || is_hung_up(lifeline))
    }
}
