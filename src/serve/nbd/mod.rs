//! An NBD server that needs no privileges.
//!
//! Each client has threads and buffers of its own, so one that stalls holds up nobody else.
//! Requests of any length pass through those buffers in pieces, several threads at a time.

mod batch;
mod commons;
mod connection;
mod detour;
mod endpoint;
mod hand;
mod handover;
mod handshake;
mod inbox;
mod intake;
mod link;
mod options;
mod outlet;
mod peers;
mod request;
mod terms;
#[cfg(test)]
mod tests;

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
use crate::sys::doorbell::Doorbell;
use commons::Commons;
use connection::Connection;
use link::Link;
use terms::{Phase, Terms};

/// One more is hung up on.
pub const MAX_CLIENTS: usize = 64;
/// These are always admitted, so that someone can trim a full device. More need room in the limit.
const ASSURED_CLIENTS: usize = 8;
/// The most that a client's threads and buffers take, beside the wide buffers that all share.
const CLIENT_BYTES: u64 = 128 << 10;
/// While the server stops, a client that moves no byte for this long is dropped.
const PATIENCE: Duration = Duration::from_secs(2);
/// After this many such spans, every client is.
const SPANS_OF_PATIENCE: usize = 5;
/// The wait after `accept` has run out of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The file of the listening socket, if it has one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address(Option<PathBuf>);

/// Listens at a socket path or HOST:PORT.
pub fn create(address: &str) -> anyhow::Result<Created> {
    let listening = Endpoint::parse(address)
        .map_err(anyhow::Error::msg)?
        .listen()?;
    Ok(Created {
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
            buffer_bytes: (commons::WIDE_BUFFERS * batch::WIDE) as u64,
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

    fn publish(&self, _: Option<OwnedFd>) -> anyhow::Result<Option<String>> {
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

struct Reception {
    commons: Arc<Commons>,
    /// The clients that have stopped, for the next server.
    parked: Mutex<Vec<Session>>,
    closing: AtomicBool,
    bell: Doorbell,
}

/// A running server. Dropping it hangs up on its clients.
pub struct Server {
    reception: Arc<Reception>,
    acceptor: Option<JoinHandle<()>>,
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
        let reception = Arc::new(Reception {
            commons: Arc::new(Commons::new(export.clone(), name)?),
            parked: Mutex::default(),
            closing: AtomicBool::new(false),
            bell: Doorbell::new()?,
        });
        let mut server = Self {
            reception: reception.clone(),
            acceptor: None,
        };
        // First, so that no newcomer takes the place of one of them.
        for session in adopted {
            reception.admit(session);
        }
        let accept_all = move || reception.accept_all(&listener);
        server.acceptor = Some(export.spawn("nbd-accept", accept_all)?);
        Ok(server)
    }

    /// Answers every request that has been begun, and gives up the clients for another server
    /// to adopt. One that will not finish sending a request, or take its replies, is dropped.
    pub fn stop(mut self) -> Vec<Session> {
        self.stop_accepting();
        let peers::Peers { links, left } = &self.reception.commons.peers;
        let any_active = |clients: &mut Vec<_>| !clients.is_empty();
        let mut clients = links.lock().unpoisoned();
        clients.iter().for_each(|link| link.stop());
        for span in 1..=SPANS_OF_PATIENCE {
            for link in clients.iter() {
                link.progress.store(0, SeqCst);
            }
            let waited = left.wait_timeout_while(clients, PATIENCE, any_active);
            clients = waited.unpoisoned().0;
            for link in clients.iter() {
                let stuck = link.progress.load(SeqCst) == 0 && link.deferred.load(SeqCst) == 0;
                if stuck || span == SPANS_OF_PATIENCE {
                    link.cut();
                }
            }
        }
        drop(left.wait_timeout_while(clients, PATIENCE, any_active));
        std::mem::take(&mut self.reception.parked.lock().unpoisoned())
    }

    fn stop_accepting(&mut self) {
        self.reception.closing.store(true, SeqCst);
        self.reception.bell.ring();
        if let Some(acceptor) = self.acceptor.take() {
            let _ = acceptor.join();
        }
    }
}

impl super::Server for Server {
    fn threads(&self) -> usize {
        1 + self.clients() * self.reception.commons.threads_per_client
    }

    fn clients(&self) -> usize {
        self.reception.commons.peers.links.lock().unpoisoned().len()
    }

    fn hand_over(self: Box<Self>, mailbox: BorrowedFd) {
        handover::send(mailbox, &self.stop());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop_accepting();
        let clients = self.reception.commons.peers.links.lock().unpoisoned();
        clients.iter().for_each(|link| link.cut());
    }
}

impl Reception {
    fn accept_all(self: &Arc<Self>, listener: &OwnedFd) {
        while !self.closing.load(SeqCst) {
            match accept_with(listener, SocketFlags::CLOEXEC) {
                Ok(socket) if self.can_afford_client() => self.admit(Session { socket, state: 0 }),
                Ok(_) => {}
                Err(Errno::AGAIN) => {
                    let readable = (listener.as_fd(), PollFlags::IN);
                    self.bell.wait(Some(readable), None);
                }
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(_) => drop(self.bell.wait(None, Some(ACCEPT_PAUSE))),
            }
        }
    }

    /// Those that are connected may not have touched their buffers yet, so they count too.
    fn can_afford_client(&self) -> bool {
        let clients = self.commons.peers.links.lock().unpoisoned().len() + 1;
        let extra = clients.saturating_sub(ASSURED_CLIENTS) as u64;
        extra == 0 || self.commons.export.host.can_afford(extra * CLIENT_BYTES)
    }

    /// Gives a client its thread, or hangs up.
    fn admit(self: &Arc<Self>, session: Session) {
        let Ok(link) = Link::new(session.socket).map(Arc::new) else {
            return;
        };
        let mut clients = self.commons.peers.links.lock().unpoisoned();
        let has_room = clients.len() < MAX_CLIENTS;
        let Some(terms) = Terms::from_state(session.state).filter(|_| has_room) else {
            return link.cut();
        };
        let (reception, own_link) = (self.clone(), link.clone());
        let attend = move || reception.attend(&own_link, terms);
        match self.commons.export.spawn("nbd-client", attend) {
            Ok(_) => clients.push(link),
            Err(_) => link.cut(),
        }
    }

    fn attend(&self, link: &Arc<Link>, terms: Terms) {
        let session = self.converse(link, terms);
        if session.is_none() {
            link.cut();
            // What it has left on the slow lane must not outlive its place among the peers.
            link.fence.close();
        }
        self.parked.lock().unpoisoned().extend(session);
        let peers = &self.commons.peers;
        peers
            .links
            .lock()
            .unpoisoned()
            .retain(|other| !Arc::ptr_eq(other, link));
        peers.left.notify_all();
    }

    /// Serves a client until it leaves, or until it can be handed over.
    fn converse(&self, link: &Arc<Link>, terms: Terms) -> Option<Session> {
        let offer = &self.commons.offer;
        let terms = handshake::negotiate(link, offer, terms, handshake::TIME_LIMIT).ok()?;
        if terms.phase == Phase::Requests {
            let connection = Connection::new(link.clone(), self.commons.clone(), terms).ok()?;
            connection.serve().ok().filter(|&parked| parked)?;
        }
        Some(Session {
            socket: link.socket.try_clone().ok()?,
            state: terms.to_state(),
        })
    }
}
