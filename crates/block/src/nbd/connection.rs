//! Runs the threads of one client's connection. The first thread waits on the socket, and normally serves
//! alone. Helper threads join in while requests arrive faster than the first thread can serve them.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::JoinHandle;

use denseram_linux::Unpoisoned;
use rustix::event::PollFlags;

use super::channel::ClientChannel;
use super::negotiated::Negotiated;
use super::reader::BatchEnd;
use super::shared::ServerResources;
use super::socket::Socket;
use super::thread::ConnectionThread;
use crate::busy_poll::BusyPoll;
use crate::context::RELEASE_AFTER;

#[derive(Default)]
struct Helpers {
    asleep: usize,
    woken: bool,
    ended: bool,
}

pub(super) struct ClientConnection {
    channel: ClientChannel,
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
        Ok(Arc::new(Self {
            channel: ClientChannel::new(socket, shared, negotiated)?,
            first_is_asleep: AtomicBool::new(false),
            helpers: Mutex::default(),
            helper_wake_up: Condvar::new(),
        }))
    }

    /// Serves until no more requests are to be taken, and then answers those that were begun. True if the
    /// server is stopping, and the socket can be handed to the next server.
    pub fn serve(self: &Arc<Self>) -> io::Result<bool> {
        let mut thread = ConnectionThread::new()?;
        // If a helper cannot start, the connection is only slower.
        let helpers = (1..self.channel.shared.threads_per_client).flat_map(|_| self.start_helper());
        let helpers: Vec<_> = helpers.collect();
        let end = self.lead(&mut thread);

        self.helpers.lock().unpoisoned().ended = true;
        self.helper_wake_up.notify_all();
        for helper in helpers {
            let _ = helper.join();
        }
        thread.release_buffers(&self.channel.shared);
        while self.channel.answer_deferred() && !self.channel.socket.is_disconnected() {
            self.channel.socket.wait(None, None);
        }
        Ok(end == BatchEnd::Stopping && !self.channel.socket.is_disconnected())
    }

    /// The first thread's loop. Returns the reason why no more requests are to be taken.
    pub fn lead(&self, thread: &mut ConnectionThread) -> BatchEnd {
        let ClientChannel {
            socket,
            shared,
            reader,
            ..
        } = &self.channel;
        let mut busy_poll = BusyPoll::default();
        while !socket.is_disconnected() {
            self.channel.answer_deferred();
            thread.grow_buffer(shared);
            let awaited = match thread.serve_batch(&self.channel, || self.wake_helper()) {
                Some(BatchEnd::Full) => continue,
                Some(BatchEnd::NeedsInput) => Some(PollFlags::IN),
                Some(last) => return last,
                None => None,
            };
            self.first_is_asleep.store(true, SeqCst);
            if !busy_poll.wait(|limit| socket.wait(awaited, Some(limit))) {
                thread.release_buffers(shared);
                reader.lock().unpoisoned().buffer.release_buffers();
                socket.wait(awaited, None);
            }
            self.first_is_asleep.store(false, SeqCst);
        }
        BatchEnd::Ended
    }

    /// Wakes one more thread, if a CPU is free for it. The caller keeps serving in any case, so a missed
    /// wake-up loses no request.
    fn wake_helper(&self) {
        if self.first_is_asleep.swap(false, SeqCst) {
            return self.channel.socket.wake_up.wake();
        }
        let mut helpers = self.helpers.lock().unpoisoned();
        // Two contexts must be free, because the caller is about to take one itself.
        if helpers.asleep > 0 && !helpers.woken && self.channel.shared.contexts.free() > 1 {
            helpers.woken = true;
            drop(helpers);
            self.helper_wake_up.notify_one();
        }
    }

    fn start_helper(self: &Arc<Self>) -> io::Result<JoinHandle<()>> {
        let (connection, mut thread) = (self.clone(), ConnectionThread::new()?);
        self.channel.shared.export.spawn("nbd-helper", move || {
            while connection.await_wake_up(&mut thread) {
                connection.help(&mut thread);
            }
            thread.release_buffers(&connection.channel.shared);
        })
    }

    fn help(&self, thread: &mut ConnectionThread) {
        while thread.grow_buffer(&self.channel.shared) && !self.channel.socket.is_disconnected() {
            match thread.serve_batch(&self.channel, || self.wake_helper()) {
                Some(BatchEnd::Full) => {}
                Some(BatchEnd::NeedsInput) | None => return,
                Some(BatchEnd::Stopping | BatchEnd::Ended) => {
                    return self.channel.socket.wake_up.wake();
                }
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
                thread.release_buffers(&self.channel.shared);
            }
        }
        helpers = self.helper_wake_up.wait_while(helpers, idle).unpoisoned();
        helpers.asleep -= 1;
        helpers.woken = false;
        !helpers.ended
    }
}
