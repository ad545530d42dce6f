//! Runs the threads of one client's connection. The first thread waits on the socket, and normally serves
//! alone. Helper threads join in while requests arrive faster than the first thread can serve them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;
use std::{io, iter};

use denseram_linux::Unpoisoned;
use rustix::event::PollFlags;

use super::batch::MAX_PIECES;
use super::deferred::{DeferredPieces, MAX_DEFERRED};
use super::negotiated::Negotiated;
use super::reader::{BatchEnd, RequestReader};
use super::shared::ServerResources;
use super::socket::Socket;
use super::thread::ConnectionThread;
use super::writer::ReplyWriter;
use crate::RELEASE_AFTER;
use crate::busy_poll::BusyPoll;

#[derive(Default)]
struct Helpers {
    asleep: usize,
    woken: bool,
    ended: bool,
}

pub(super) struct ClientConnection {
    pub socket: Arc<Socket>,
    pub shared: Arc<ServerResources>,
    pub reader: Mutex<RequestReader>,
    pub writer: Mutex<ReplyWriter>,
    pub deferred: Arc<DeferredPieces>,
    first_is_asleep: AtomicBool,
    helpers: Mutex<Helpers>,
    helper_wake_up: Condvar,
}

impl ClientConnection {
    pub fn new(
        socket: Arc<Socket>,
        shared: Arc<ServerResources>,
        negotiated: Negotiated,
    ) -> io::Result<Arc<Self>> {
        let most_pieces = MAX_DEFERRED + shared.threads_per_client * MAX_PIECES;
        Ok(Arc::new(Self {
            reader: Mutex::new(RequestReader::new(negotiated, shared.export_info.size)?),
            writer: Mutex::new(ReplyWriter::new(negotiated.structured, most_pieces + 1)),
            deferred: DeferredPieces::new(socket.clone(), most_pieces)?,
            first_is_asleep: AtomicBool::new(false),
            helpers: Mutex::default(),
            helper_wake_up: Condvar::new(),
            socket,
            shared,
        }))
    }

    /// Serves until no more requests are to be taken, and then answers those that were begun. True if the
    /// server is stopping, and the socket can be handed to the next server.
    pub fn serve(self: &Arc<Self>) -> io::Result<bool> {
        let mut thread = ConnectionThread::new()?;
        // If a helper cannot start, the connection is only slower.
        let helpers = (1..self.shared.threads_per_client).flat_map(|_| self.start_helper());
        let helpers: Vec<_> = helpers.collect();
        let end = self.lead(&mut thread);

        self.helpers.lock().unpoisoned().ended = true;
        self.helper_wake_up.notify_all();
        for helper in helpers {
            let _ = helper.join();
        }
        thread.release_buffers(self);
        while self.answer_deferred() && !self.socket.is_disconnected() {
            self.socket.wait(None, None);
        }
        Ok(end == BatchEnd::Stopping && !self.socket.is_disconnected())
    }

    /// The first thread's loop. Returns the reason why no more requests are to be taken.
    pub fn lead(&self, thread: &mut ConnectionThread) -> BatchEnd {
        let mut busy_poll = BusyPoll::default();
        while !self.socket.is_disconnected() {
            self.answer_deferred();
            thread.grow_buffer(self);
            let awaited = match thread.serve_batch(self) {
                Some(BatchEnd::Full) => continue,
                Some(BatchEnd::NeedsInput) => Some(PollFlags::IN),
                Some(last) => return last,
                None => None,
            };
            self.first_is_asleep.store(true, SeqCst);
            if !busy_poll.wait(|limit| self.socket.wait(awaited, Some(limit))) {
                thread.release_buffers(self);
                self.reader.lock().unpoisoned().buffer.release_buffers();
                self.socket.wait(awaited, None);
            }
            self.first_is_asleep.store(false, SeqCst);
        }
        BatchEnd::Ended
    }

    /// Wakes one more thread, if a CPU is free for it. The caller keeps serving in any case, so a missed
    /// wake-up loses no request.
    pub fn wake_helper(&self) {
        if self.first_is_asleep.swap(false, SeqCst) {
            return self.socket.wake_up.wake();
        }
        let mut helpers = self.helpers.lock().unpoisoned();
        // Two contexts must be free, because the caller is about to take one itself.
        if helpers.asleep > 0 && !helpers.woken && self.shared.contexts.free() > 1 {
            helpers.woken = true;
            drop(helpers);
            self.helper_wake_up.notify_one();
        }
    }

    /// Sends the replies that the blocking queue has finished. True if some pieces are still deferred.
    fn answer_deferred(&self) -> bool {
        let any = || self.socket.deferred.load(SeqCst) > 0;
        if any() {
            self.deferred.collect(&self.shared, |piece, data| {
                let mut writer = self.writer.lock().unpoisoned();
                writer.send(&self.socket, iter::once((piece, data)));
            });
        }
        any()
    }

    fn start_helper(self: &Arc<Self>) -> io::Result<JoinHandle<()>> {
        let (connection, mut thread) = (self.clone(), ConnectionThread::new()?);
        self.shared.export.spawn("nbd-helper", move || {
            while connection.await_wake_up(&mut thread) {
                connection.help(&mut thread);
            }
            thread.release_buffers(&connection);
        })
    }

    fn help(&self, thread: &mut ConnectionThread) {
        while thread.grow_buffer(self) && !self.socket.is_disconnected() {
            match thread.serve_batch(self) {
                Some(BatchEnd::Full) => {}
                Some(BatchEnd::NeedsInput) | None => return,
                Some(BatchEnd::Stopping | BatchEnd::Ended) => return self.socket.wake_up.wake(),
            }
        }
    }

    /// Sleeps until this helper is needed. False if the connection is ending.
    fn await_wake_up(&self, thread: &mut ConnectionThread) -> bool {
        let idle = |helpers: &mut Helpers| !helpers.woken && !helpers.ended;
        let mut helpers = self.helpers.lock().unpoisoned();
        helpers.asleep += 1;
        if thread.holds_memory {
            let waited = self
                .helper_wake_up
                .wait_timeout_while(helpers, RELEASE_AFTER, idle);
            helpers = waited.unpoisoned().0;
            if idle(&mut helpers) {
                thread.release_buffers(self);
            }
        }
        helpers = self.helper_wake_up.wait_while(helpers, idle).unpoisoned();
        helpers.asleep -= 1;
        helpers.woken = false;
        !helpers.ended
    }
}
