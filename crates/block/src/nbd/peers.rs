//! The list of open connections. It keeps a dead connection's writes from overtaking newer ones.
//!
//! A client whose connection breaks repeats its unanswered writes on another connection, and carries on.
//! Writes that are still queued on the dead connection must reach the store before those, or never.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use denseram_linux::Unpoisoned;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::socket::Socket;

/// The most clients at once. Any further client is disconnected immediately.
pub(super) const MAX_CLIENTS: usize = 64;
/// A client may send requests and `NBD_CMD_DISC`, and close its socket without waiting. Those requests get
/// this long to finish before the connection is fenced.
const DISCONNECT_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Peers {
    /// Oldest first.
    pub sockets: Mutex<Vec<Arc<Socket>>>,
    /// Notified when a connection is removed from `sockets`.
    pub left: Condvar,
}

impl Peers {
    /// Returns once no connection that has hung up can change the store any more. The connection `own` calls
    /// this after it has received requests, and before it executes them.
    pub fn wait_for_dead(&self, own: &Socket) {
        while let Some(dead) = self.find_dead(own) {
            let is_listed = |sockets: &mut Vec<Arc<Socket>>| {
                sockets.iter().any(|socket| Arc::ptr_eq(socket, &dead))
            };
            drop(self.left.wait_timeout_while(
                self.sockets.lock().unpoisoned(),
                DISCONNECT_GRACE,
                is_listed,
            ));
            dead.fence.close();
        }
    }

    fn find_dead(&self, own: &Socket) -> Option<Arc<Socket>> {
        let sockets = self.sockets.lock().unpoisoned();
        if sockets.len() < 2 {
            return None;
        }
        let watch =
            |index: usize| PollFd::new(&sockets[index.min(sockets.len() - 1)].fd, PollFlags::RDHUP);
        let mut fds: [_; MAX_CLIENTS] = std::array::from_fn(watch);
        let fds = &mut fds[..sockets.len()];
        while poll(fds, Some(&Timespec::default())) == Err(rustix::io::Errno::INTR) {}
        let hung_up = sockets
            .iter()
            .zip(fds)
            .filter(|(_, fd)| !fd.revents().is_empty());
        // If `own` has hung up too, it waits only for older connections, so two never wait for each other.
        hung_up
            .map(|(socket, _)| socket)
            .take_while(|socket| !std::ptr::eq(socket.as_ref(), own))
            .find(|socket| !socket.fence.is_closed())
            .cloned()
    }
}
