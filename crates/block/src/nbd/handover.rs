//! Passes connected clients to the next server, through the mailbox: a socket pair that the keeper holds.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::{ClientSession, MAX_CLIENTS};

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_CLIENTS));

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
