//! NBD's fixed newstyle handshake. It never reads ahead, so the socket can be handed to the next server
//! between any two messages.

use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use super::negotiated::{HandshakePhase, Negotiated};
use super::options::{Answer, ExportInfo};
use super::socket::{Disconnected, Socket};

/// The time allowed for the whole handshake, so that a silent client cannot hold a connection for ever.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_OPTION_BYTES: usize = 64 << 10;

const OPTION_MAGIC: &[u8] = b"IHAVEOPT";
const FIXED_NEWSTYLE: u32 = 1;
const NO_ZEROES: u32 = 2;
/// The two magic numbers, followed by the flags `FIXED_NEWSTYLE | NO_ZEROES`.
const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\0\x03";

/// Continues the handshake from the state `negotiated`. Returns the new state once the handshake is complete,
/// or once the server is stopping.
pub(super) fn negotiate(
    socket: &Socket,
    export_info: &ExportInfo,
    mut negotiated: Negotiated,
    limit: Duration,
) -> Result<Negotiated, Disconnected> {
    let deadline = Instant::now() + limit;
    let handshake = Handshake { socket, deadline };
    while !socket.is_stopping() {
        match negotiated.phase {
            HandshakePhase::Requests => break,
            HandshakePhase::New => {
                handshake.send(GREETING)?;
                negotiated.phase = HandshakePhase::Greeted;
            }
            _ if !handshake.next_message()? => break,
            HandshakePhase::Greeted => handshake.flags(&mut negotiated)?,
            HandshakePhase::Options => handshake.option(export_info, &mut negotiated)?,
        }
    }
    Ok(negotiated)
}

struct Handshake<'a> {
    socket: &'a Socket,
    deadline: Instant,
}

impl Handshake<'_> {
    /// Waits until a message begins. False if the server stops first.
    fn next_message(&self) -> Result<bool, Disconnected> {
        while !self.socket.is_stopping() {
            self.wait(PollFlags::IN)?;
            let peek = net::RecvFlags::PEEK | net::RecvFlags::DONTWAIT;
            if net::recv(&self.socket.fd, &mut [0], peek) != Err(Errno::AGAIN) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn flags(&self, negotiated: &mut Negotiated) -> Result<(), Disconnected> {
        let flags = self.word()?;
        if flags & !(FIXED_NEWSTYLE | NO_ZEROES) != 0 {
            return Err(Disconnected);
        }
        negotiated.no_zeroes = flags & NO_ZEROES != 0;
        negotiated.phase = HandshakePhase::Options;
        Ok(())
    }

    fn option(
        &self,
        export_info: &ExportInfo,
        negotiated: &mut Negotiated,
    ) -> Result<(), Disconnected> {
        if self.receive(OPTION_MAGIC.len())? != OPTION_MAGIC {
            return Err(Disconnected);
        }
        let (option, length) = (self.word()?, self.word()? as usize);
        let data = (length <= MAX_OPTION_BYTES).then(|| self.receive(length));
        let answer = Answer::new(
            export_info,
            negotiated,
            option,
            data.transpose()?.as_deref(),
        );
        self.send(&answer.bytes)?;
        if answer.hang_up {
            Err(Disconnected)
        } else {
            Ok(())
        }
    }

    fn word(&self) -> Result<u32, Disconnected> {
        let bytes = self.receive(4)?.try_into().or(Err(Disconnected))?;
        Ok(u32::from_be_bytes(bytes))
    }

    fn receive(&self, length: usize) -> Result<Vec<u8>, Disconnected> {
        let (mut bytes, mut filled) = (vec![0; length], 0);
        while filled < length {
            match self.socket.receive(&mut bytes[filled..])? {
                0 => self.wait(PollFlags::IN)?,
                count => filled += count,
            }
        }
        Ok(bytes)
    }

    fn send(&self, mut bytes: &[u8]) -> Result<(), Disconnected> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        while !bytes.is_empty() {
            match net::send(&self.socket.fd, bytes, flags) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT)?,
                Err(_) => return Err(Disconnected),
            }
        }
        Ok(())
    }

    fn wait(&self, events: PollFlags) -> Result<(), Disconnected> {
        let left = self.deadline.checked_duration_since(Instant::now());
        self.socket
            .wait(Some(events), Some(left.ok_or(Disconnected)?));
        Ok(())
    }
}
