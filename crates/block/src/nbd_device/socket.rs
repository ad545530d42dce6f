//! Makes the NBD driver's socket, both at first and after the driver has abandoned one.
//!
//! The driver abandons its socket when it gets no memory for a send. The driver may take the very last free
//! page, but so may other code that runs in reclaim. A zram device, or zswap if someone turns it on again,
//! takes megabytes at once when its pool starts.
//!
//! Requests then wait for a new socket, and the worker exits. The supplier frees ballast, so that there is
//! memory for the restart. The keeper waits for the driver's receiving thread to end, empties the journal,
//! gives the driver a new socket, and forks a worker. Within 5 s, the driver resends the requests that were
//! in flight on the old socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, ensure};
use denseram_linux::process::is_hung_up;
use rustix::net::sockopt::set_socket_send_buffer_size_force;

/// The size in bytes of the socket's send buffers: more than the whole queue can hold, so the driver never
/// waits for room. A waiting sender could be interrupted in the middle of a message, which the driver has
/// mishandled.
const SOCKET_BYTES: usize = 256 << 20;
/// How long to wait for the driver's receiving thread to end: 30 steps of 50 ms. That is longer than a busy
/// real-time program can keep an ordinary thread from running. We sleep in steps, so that time spent in
/// system suspend does not count.
const RECEIVER_EXIT_WAIT: (u32, Duration) = (30, Duration::from_millis(50));

/// Makes a socket pair, and calls `give` to hand one end to the driver. Returns our end, and `give`'s result.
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
    // If the driver has no dead socket to replace, it reports success but does not keep the new one.
    ensure!(
        !is_hung_up(ours.as_fd()),
        "the NBD driver did not take the socket"
    );
    Ok((ours.into(), given))
}

/// Waits 1.5 s, so that the driver's receiving thread can read what is left in the dead socket, and end.
///
/// The driver accepts a new socket without waiting for that thread, which would then go on reading from the
/// new stream. We cannot see when the thread has ended. But it needs no memory and is ready to run, so a
/// fixed wait is enough.
pub fn let_receiver_end() {
    let (steps, step) = RECEIVER_EXIT_WAIT;
    (0..steps).for_each(|_| sleep(step));
}
