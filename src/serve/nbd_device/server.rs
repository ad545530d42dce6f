//! Serving the driver's socket. One thread receives and executes; whichever thread has a result replies.
//!
//! An entry of the journal holds a request until all of its reply has gone. The next worker executes
//! again whatever had no reply begun. That is harmless: the kernel still counts it as in flight, so
//! nothing can have been ordered after it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{park, sleep};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionread;
use rustix::net::Shutdown;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use crate::serve::nbd_wire::{self as wire, RequestHeader, SimpleReply};
use crate::serve::pool::Pool;
use crate::serve::{
    self, Activity, BlockingQueue, Completion, Export, IoContext, Mode, Operation, RELEASE_AFTER,
    Request,
};
use crate::store::Error;
use crate::sys::journal::{Entry, MAX_PAYLOAD, REPLY_BYTES, REQUEST_BYTES};
use crate::sys::{Unpoisoned, throttle};

/// The thread counts as asleep after this long without a request.
const AWAKE_FOR: Duration = Duration::from_millis(10);
/// About as long as a slow processor takes to send one request of swap.
const COALESCE_FOR: Duration = Duration::from_micros(100);
/// The pause after the kernel has had no memory for a message.
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// It serves until its process ends.
pub struct Server;

impl serve::Server for Server {
    fn threads(&self) -> usize {
        1
    }

    /// The journal has all that the next server needs.
    fn hand_over(self: Box<Self>, _: BorrowedFd) {}
}

enum Ended {
    /// The driver has disconnected, or the stream makes no sense. A new socket would do no better.
    ForGood,
    /// The driver has given the socket up, and waits for another.
    SocketLost,
}

fn header(entry: &Entry) -> RequestHeader {
    transmute!(*entry.request())
}

fn parse(header: &RequestHeader) -> Result<Request, Ended> {
    let length = u64::from(header.length.get());
    let fits = length <= MAX_PAYLOAD as u64;
    let operation = match header.command.get() {
        _ if header.is_last() => return Err(Ended::ForGood),
        wire::CMD_READ if fits => Operation::Read,
        wire::CMD_WRITE if fits => Operation::Write,
        wire::CMD_TRIM | wire::CMD_WRITE_ZEROES => Operation::Discard,
        _ => return Err(Ended::ForGood),
    };
    Ok(Request {
        operation,
        offset: header.offset.get(),
        length,
    })
}

/// Whether all of its request has come.
fn is_whole(entry: &Entry) -> bool {
    entry.received() == REQUEST_BYTES + header(entry).payload() as usize
}

struct Connection {
    socket: OwnedFd,
    free: Pool<Entry>,
    /// Held for a whole reply, so that at most one is ever unfinished.
    sending: Mutex<()>,
    /// The longest request that the queue is set to. A longer one takes memory as it comes.
    usual_bytes: usize,
    /// The most of a reply that is sent at once.
    piece_bytes: usize,
    activity: Arc<Activity>,
}

impl Connection {
    fn complete(&self, mut entry: Entry, result: Result<(), Error>) {
        entry.set_reply(transmute!(SimpleReply {
            magic: U32::new(wire::SIMPLE_REPLY_MAGIC),
            error: U32::new(match result {
                Ok(()) => 0,
                Err(Error::NoSpace) => wire::ENOSPC,
                Err(Error::OutOfRange) => wire::EINVAL,
                Err(_) => wire::EIO,
            }),
            cookie: header(&entry).cookie,
        }));
        self.finish_reply(entry);
    }

    /// Sends what is left of the entry's reply, and frees it.
    fn finish_reply(&self, mut entry: Entry) {
        let (request, reply): (_, SimpleReply) = (header(&entry), transmute!(*entry.reply()));
        let is_read = request.command == wire::CMD_READ;
        let payload = if is_read && reply.error == 0 {
            request.length.get() as usize
        } else {
            0
        };
        let sending = self.sending.lock().unpoisoned();
        self.activity.set_replying(true);
        while entry.sent() < REPLY_BYTES + payload {
            let end = entry.sent().saturating_add(self.piece_bytes) - REPLY_BYTES;
            match entry.send(self.socket.as_fd(), payload.min(end)) {
                Err(error) if is_final(&error) => break,
                Err(_) => sleep(RETRY_PAUSE),
                Ok(_) => {}
            }
        }
        self.activity.set_replying(false);
        entry.free();
        drop(sending);
        if (is_read || request.payload() > 0) && request.length.get() as usize > self.usual_bytes {
            entry.release(self.usual_bytes);
        }
        self.free.put(entry);
    }
}

fn is_final(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}

struct Deferred(Entry, Arc<Connection>);

impl Completion for Deferred {
    fn payload(&mut self) -> &mut [u8] {
        self.0.payload()
    }

    fn complete(self, _: Request, result: Result<(), Error>) {
        self.1.complete(self.0, result);
    }
}

/// Goes on from where `entries` were left. `usual_bytes` is the longest request to keep memory for,
/// and `piece_bytes` the most of a reply to send at once. `when_lost` is called if the driver gives
/// the socket up.
pub fn start(
    export: &Export,
    socket: OwnedFd,
    entries: Vec<Entry>,
    usual_bytes: usize,
    piece_bytes: usize,
    before_serving: &dyn Fn(),
    when_lost: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let is_locked = export.store.frames().has_reserve();
    for entry in entries.iter().filter(|_| is_locked) {
        throttle::wait();
        entry.populate(usual_bytes)?;
    }
    set_socket_timeout(&socket, Timeout::Recv, Some(AWAKE_FOR))?;
    export.activity.watch(socket.as_fd())?;
    let connection = Arc::new(Connection {
        socket,
        free: Pool::with_room_for(entries.len()),
        sending: Mutex::default(),
        usual_bytes,
        piece_bytes,
        activity: export.activity.clone(),
    });
    let mut receiver = Receiver {
        blocking: BlockingQueue::start(export, entries.len())?,
        context: export.context(Mode::NonBlocking)?,
        connection,
        is_locked,
    };
    let (begin, begun) = mpsc::sync_channel(1);
    export.spawn("nbd-device", move || {
        let Ok(mut entries) = begun.recv() else {
            return;
        };
        let activity = receiver.connection.activity.clone();
        activity.set_awake(true);
        let Err(ended) = receiver.serve(&mut entries);
        activity.set_awake(false);
        let _ = rustix::net::shutdown(&receiver.connection.socket, Shutdown::Both);
        if let Ended::SocketLost = ended {
            when_lost();
        }
        loop {
            park();
        }
    })?;
    before_serving();
    begin
        .send(entries)
        .map_err(|_| ErrorKind::BrokenPipe.into())
}

struct Receiver {
    connection: Arc<Connection>,
    context: IoContext,
    blocking: BlockingQueue<Deferred>,
    is_locked: bool,
}

impl Receiver {
    fn serve(&mut self, entries: &mut Vec<Entry>) -> Result<std::convert::Infallible, Ended> {
        // The unfinished reply comes first, and the unfinished request last.
        entries.sort_unstable_by_key(|entry| {
            (entry.sent() == 0, entry.received() > 0, !is_whole(entry))
        });
        for entry in entries.drain(..) {
            match (entry.received(), entry.sent()) {
                (0, _) => self.connection.free.put(entry),
                (_, 0) => self.handle(entry)?,
                _ => self.connection.finish_reply(entry),
            }
        }
        loop {
            let entry = self.connection.free.take();
            self.handle(entry)?;
        }
    }

    fn handle(&mut self, mut entry: Entry) -> Result<(), Ended> {
        self.receive(&mut entry, 0)?;
        let header = header(&entry);
        let request = parse(&header)?;
        let payload = header.payload() as usize;
        if self.is_locked && payload > 0 {
            self.let_sender_finish(REQUEST_BYTES + payload - entry.received());
        }
        self.receive(&mut entry, payload)?;
        match self.context.execute(request, entry.payload(), None) {
            Err(Error::WouldBlock) => {
                self.blocking
                    .defer(request, None, Deferred(entry, self.connection.clone()))
            }
            result => self.connection.complete(entry, result),
        }
        Ok(())
    }

    /// The driver sends each page by itself, and each would have this real-time thread preempt it.
    /// So it first gets a moment alone, unless the `missing` bytes are there.
    fn let_sender_finish(&self, missing: usize) {
        if ioctl_fionread(&self.connection.socket).is_ok_and(|queued| queued < missing as u64) {
            sleep(COALESCE_FOR);
        }
    }

    /// Waits until the entry has its header and `payload` bytes more.
    fn receive(&mut self, entry: &mut Entry, payload: usize) -> Result<(), Ended> {
        while entry.received() < REQUEST_BYTES + payload {
            match entry.receive(self.connection.socket.as_fd(), payload) {
                Ok(0) => return Err(Ended::SocketLost),
                Ok(_) => {}
                Err(error) if is_final(&error) => return Err(Ended::SocketLost),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.sleep(entry),
                Err(_) => sleep(RETRY_PAUSE),
            }
        }
        Ok(())
    }

    /// Waits for more of `entry`. While the blocking queue has requests, it returns at once.
    fn sleep(&mut self, entry: &mut Entry) {
        let Connection {
            socket,
            free,
            activity,
            ..
        } = &*self.connection;
        if Arc::strong_count(&self.connection) > 1 {
            return;
        }
        let is_quiet_for = |limit: Option<Duration>| {
            let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
            poll(&mut [PollFd::new(socket, PollFlags::IN)], limit.as_ref()) == Ok(0)
        };
        activity.set_awake(false);
        if is_quiet_for((!self.is_locked).then_some(RELEASE_AFTER)) {
            self.context.release_buffers();
            free.for_each_free(|entry| entry.release(0));
            if entry.received() == 0 {
                entry.release(0);
            }
            is_quiet_for(None);
        }
        activity.set_awake(true);
    }
}
