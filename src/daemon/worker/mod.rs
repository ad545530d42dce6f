//! The worker: opens the store, serves it, and looks after it.
//!
//! On a swap device everything is set up before the first request. After that nothing in this
//! process changes its address space (which would stall the I/O threads behind a thread that
//! waits in reclaim), and the threads that requests depend on never allocate.

mod chores;
mod control;
mod flash_io;
mod front;
mod gauge;
mod limit;
mod orders;
mod pressure;
mod report;
mod scheduling;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Context;

pub use self::control::Worker;
use self::flash_io::FlashIo;
use self::front::Front;
use self::gauge::Gauge;
use self::limit::Limit;
use self::orders::Orders;
use self::pressure::Pressure;
use self::scheduling::Scheduler;
pub use self::scheduling::{SERVING, SUPPORTING};
use super::board::{Board, Note};
use super::probe::Bitmap;
use super::record::Record;
use crate::serve::{Activity, Export, Meter};
use crate::store::{Hosting, Marks, Store};
use crate::sys::bell::Bell;
use crate::sys::{memory, pace, process};

/// Room for the control thread's messages and for starting processes.
const HEAP_BYTES: usize = 192 << 10;

/// What the worker's threads share.
struct Device {
    record: Record,
    board: Board,
    store: Store,
    meter: Arc<Meter>,
    activity: Arc<Activity>,
    scheduler: Scheduler,
    limit: Limit,
    gauge: Gauge,
    pressure: Pressure,
    orders: Orders,
    /// Rings for the thread that trains dictionaries.
    training: Bell,
}

impl Device {
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) + Send + 'static,
    ) -> anyhow::Result<()> {
        let device = self.clone();
        process::start_thread(name, move || work(&device))?;
        Ok(())
    }
}

/// Starts serving, as worker `number`. `keeper` is a pidfd.
pub fn start(
    record: &Record,
    board: &Board,
    keeper: OwnedFd,
    number: u64,
) -> anyhow::Result<Worker> {
    if record.is_swap() {
        pace::wait();
        memory::lock_process(board.0.segment()).context("cannot lock the worker in RAM")?;
        pace::wait();
        memory::settle_heap(2 * HEAP_BYTES);
    }
    let flash_io = FlashIo::new();
    let store = open_store(record, board, &flash_io).context("cannot open the store")?;
    let device = Arc::new(Device {
        activity: Arc::new(Activity::new()?),
        scheduler: Scheduler::new(record.is_swap()),
        limit: Limit::default(),
        gauge: Gauge::new()?,
        pressure: Pressure::default(),
        orders: Orders::default(),
        meter: Arc::default(),
        training: Bell::default(),
        record: record.clone(),
        board: board.clone(),
        store,
    });
    device.gauge.update(&device);
    device.scheduler.set_priority(SUPPORTING);
    scheduling::start(&device)?;
    if device.store.has_flash() {
        device.spawn("flash-io", move |device| {
            // Writing to flash makes the kernel allocate, just when its memory is shortest.
            device.scheduler.set_priority(SUPPORTING);
            flash_io.serve()
        })?;
    }
    let chores = chores::start(&device)?;
    pressure::start(&device)?;
    let desk = control::Desk::new(&device, keeper)?;

    let export = Export {
        store: device.store.clone(),
        meter: device.meter.clone(),
        host: device.clone(),
        activity: device.activity.clone(),
    };
    let interrupted = board.get(Note::LastServed) + 1 != number;
    let front = Front::start(&device, export, interrupted, || {
        if record.is_swap() {
            pace::end();
            memory::settle_heap(HEAP_BYTES);
            board.set(Note::WorkerBytes, device.gauge.anonymous_bytes());
        }
    })?;
    board.set(Note::LastServed, number);
    board.count(Note::WorkersServed);
    // Until now the keeper's ballast was for this start, not for the reserve.
    chores.begin();
    Ok(desk.open(device, front))
}

fn open_store(record: &Record, board: &Board, flash_io: &Arc<FlashIo>) -> std::io::Result<Store> {
    let backing = record
        .fds
        .backing
        .map(|fd| process::inherited(fd)?.try_clone_to_owned().map(File::from));
    let marks = record
        .fds
        .probe
        .map(|[array, _]| Bitmap::map(process::inherited(array)?, board.0.size()));
    let marks = marks
        .transpose()?
        .map(|bitmap| Box::new(bitmap) as Box<dyn Marks>);
    Store::open(
        &board.0,
        Hosting {
            reserve: record.reserve_bytes,
            backing: backing.transpose()?,
            executor: Some(flash_io.clone()),
            marks,
        },
    )
}
