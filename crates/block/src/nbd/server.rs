//! The running NBD server: admits clients, gives each a thread, and collects them when the server stops.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use denseram_linux::Unpoisoned;
use denseram_linux::event_fd::EventFd;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use super::connection::ClientConnection;
use super::handover::{self, ClientSession};
use super::handshake;
use super::negotiated::{HandshakePhase, Negotiated};
use super::peers::{MAX_CLIENTS, Peers};
use super::shared::ServerResources;
use super::socket::Socket;
use crate::context::Export;
use crate::frontend::Server;

/// This many clients are always admitted, so that someone can still connect to trim a full device. Further
/// clients are admitted only if the memory limit has room for them.
const ASSURED_CLIENTS: usize = 8;
/// The most bytes that one client's threads and buffers take, not counting the shared large buffers.
const CLIENT_BYTES: u64 = 128 << 10;
/// While the server stops, a client that sends and receives nothing for this long is disconnected.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many periods of `STALL_TIMEOUT`, a stopping server disconnects every remaining client.
const MAX_TIMEOUTS: usize = 5;
/// The pause after `accept` has failed for lack of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

struct Acceptor {
    shared: Arc<ServerResources>,
    /// The clients that have reached a message boundary, and are ready for the next server.
    stopped: Mutex<Vec<ClientSession>>,
    closing: AtomicBool,
    wake_up: EventFd,
}

/// A running server. Dropping it disconnects its clients.
pub(super) struct NbdExportServer {
    acceptor: Arc<Acceptor>,
    thread: Option<JoinHandle<()>>,
}

impl NbdExportServer {
    /// Serves the clients `adopted` from the previous server, and any client that connects to `listener`.
    pub fn start(
        export: Export,
        name: &str,
        listener: OwnedFd,
        adopted: Vec<ClientSession>,
    ) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        let acceptor = Arc::new(Acceptor {
            shared: Arc::new(ServerResources::new(export.clone(), name)?),
            stopped: Mutex::default(),
            closing: AtomicBool::new(false),
            wake_up: EventFd::new()?,
        });
        let mut server = Self {
            acceptor: acceptor.clone(),
            thread: None,
        };
        // Admit these before accepting, so that no new client takes an adopted client's place.
        for session in adopted {
            acceptor.admit(session);
        }
        let accept_all = move || acceptor.accept_all(&listener);
        server.thread = Some(export.spawn("nbd-accept", accept_all)?);
        Ok(server)
    }

    /// Answers every request that has been begun, and returns the clients for the next server to adopt. A
    /// client that does not finish sending a request, or does not read its replies, is disconnected.
    pub fn stop(mut self) -> Vec<ClientSession> {
        self.stop_accepting();
        let Peers { sockets, left } = &self.acceptor.shared.peers;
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

    #[cfg(test)]
    pub fn resources(&self) -> Arc<ServerResources> {
        self.acceptor.shared.clone()
    }

    fn stop_accepting(&mut self) {
        self.acceptor.closing.store(true, SeqCst);
        self.acceptor.wake_up.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Server for NbdExportServer {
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

impl Drop for NbdExportServer {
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
                    self.admit(ClientSession { socket, state: 0 })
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

    /// True if the memory limit has room for one more client. Clients that are already connected count too,
    /// since they may not have touched their buffers yet.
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

    /// Starts a thread for the client, or disconnects the client if that is not possible.
    fn admit(self: &Arc<Self>, session: ClientSession) {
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
            // The client may still have writes on the blocking queue. Stop them now: once it is off the list
            // of peers, other connections no longer wait for it.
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

    /// Serves a client. Returns its session if the server is stopping, and `None` if the client has gone.
    fn serve_client(&self, socket: &Arc<Socket>, negotiated: Negotiated) -> Option<ClientSession> {
        let export_info = &self.shared.export_info;
        let negotiated =
            handshake::negotiate(socket, export_info, negotiated, handshake::TIME_LIMIT).ok()?;
        if negotiated.phase == HandshakePhase::Requests {
            let connection =
                ClientConnection::new(socket.clone(), self.shared.clone(), negotiated).ok()?;
            connection.serve().ok().filter(|&stopped| stopped)?;
        }
        Some(ClientSession {
            socket: socket.fd.try_clone().ok()?,
            state: negotiated.to_state(),
        })
    }
}
