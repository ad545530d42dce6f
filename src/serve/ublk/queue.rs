//! One queue's thread. It never waits for anything but the kernel's next request.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::serve::{Activity, Lane, Port, REST_AFTER};
use crate::store::Error;
use crate::sys::doorbell::Doorbell;
use crate::sys::ublk::{Buffers, Event, Operation, Queue, Request};
use crate::sys::{Unpoisoned, process};

/// The deepest queue that any release may make, since any later one must be able to serve it.
const MOST_TAGS: u16 = u64::BITS as u16;

/// A wait in the ring shows as iowait, so a thread that has been idle this long sleeps outside it.
/// It is longer than a timer tick, so that arming the timeout reprograms no hardware.
const WAIT_IN_RING: Duration = Duration::from_millis(5);

/// Only a queue's own thread may answer, so the slow lane leaves its results here.
struct Tray {
    buffers: Buffers,
    results: [AtomicI32; MOST_TAGS as usize],
    /// A bit for each tag with a result.
    ready: AtomicU64,
    bell: Doorbell,
}

/// A request on the slow lane.
pub struct Job(Request, Arc<Tray>);

impl Job {
    pub fn run(self, port: &mut Port) {
        let Self(request, tray) = self;
        let result = result_code(request, execute(request, &tray.buffers, port));
        tray.results[usize::from(request.tag)].store(result, SeqCst);
        tray.ready.fetch_or(1 << request.tag, SeqCst);
        tray.bell.ring();
    }
}

fn execute(request: Request, buffers: &Buffers, port: &mut Port) -> Result<(), Error> {
    let mut buffer = buffers[usize::from(request.tag)].lock().unpoisoned();
    let data = buffer
        .get_mut(..request.length as usize)
        .ok_or(Error::OutOfRange);
    match request.operation {
        Operation::Read => port.read(request.offset, data?),
        Operation::Write => port.write(request.offset, data?),
        Operation::Clear => port.discard(request.offset, request.length),
        Operation::Flush => Ok(()),
        Operation::Unknown => Err(Error::OutOfRange),
    }
}

fn result_code(request: Request, result: Result<(), Error>) -> i32 {
    result.map_or_else(
        |error| -error.errno().raw_os_error(),
        |()| request.length as i32,
    )
}

pub struct Worker {
    queue: Queue,
    tray: Arc<Tray>,
}

impl Worker {
    pub fn new(mut queue: Queue, activity: &Activity) -> io::Result<Self> {
        activity.watch(queue.arrivals())?;
        let tray = Arc::new(Tray {
            buffers: queue.buffers().clone(),
            results: std::array::from_fn(|_| 0.into()),
            ready: 0.into(),
            bell: Doorbell::new()?,
        });
        queue.watch(tray.bell.as_fd());
        Ok(Self { queue, tray })
    }

    /// Serves until the driver ends the queue or the ring fails. Either ends the process: a device
    /// with one dead queue would hang, while a dead worker is replaced.
    pub fn serve(
        mut self,
        mut port: Port,
        lane: &Lane<Job>,
        activity: &Activity,
        rests: bool,
    ) -> ! {
        let Self { queue, tray } = &mut self;
        let mut on_lane = 0_u64;
        activity.set_awake(true);
        while let Ok(busy) = queue.wait(WAIT_IN_RING) {
            if !busy && on_lane != 0 {
                let _ = queue.sleep(None);
            } else if !busy {
                activity.set_awake(false);
                if let Ok(false) = queue.sleep(rests.then_some(REST_AFTER)) {
                    port.rest();
                    tray.buffers
                        .iter()
                        .for_each(|buffer| buffer.lock().unpoisoned().release());
                    let _ = queue.sleep(None);
                }
                activity.set_awake(true);
            }
            while let Some(event) = queue.next_event(tray.bell.as_fd()) {
                match event {
                    Event::Request(request) => match execute(request, &tray.buffers, &mut port) {
                        Err(Error::WouldBlock) => {
                            on_lane |= 1 << request.tag;
                            let job = Job(request, tray.clone());
                            if request.operation == Operation::Read {
                                lane.read(job)
                            } else {
                                lane.change(job)
                            }
                        }
                        result => queue.answer(request.tag, result_code(request, result)),
                    },
                    Event::WakeUp => {
                        let ready = tray.ready.swap(0, SeqCst);
                        on_lane &= !ready;
                        for tag in (0..MOST_TAGS).filter(|tag| ready >> tag & 1 != 0) {
                            queue.answer(tag, tray.results[usize::from(tag)].load(SeqCst));
                        }
                    }
                    Event::Ended => process::exit(1),
                }
            }
        }
        process::exit(1)
    }
}
