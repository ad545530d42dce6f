//! Formats and sends replies. The pieces of a request finish in any order, and the last one to finish
//! completes the reply.

use std::io::IoSlice;

use super::batch::MAX_PIECES;
use super::request::{ALLOCATION_CONTEXT, ErrorReply, PieceOutcome, RequestPiece, Task};
use super::socket::Socket;
use crate::nbd_wire::SIMPLE_REPLY_MAGIC;

const STRUCTURED_MAGIC: u32 = 0x668e_33ef;

const TYPE_OFFSET_DATA: u16 = 1;
const TYPE_BLOCK_STATUS: u16 = 5;
const TYPE_ERROR: u16 = 1 << 15 | 1;

/// The longest reply header, in bytes. It has room for a chunk's header plus an offset or an error code.
const MAX_HEAD_BYTES: usize = 28;

/// A request of which some pieces, but not all, have finished.
struct PartlyAnswered {
    id: u32,
    /// The bytes of the request whose pieces have not finished yet.
    missing: u32,
    outcome: PieceOutcome,
}

pub(super) struct ReplyWriter {
    structured: bool,
    unfinished: Vec<PartlyAnswered>,
}

impl ReplyWriter {
    /// The writer never allocates while at most `unfinished` requests are partly answered.
    pub fn new(structured: bool, unfinished: usize) -> Self {
        Self {
            structured,
            unfinished: Vec::with_capacity(unfinished),
        }
    }

    /// Answers up to [`MAX_PIECES`] finished pieces with one system call.
    pub fn send<'a>(
        &mut self,
        socket: &Socket,
        finished: impl Iterator<Item = (&'a RequestPiece, &'a [u8])>,
    ) {
        let mut replies = [(ReplyHeader::default(), &[][..]); MAX_PIECES];
        for (reply, (piece, data)) in replies.iter_mut().zip(finished) {
            *reply = self.reply(piece, data);
        }
        let (mut parts, mut count) = ([IoSlice::new(&[]); 2 * MAX_PIECES], 0);
        let bytes = replies.iter().flat_map(|(head, tail)| [head.bytes(), tail]);
        for part in bytes.filter(|part| !part.is_empty()) {
            parts[count] = IoSlice::new(part);
            count += 1;
        }
        socket.send(&mut parts[..count]);
    }

    fn reply<'a>(&mut self, piece: &RequestPiece, data: &'a [u8]) -> (ReplyHeader, &'a [u8]) {
        let ending = self.finish(piece);
        let chunk = |kind, prefix: &[u8], tail: &'a [u8]| {
            let head = ReplyHeader::default()
                .with(&STRUCTURED_MAGIC.to_be_bytes())
                .with(&u16::from(ending.is_some()).to_be_bytes())
                .with(&u16::to_be_bytes(kind))
                .with(&piece.cookie.to_be_bytes())
                .with(&((prefix.len() + tail.len()) as u32).to_be_bytes());
            (head.with(prefix), tail)
        };
        let simple = |error: u32, tail: &'a [u8]| {
            let head = ReplyHeader::default()
                .with(&SIMPLE_REPLY_MAGIC.to_be_bytes())
                .with(&error.to_be_bytes());
            (head.with(&piece.cookie.to_be_bytes()), tail)
        };
        match (ending, piece.task) {
            (Some(Err(&ErrorReply(error, message))), _) if self.structured => {
                let prefix = ReplyHeader::default()
                    .with(&error.to_be_bytes())
                    .with(&(message.len() as u16).to_be_bytes());
                chunk(TYPE_ERROR, prefix.bytes(), message.as_bytes())
            }
            (Some(Err(&ErrorReply(error, _))), _) => simple(error, &[]),
            (_, Task::Read) if self.structured && piece.outcome.is_ok() => {
                chunk(TYPE_OFFSET_DATA, &piece.offset.to_be_bytes(), data)
            }
            (None, _) => (ReplyHeader::default(), &[]),
            (_, Task::Read | Task::LongRead) => simple(0, data),
            (_, Task::Status { .. }) => {
                chunk(TYPE_BLOCK_STATUS, &ALLOCATION_CONTEXT.to_be_bytes(), data)
            }
            (_, Task::Write | Task::Discard | Task::ReplyOnly) => simple(0, &[]),
        }
    }

    /// Records that `piece` has finished. Returns the outcome of the whole request, or `None` while other
    /// pieces are outstanding.
    fn finish(&mut self, piece: &RequestPiece) -> Option<PieceOutcome> {
        if piece.length == piece.whole {
            return Some(piece.outcome);
        }
        let known = self.unfinished.iter().position(|t| t.id == piece.id);
        let index = known.unwrap_or_else(|| {
            self.unfinished.push(PartlyAnswered {
                id: piece.id,
                missing: piece.whole,
                outcome: Ok(()),
            });
            self.unfinished.len() - 1
        });
        let request = &mut self.unfinished[index];
        request.missing -= piece.length;
        request.outcome = request.outcome.and(piece.outcome);
        (request.missing == 0).then(|| self.unfinished.swap_remove(index).outcome)
    }
}

/// The bytes of a reply that come before its data.
#[derive(Clone, Copy, Default)]
struct ReplyHeader {
    buffer: [u8; MAX_HEAD_BYTES],
    length: usize,
}

impl ReplyHeader {
    fn with(mut self, bytes: &[u8]) -> Self {
        self.buffer[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
        self
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }
}
