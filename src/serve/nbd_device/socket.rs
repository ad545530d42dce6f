//! The driver's socket, and a new one when the driver has given it up.
//!
//! The driver does that when a send gets no memory. It may take the very last page, but so may others
//! in reclaim: zswap and zram take megabytes at once when their pools start. Requests then wait for a
//! new socket, and those that were in flight are sent again at their next timeout.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::net::sockopt::set_socket_send_buffer_size_force;

use crate::sys::process::is_hung_up;

/// More than the queue can ever put in the socket. A sender that waited for room could be
/// interrupted in mid-message, which the driver has mishandled.
const SOCKET_BYTES: usize = 256 << 20;
/// Longer than a busy real-time program can keep an ordinary thread waiting. It passes in steps, so
/// that a suspend does not count.
const RECEIVER_ENDS_IN: (u32, Duration) = (30, Duration::from_millis(50));

/// Makes a socket pair, has `give` hand one end to the driver, and returns ours.
pub fn connect<T>(
    give: impl FnOnce(BorrowedFd) -> anyhow::Result<T>,
) -> anyhow::Result<(OwnedFd, T)> {
    let (ours, theirs) = UnixStream::pair()?;
    for socket in [&ours, &theirs] {
        set_socket_send_buffer_size_force(socket, SOCKET_BYTES)
            .context("an NBD device needs CAP_NET_ADMIN, to size its socket")?;
    }
    let given = give(theirs.as_fd())?;
    drop(theirs);
    // A driver that sees no dead socket reports success, and takes none.
    ensure!(
        !is_hung_up(ours.as_fd()),
        "the NBD driver did not take the socket"
    );
    Ok((ours.into(), given))
}

/// Gives the driver's thread for a dead socket the time to read what is left there, and end.
///
/// The driver does not wait for that thread before it takes a new socket, and would let it read on in
/// the new stream. Nothing shows when it has ended, but it needs no memory and is ready to run.
pub fn let_receiver_end() {
    let (steps, step) = RECEIVER_ENDS_IN;
    (0..steps).for_each(|_| sleep(step));
}
