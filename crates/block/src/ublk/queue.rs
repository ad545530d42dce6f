//! The thread that serves one ublk queue. It blocks only to wait for the kernel's next request.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use denseram_linux::event_fd::EventFd;
use denseram_linux::ublk::{self, Io, UblkEvent, UblkQueue, ublksrv_ctrl_dev_info};
use denseram_linux::{Unpoisoned, process};
use denseram_store::Error;

use crate::activity::Activity;
use crate::blocking::{BlockingQueue, Completion};
use crate::context::{IoContext, RELEASE_AFTER};
use crate::request::{BlockOperation, BlockRequest};

/// After this long without a request, the thread sleeps outside the io_uring, because a wait inside counts as
/// iowait. This is longer than a timer tick, so setting the timeout does not reprogram the hardware timer.
const WAIT_IN_RING: Duration = Duration::from_millis(5);

/// Results from the blocking queue. They are left here because ublk lets only a queue's own thread reply.
struct Finished {
    results: Mutex<Vec<(Io, Result<(), Error>)>>,
    wake_up: Arc<EventFd>,
}

pub struct DeferredUblkRequest(Io, Arc<Finished>);

impl Completion for DeferredUblkRequest {
    fn payload(&mut self) -> &mut [u8] {
        &mut self.0.buffer
    }

    fn complete(self, _: BlockRequest, result: Result<(), Error>) {
        let Self(io, finished) = self;
        finished.results.lock().unpoisoned().push((io, result));
        finished.wake_up.wake();
    }
}

/// Converts a ublk request. `None` for a flush, which needs no work.
fn parse(io: &Io) -> Result<Option<BlockRequest>, Error> {
    let operation = match io.op {
        ublk::UBLK_IO_OP_READ => BlockOperation::Read,
        ublk::UBLK_IO_OP_WRITE => BlockOperation::Write,
        ublk::UBLK_IO_OP_DISCARD | ublk::UBLK_IO_OP_WRITE_ZEROES => BlockOperation::Discard,
        ublk::UBLK_IO_OP_FLUSH => return Ok(None),
        _ => return Err(Error::OutOfRange),
    };
    Ok(Some(BlockRequest {
        operation,
        offset: io.offset,
        length: io.length,
    }))
}

pub struct QueueThread {
    queue: UblkQueue,
    finished: Arc<Finished>,
    /// How many requests are on the blocking queue.
    deferred: usize,
    activity: Arc<Activity>,
}

impl QueueThread {
    pub fn open(
        device: Arc<OwnedFd>,
        q_id: u16,
        info: &ublksrv_ctrl_dev_info,
        activity: Arc<Activity>,
    ) -> io::Result<Self> {
        let wake_up = Arc::new(EventFd::new()?);
        let queue = UblkQueue::open(device, q_id, info, wake_up.clone())?;
        activity.watch(queue.arrivals())?;
        let results = Mutex::new(Vec::with_capacity(info.queue_depth.into()));
        Ok(Self {
            queue,
            finished: Arc::new(Finished { results, wake_up }),
            deferred: 0,
            activity,
        })
    }

    /// Serves until the driver ends the queue or the ring fails, and then ends the whole process. A device
    /// with one dead queue would hang, whereas the keeper replaces a dead worker.
    pub fn serve(
        mut self,
        mut context: IoContext,
        blocking: &BlockingQueue<DeferredUblkRequest>,
        is_locked: bool,
    ) -> ! {
        self.activity.set_awake(true);
        while let Ok(busy) = self.queue.wait(WAIT_IN_RING) {
            if !busy {
                self.sleep(&mut context, is_locked);
            }
            while let Some(event) = self.queue.next_event() {
                match event {
                    UblkEvent::Io(io) => self.handle(io, &mut context, blocking),
                    UblkEvent::WakeUp => self.complete_deferred(),
                    UblkEvent::Ended => process::exit(1),
                }
            }
        }
        process::exit(1)
    }

    fn handle(
        &mut self,
        mut io: Io,
        context: &mut IoContext,
        blocking: &BlockingQueue<DeferredUblkRequest>,
    ) {
        let request = match parse(&io) {
            Ok(Some(request)) => request,
            other => return self.complete(io, other.map(drop)),
        };
        match context.execute(request, &mut io.buffer, None) {
            Err(Error::WouldBlock) => {
                self.deferred += 1;
                blocking.defer(
                    request,
                    None,
                    DeferredUblkRequest(io, self.finished.clone()),
                );
            }
            result => self.complete(io, result),
        }
    }

    fn complete(&mut self, io: Io, result: Result<(), Error>) {
        let code = result.map_or_else(|error| -error.errno().raw_os_error(), |()| io.length as i32);
        self.queue.commit(io, code);
    }

    fn complete_deferred(&mut self) {
        let finished = self.finished.clone();
        for (io, result) in finished.results.lock().unpoisoned().drain(..) {
            self.deferred -= 1;
            self.complete(io, result);
        }
    }

    /// Sleeps until the next event. Errors are ignored here, because the next `wait` reports them again.
    fn sleep(&mut self, context: &mut IoContext, is_locked: bool) {
        if self.deferred > 0 {
            return drop(self.queue.sleep(None));
        }
        self.activity.set_awake(false);
        if let Ok(false) = self.queue.sleep((!is_locked).then_some(RELEASE_AFTER)) {
            context.release_buffers();
            self.queue.release_buffers();
            let _ = self.queue.sleep(None);
        }
        self.activity.set_awake(true);
    }
}
