//! The orders that a keeper gives its supplier, and the shared memory that carries them.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use denseram_linux::event_fd::EventFd;
use denseram_linux::memory::KernelWords;

/// The indices of the shared words: the latest order, the latest order that was carried out, and the floor.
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
    /// Like `MakeRoom`, but also free ballast at a steady rate, for a worker that starts or exits.
    Feed(WhenExhausted),
}

/// What the supplier does if real-time threads get no memory, and it cannot free any ballast.
#[derive(Clone, Copy)]
pub enum WhenExhausted {
    /// Start the OOM killer, because the device holds pages that only this worker can serve.
    Kill = KILLS as isize,
    /// Start no kill, because the device holds no data yet, or the older release's supplier decides.
    GiveUp = 0,
}

/// An order with its serial number, so that it differs from every earlier order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct NumberedOrder(u64);

impl NumberedOrder {
    pub fn supplies(self) -> bool {
        self.0 & SUPPLIES != 0
    }

    pub fn trickles(self) -> bool {
        self.0 & TRICKLES != 0
    }

    pub fn kills(self) -> bool {
        self.0 & KILLS != 0
    }

    fn followed_by(self, order: SupplierOrder) -> Self {
        let flags = match order {
            SupplierOrder::Hold => 0,
            SupplierOrder::MakeRoom(last_resort) => SUPPLIES + last_resort as u64,
            SupplierOrder::Feed(last_resort) => SUPPLIES + TRICKLES + last_resort as u64,
        };
        Self((self.0 / SERIAL + 1) * SERIAL + flags)
    }
}

/// The memory and the events that the keeper and the supplier share. No method but `new` allocates or waits.
pub(super) struct Orders {
    words: KernelWords,
    /// Each new order signals both events, one for each of the supplier's threads.
    pub wakes_supplier: EventFd,
    pub wakes_timer: EventFd,
}

impl Orders {
    pub fn new() -> io::Result<Self> {
        let orders = Self {
            words: KernelWords::shared_with_children(FLOOR + 1)?,
            wakes_supplier: EventFd::new()?,
            wakes_timer: EventFd::new()?,
        };
        // A new supplier holds no ballast until it is ordered to.
        orders.give(SupplierOrder::MakeRoom(WhenExhausted::GiveUp));
        Ok(orders)
    }

    pub fn latest(&self) -> NumberedOrder {
        NumberedOrder(self.words[ORDERED].load(SeqCst))
    }

    pub fn give(&self, order: SupplierOrder) {
        while !self.replace(self.latest(), order) {}
    }

    /// Gives `order` only if `last` is still the latest order. True if it was.
    pub fn replace(&self, last: NumberedOrder, order: SupplierOrder) -> bool {
        let next = last.followed_by(order);
        let outcome = self.words[ORDERED].compare_exchange(last.0, next.0, SeqCst, SeqCst);
        self.wakes_supplier.wake();
        self.wakes_timer.wake();
        outcome.is_ok()
    }

    /// `floor` is the free memory, in bytes, that a starting worker should wait for.
    pub fn report_done(&self, order: NumberedOrder, floor: u64) {
        self.words[FLOOR].store(floor, SeqCst);
        self.words[DONE].store(order.0, SeqCst);
    }

    pub fn is_done(&self) -> bool {
        self.words[DONE].load(SeqCst) == self.latest().0
    }

    pub fn floor(&self) -> u64 {
        self.words[FLOOR].load(SeqCst)
    }
}
