//! An NBD server that needs no privileges.
//!
//! Each client has threads and buffers of its own, so one that stalls holds up nobody else.
//! Requests of any length pass through those buffers in pieces, several threads at a time.

mod batch;
mod connection;
mod deferred;
mod endpoint;
mod handover;
mod handshake;
mod negotiated;
mod options;
mod peers;
mod read_buffer;
mod reader;
mod request;
mod shared;
mod socket;
#[cfg(test)]
mod tests;
mod thread;
mod writer;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

pub use endpoint::Endpoint;

use serde::{Deserialize, Serialize};

use super::frontend::Frontend;
use super::{Created, Export, Footprint, Route, Startup, Teardown, Wanted};
use crate::sys::Unpoisoned;
use crate::sys::event_fd::EventFd;
use connection::Connection;
use negotiated::{Negotiated, Phase};
use shared::Shared;
use socket::Socket;

/// One more is hung up on.
pub const MAX_CLIENTS: usize = 64;
/// These are always admitted, so that someone can trim a full device. More need room in the limit.
const ASSURED_CLIENTS: usize = 8;
/// The most that a client's threads and buffers take, beside the large buffers that all share.
const CLIENT_BYTES: u64 = 128 << 10;
/// While the server stops, a client that moves no byte for this long is dropped.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many such timeouts, every client is.
const MAX_TIMEOUTS: usize = 5;
/// The wait after `accept` has run out of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The file of the listening socket, if it has one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address(pub(super) Option<PathBuf>);

/// Listens at a socket path or HOST:PORT.
pub fn create(address: &str) -> anyhow::Result<Created> {
    let listening = Endpoint::parse(address)
        .map_err(anyhow::Error::msg)?
        .listen()?;
    Ok(Created {
        journal: None,
        route: Route::Nbd(Address(listening.path)),
        fd: listening.socket,
        address: listening.uri,
        publishing: None,
        warning: listening.warning,
    })
}

impl Frontend for Address {
    fn name(&self) -> &'static str {
        "nbd"
    }

    fn is_block_device(&self) -> bool {
        false
    }

    /// One busy client. More threads than this show in the worker's own measurements.
    fn footprint(&self, _: Wanted) -> Footprint {
        Footprint {
            threads: 2,
            buffer_bytes: (shared::LARGE_BUFFERS * batch::LARGE_BUFFER) as u64,
        }
    }

    fn start(&self, startup: Startup) -> anyhow::Result<Box<dyn super::Server>> {
        let adopted = handover::receive(startup.mailbox);
        Ok(Box::new(Server::start(
            startup.export,
            startup.name,
            startup.fd,
            adopted,
        )?))
    }

    fn publish(&self, _: Wanted, _: Option<OwnedFd>) -> anyhow::Result<Option<String>> {
        Ok(None)
    }

    fn tear_down(&self, teardown: &Teardown) -> anyhow::Result<()> {
        (teardown.end_processes)()?;
        // Another server may have taken the path since ours died.
        self.0
            .as_deref()
            .inspect(|path| drop(endpoint::remove_abandoned(path)));
        Ok(())
    }

    fn unlink(&self) {
        self.0
            .as_ref()
            .inspect(|path| drop(std::fs::remove_file(path)));
    }
}

/// A client between two servers. Nothing of its next message has been read.
#[derive(Debug)]
pub struct Session {
    /// Its connection.
    pub socket: OwnedFd,
    /// What was negotiated. Other versions read this, so a bit keeps its meaning for good.
    ///
    /// | Bits | Meaning |
    /// |---|---|
    /// | 0-1 | what comes next: 0 our greeting, 1 the client's flags, 2 an option, 3 a request |
    /// | 2 | the client set `NBD_FLAG_C_NO_ZEROES` |
    /// | 3 | structured replies |
    /// | 4 | `base:allocation` is selected, as context 1 |
    /// | 5-63 | zero; a session with one of them set is hung up on |
    pub state: u64,
}

struct Acceptor {
    shared: Arc<Shared>,
    /// The clients that have stopped, for the next server.
    stopped: Mutex<Vec<Session>>,
    closing: AtomicBool,
    wake_up: EventFd,
}

/// A running server. Dropping it hangs up on its clients.
pub struct Server {
    acceptor: Arc<Acceptor>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Serves the sessions of an earlier server, and whoever connects to `listener`.
    pub fn start(
        export: Export,
        name: &str,
        listener: OwnedFd,
        adopted: Vec<Session>,
    ) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        let acceptor = Arc::new(Acceptor {
            shared: Arc::new(Shared::new(export.clone(), name)?),
            stopped: Mutex::default(),
            closing: AtomicBool::new(false),
            wake_up: EventFd::new()?,
        });
        let mut server = Self {
            acceptor: acceptor.clone(),
            thread: None,
        };
        // First, so that no newcomer takes the place of one of them.
        for session in adopted {
            acceptor.admit(session);
        }
        let accept_all = move || acceptor.accept_all(&listener);
        server.thread = Some(export.spawn("nbd-accept", accept_all)?);
        Ok(server)
    }

    /// Answers every request that has been begun, and gives up the clients for another server
    /// to adopt. One that will not finish sending a request, or take its replies, is dropped.
    pub fn stop(mut self) -> Vec<Session> {
        self.stop_accepting();
        let peers::Peers { sockets, left } = &self.acceptor.shared.peers;
        let any_active = |clients: &mut Vec<_>| !clients.is_empty();
        let mut clients = sockets.lock().unpoisoned();
        clients.iter().for_each(|socket| socket.stop());
        for span in 1..=MAX_TIMEOUTS {
            for socket in clients.iter() {
                socket.progress.store(0, SeqCst);
            }
            let waited = left.wait_timeout_while(clients, STALL_TIMEOUT, any_active);
            clients = waited.unpoisoned().0;
            for socket in clients.iter() {
                let stuck = socket.progress.load(SeqCst) == 0 && socket.deferred.load(SeqCst) == 0;
                if stuck || span == MAX_TIMEOUTS {
                    socket.disconnect();
                }
            }
        }
        drop(left.wait_timeout_while(clients, STALL_TIMEOUT, any_active));
        std::mem::take(&mut self.acceptor.stopped.lock().unpoisoned())
    }

    fn stop_accepting(&mut self) {
        self.acceptor.closing.store(true, SeqCst);
        self.acceptor.wake_up.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl super::Server for Server {
    fn threads(&self) -> usize {
        1 + self.clients() * self.acceptor.shared.threads_per_client
    }

    fn clients(&self) -> usize {
        self.acceptor.shared.peers.sockets.lock().unpoisoned().len()
    }

    fn hand_over(self: Box<Self>, mailbox: BorrowedFd) {
        handover::send(mailbox, &self.stop());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop_accepting();
        let clients = self.acceptor.shared.peers.sockets.lock().unpoisoned();
        clients.iter().for_each(|socket| socket.disconnect());
    }
}

impl Acceptor {
    fn accept_all(self: &Arc<Self>, listener: &OwnedFd) {
        while !self.closing.load(SeqCst) {
            match accept_with(listener, SocketFlags::CLOEXEC) {
                Ok(socket) if self.has_room_for_client() => {
                    self.admit(Session { socket, state: 0 })
                }
                Ok(_) => {}
                Err(Errno::AGAIN) => {
                    let readable = (listener.as_fd(), PollFlags::IN);
                    self.wake_up.wait(Some(readable), None);
                }
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(_) => drop(self.wake_up.wait(None, Some(ACCEPT_PAUSE))),
            }
        }
    }

    /// Those that are connected may not have touched their buffers yet, so they count too.
    fn has_room_for_client(&self) -> bool {
        let clients = self.shared.peers.sockets.lock().unpoisoned().len() + 1;
        let extra = clients.saturating_sub(ASSURED_CLIENTS) as u64;
        extra == 0
            || self
                .shared
                .export
                .runtime
                .has_room_for(extra * CLIENT_BYTES)
    }

    /// Gives a client its thread, or hangs up.
    fn admit(self: &Arc<Self>, session: Session) {
        let Ok(socket) = Socket::new(session.socket).map(Arc::new) else {
            return;
        };
        let mut clients = self.shared.peers.sockets.lock().unpoisoned();
        let has_room = clients.len() < MAX_CLIENTS;
        let Some(negotiated) = Negotiated::from_state(session.state).filter(|_| has_room) else {
            return socket.disconnect();
        };
        let (acceptor, own_socket) = (self.clone(), socket.clone());
        let run_client = move || acceptor.run_client(&own_socket, negotiated);
        match self.shared.export.spawn("nbd-client", run_client) {
            Ok(_) => clients.push(socket),
            Err(_) => socket.disconnect(),
        }
    }

    fn run_client(&self, socket: &Arc<Socket>, negotiated: Negotiated) {
        let session = self.serve_client(socket, negotiated);
        if session.is_none() {
            socket.disconnect();
            // What it has left on the blocking queue must not outlive its place among the peers.
            socket.fence.close();
        }
        self.stopped.lock().unpoisoned().extend(session);
        let peers = &self.shared.peers;
        peers
            .sockets
            .lock()
            .unpoisoned()
            .retain(|other| !Arc::ptr_eq(other, socket));
        peers.left.notify_all();
    }

    /// Serves a client until it leaves, or until it can be handed over.
    fn serve_client(&self, socket: &Arc<Socket>, negotiated: Negotiated) -> Option<Session> {
        let export_info = &self.shared.export_info;
        let negotiated =
            handshake::negotiate(socket, export_info, negotiated, handshake::TIME_LIMIT).ok()?;
        if negotiated.phase == Phase::Requests {
            let connection =
                Connection::new(socket.clone(), self.shared.clone(), negotiated).ok()?;
            connection.serve().ok().filter(|&stopped| stopped)?;
        }
        Some(Session {
            socket: socket.fd.try_clone().ok()?,
            state: negotiated.to_state(),
        })
    }
}
