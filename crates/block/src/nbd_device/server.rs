//! Serves the NBD driver's socket. There is one socket, so one thread receives every request. That thread
//! executes reads itself, and shares the writes with the [`Compressors`]. A reply is sent by whichever thread
//! has the result.
//!
//! Each request is received straight into a journal entry, and stays there until its whole reply has been
//! sent. The next worker executes again every request whose reply had not begun. That is harmless: the kernel
//! still counts such a request as in flight, so it has issued nothing that depends on the request being done.
//! A request whose reply had begun is never executed again, because a newer write may have followed it.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{park, sleep};
use std::time::Duration;

use denseram_linux::journal::{MAX_PAYLOAD, NbdJournalEntry, REPLY_BYTES, REQUEST_BYTES};
use denseram_linux::{Unpoisoned, pacing};
use denseram_store::Error;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::ioctl_fionread;
use rustix::net::Shutdown;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use zerocopy::big_endian::U32;
use zerocopy::transmute;

use super::compressors::Compressors;
use super::geometry::NbdGeometry;
use crate::activity::Activity;
use crate::blocking::{BlockingQueue, Completion};
use crate::context::{Export, IoContext, Mode, RELEASE_AFTER};
use crate::nbd_wire::{self as wire, RequestHeader, SimpleReply};
use crate::pool::LendingPool;
use crate::request::{BlockOperation, BlockRequest};

/// After this long without a request, the thread tells the watchdog that it is asleep.
const AWAKE_FOR: Duration = Duration::from_millis(10);
/// How long to sleep while the driver sends a write's pages. A slow CPU takes about this long to send one
/// swap request.
const COALESCE_FOR: Duration = Duration::from_micros(100);
/// The pause after the kernel has had no memory for a message.
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// The running server. It serves until the process ends.
pub struct NbdDeviceServer(pub NbdGeometry);

impl crate::Server for NbdDeviceServer {
    fn threads(&self) -> usize {
        self.0.threads
    }

    /// Nothing to do: the journal holds everything that the next server needs.
    fn hand_over(self: Box<Self>, _: BorrowedFd) {}
}

enum Ended {
    /// The driver has disconnected, or has sent an invalid request. A new socket would not help.
    ForGood,
    /// The driver has abandoned the socket, and is waiting for a new one.
    SocketLost,
}

fn header(entry: &NbdJournalEntry) -> RequestHeader {
    transmute!(*entry.request())
}

fn parse(header: &RequestHeader) -> Result<BlockRequest, Ended> {
    let length = u64::from(header.length.get());
    let fits = length <= MAX_PAYLOAD as u64;
    let operation = match header.command.get() {
        _ if header.is_last() => return Err(Ended::ForGood),
        wire::CMD_READ if fits => BlockOperation::Read,
        wire::CMD_WRITE if fits => BlockOperation::Write,
        wire::CMD_TRIM | wire::CMD_WRITE_ZEROES => BlockOperation::Discard,
        _ => return Err(Ended::ForGood),
    };
    Ok(BlockRequest {
        operation,
        offset: header.offset.get(),
        length,
    })
}

/// True if the entry's whole request has been received, including a write's data.
fn is_fully_received(entry: &NbdJournalEntry) -> bool {
    entry.received() == REQUEST_BYTES + header(entry).payload() as usize
}

struct DriverConnection {
    socket: OwnedFd,
    free: LendingPool<NbdJournalEntry>,
    /// Held while a whole reply is sent, so that at most one reply is ever partly sent.
    sending: Mutex<()>,
    /// The longest request, in bytes, that the queue is configured for. A longer request takes extra memory
    /// as it arrives, which is released after the reply.
    usual_bytes: usize,
    /// The most bytes of a reply to send in one call.
    piece_bytes: usize,
    activity: Arc<Activity>,
}

impl DriverConnection {
    fn complete(&self, mut entry: NbdJournalEntry, result: Result<(), Error>) {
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

    /// Sends the rest of the entry's reply, and frees the entry.
    fn finish_reply(&self, mut entry: NbdJournalEntry) {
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
                Err(error) if is_socket_closed(&error) => break,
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

/// True if the error means that the socket is closed, so that a retry cannot succeed.
fn is_socket_closed(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}

/// A request that another thread has taken over from the receiving thread.
struct DeferredNbdRequest(NbdJournalEntry, Arc<DriverConnection>);

impl Completion for DeferredNbdRequest {
    fn payload(&mut self) -> &mut [u8] {
        self.0.payload()
    }

    fn complete(self, _: BlockRequest, result: Result<(), Error>) {
        self.1.complete(self.0, result);
    }
}

/// Starts serving, and first finishes the requests that the last worker left in `entries`. `piece_bytes` is
/// the most bytes of a reply to send in one call. `when_lost` is called if the driver abandons the socket.
pub fn start(
    export: &Export,
    socket: OwnedFd,
    entries: Vec<NbdJournalEntry>,
    geometry: NbdGeometry,
    piece_bytes: usize,
    before_serving: &dyn Fn(),
    when_lost: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let usual_bytes = geometry.request_bytes;
    let is_locked = export.store.frames().has_reserve();
    for entry in entries.iter().filter(|_| is_locked) {
        pacing::wait();
        entry.populate(usual_bytes)?;
    }
    set_socket_timeout(&socket, Timeout::Recv, Some(AWAKE_FOR))?;
    export.activity.watch(socket.as_fd())?;
    let connection = Arc::new(DriverConnection {
        socket,
        free: LendingPool::with_room_for(entries.len()),
        sending: Mutex::default(),
        usual_bytes,
        piece_bytes,
        activity: export.activity.clone(),
    });
    let blocking = Arc::new(BlockingQueue::start(export, entries.len())?);
    let mut receiver = Receiver {
        compressors: Compressors::start(export, geometry.threads - 1, entries.len(), &blocking)?,
        blocking,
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
    connection: Arc<DriverConnection>,
    context: IoContext,
    compressors: Option<Compressors<DeferredNbdRequest>>,
    blocking: Arc<BlockingQueue<DeferredNbdRequest>>,
    /// True for swap, whose memory is locked in RAM and never released.
    is_locked: bool,
}

impl Receiver {
    fn serve(
        &mut self,
        entries: &mut Vec<NbdJournalEntry>,
    ) -> Result<std::convert::Infallible, Ended> {
        // A partly sent reply must be finished before any other reply is sent, and so before another thread
        // gets a request. A partly received request goes last, since it may have to wait for the driver.
        entries.sort_unstable_by_key(|entry| {
            (
                entry.sent() == 0,
                entry.received() > 0,
                !is_fully_received(entry),
            )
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

    fn handle(&mut self, mut entry: NbdJournalEntry) -> Result<(), Ended> {
        self.receive(&mut entry, 0)?;
        let header = header(&entry);
        let request = parse(&header)?;
        let payload = header.payload() as usize;
        if self.is_locked && payload > 0 {
            self.let_sender_finish(REQUEST_BYTES + payload - entry.received());
        }
        self.receive(&mut entry, payload)?;
        if request.operation == BlockOperation::Write
            && let Some(compressors) = self.compressors_for_write()
        {
            let write = DeferredNbdRequest(entry, self.connection.clone());
            compressors.hand_over(request, write);
            return Ok(());
        }
        match self.context.execute(request, entry.payload(), None) {
            Err(Error::WouldBlock) => self.blocking.defer(
                request,
                None,
                DeferredNbdRequest(entry, self.connection.clone()),
            ),
            result => self.connection.complete(entry, result),
        }
        Ok(())
    }

    /// The threads that should execute the write that has just been received. `None` means this thread.
    ///
    /// While the socket has more, receiving comes first, because a page fault may be among the requests.
    /// Otherwise this thread keeps the write if the compressors have enough to do. It also keeps a write that
    /// is the only request, because waking a thread would only add to the sender's wait.
    fn compressors_for_write(&self) -> Option<&Compressors<DeferredNbdRequest>> {
        self.compressors.as_ref().filter(|compressors| {
            (self.others_have_requests() && compressors.want_work())
                || ioctl_fionread(&self.connection.socket).is_ok_and(|queued| queued > 0)
        })
    }

    /// True while the compressors or the blocking queue have a request. Each such request holds the connection.
    fn others_have_requests(&self) -> bool {
        Arc::strong_count(&self.connection) > 1
    }

    /// Sleeps briefly, unless the `missing` bytes of a write have already arrived. The driver sends a write
    /// page by page, and each page would wake this real-time thread and preempt the sender. After the sleep,
    /// this thread usually receives all of the pages at once.
    fn let_sender_finish(&self, missing: usize) {
        if ioctl_fionread(&self.connection.socket).is_ok_and(|queued| queued < missing as u64) {
            sleep(COALESCE_FOR);
        }
    }

    /// Waits until the entry has its header and `payload` bytes more.
    fn receive(&mut self, entry: &mut NbdJournalEntry, payload: usize) -> Result<(), Ended> {
        while entry.received() < REQUEST_BYTES + payload {
            match entry.receive(self.connection.socket.as_fd(), payload) {
                Ok(0) => return Err(Ended::SocketLost),
                Ok(_) => {}
                Err(error) if is_socket_closed(&error) => return Err(Ended::SocketLost),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.sleep(entry),
                Err(_) => sleep(RETRY_PAUSE),
            }
        }
        Ok(())
    }

    /// Sleeps until the socket has more bytes for `entry`. Returns at once while other threads have requests,
    /// so that this thread still counts as awake, and the watchdog watches over them too.
    fn sleep(&mut self, entry: &mut NbdJournalEntry) {
        let DriverConnection {
            socket,
            free,
            activity,
            ..
        } = &*self.connection;
        if self.others_have_requests() {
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
