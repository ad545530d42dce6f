//! The open connections, and the order between one that has died and the others.
//!
//! A client whose connection breaks repeats its unanswered writes on another, and goes on. What
//! the dead connection still holds must land before that, or never.

use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::MAX_CLIENTS;
use super::link::Link;
use crate::sys::Unpoisoned;

/// A client may send requests and `NBD_CMD_DISC`, and leave. Those have this long to be done.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Peers {
    /// Oldest first.
    pub links: Mutex<Vec<Arc<Link>>>,
    pub left: Condvar,
}

impl Peers {
    /// Returns once no connection that has hung up can change the store. `own` calls it between
    /// receiving requests and doing them.
    pub fn outwait_dead(&self, own: &Link) {
        while let Some(dead) = self.find_dead(own) {
            let is_listed =
                |links: &mut Vec<Arc<Link>>| links.iter().any(|link| Arc::ptr_eq(link, &dead));
            drop(
                self.left
                    .wait_timeout_while(self.links.lock().unpoisoned(), GRACE, is_listed),
            );
            dead.fence.close();
        }
    }

    fn find_dead(&self, own: &Link) -> Option<Arc<Link>> {
        let links = self.links.lock().unpoisoned();
        if links.len() < 2 {
            return None;
        }
        let watch =
            |index: usize| PollFd::new(&links[index.min(links.len() - 1)].socket, PollFlags::RDHUP);
        let mut sockets: [_; MAX_CLIENTS] = std::array::from_fn(watch);
        let sockets = &mut sockets[..links.len()];
        while poll(sockets, Some(&Timespec::default())) == Err(rustix::io::Errno::INTR) {}
        let hung_up = links
            .iter()
            .zip(sockets)
            .filter(|(_, socket)| !socket.revents().is_empty());
        // One that is dead itself waits only for older ones, so two never wait for each other.
        hung_up
            .map(|(link, _)| link)
            .take_while(|link| !std::ptr::eq(link.as_ref(), own))
            .find(|link| !link.fence.is_closed())
            .cloned()
    }
}
