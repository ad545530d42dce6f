//! Passes connected clients to the next server, through the mailbox: a socket pair that the keeper holds.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::peers::MAX_CLIENTS;

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_CLIENTS));

/// A client that is being handed from one server to the next. No byte of its next message has been read.
#[derive(Debug)]
pub(super) struct ClientSession {
    pub socket: OwnedFd,
    /// What was negotiated. Other versions of denseram read this value, so a bit's meaning must never change.
    ///
    /// | Bits | Meaning |
    /// |---|---|
    /// | 0-1 | what comes next: 0 our greeting, 1 the client's flags, 2 an option, 3 a request |
    /// | 2 | the client set `NBD_FLAG_C_NO_ZEROES` |
    /// | 3 | structured replies |
    /// | 4 | `base:allocation` is selected, as context 1 |
    /// | 5-63 | zero; a client with one of them set is disconnected |
    pub state: u64,
}

/// Sends all of the clients' sockets in one message, whose data is eight bytes of state for each client.
pub(super) fn send(mailbox: BorrowedFd, sessions: &[ClientSession]) {
    let states: Vec<u8> = sessions
        .iter()
        .flat_map(|session| session.state.to_le_bytes())
        .collect();
    let sockets: Vec<_> = sessions
        .iter()
        .map(|session| session.socket.as_fd())
        .collect();
    let mut room = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut enclosed = SendAncillaryBuffer::new(&mut room);
    if !sessions.is_empty() && enclosed.push(SendAncillaryMessage::ScmRights(&sockets)) {
        // If this fails, the clients see their connections close, as after a crash.
        let _ = sendmsg(
            mailbox,
            &[IoSlice::new(&states)],
            &mut enclosed,
            SendFlags::DONTWAIT,
        );
    }
}

pub(super) fn receive(mailbox: BorrowedFd) -> Vec<ClientSession> {
    let (mut states, mut room) = (
        [[0; 8]; MAX_CLIENTS],
        [MaybeUninit::uninit(); ANCILLARY_BYTES],
    );
    let mut enclosed = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = recvmsg(
        mailbox,
        &mut [IoSliceMut::new(states.as_flattened_mut())],
        &mut enclosed,
        flags,
    );
    let (Ok(_), Some(RecvAncillaryMessage::ScmRights(sockets))) =
        (received, enclosed.drain().next())
    else {
        return Vec::new();
    };
    sockets
        .zip(states)
        .map(|(socket, state)| ClientSession {
            socket,
            state: u64::from_le_bytes(state),
        })
        .collect()
}
