//! Validates NBD requests, and defines the pieces that they are split into. No other code checks a request.

use denseram_store::Error;

use super::negotiated::Negotiated;
pub(super) use crate::nbd_wire::RequestHeader as Header;
use crate::nbd_wire::*;
use crate::request::{BlockOperation, BlockRequest};

/// Requests are split at multiples of this many bytes, so that each page is read or written in one step.
pub(super) const PAGE: usize = 4096;
/// The longest read or write, in bytes.
pub(super) const MAX_PAYLOAD: u32 = 64 << 20;
/// The id of the `base:allocation` metadata context in our replies.
pub(super) const ALLOCATION_CONTEXT: u32 = 1;
/// HAS_FLAGS, SEND_FLUSH, SEND_FUA, SEND_TRIM, SEND_WRITE_ZEROES, CAN_MULTI_CONN, SEND_FAST_ZERO.
pub(super) const TRANSMISSION_FLAGS: u16 = 1 | 1 << 2 | 1 << 3 | 1 << 5 | 1 << 6 | 1 << 8 | 1 << 11;

const FLAG_FUA: u16 = 1;
const FLAG_NO_HOLE: u16 = 1 << 1;
const FLAG_REQ_ONE: u16 = 1 << 3;
const FLAG_FAST_ZERO: u16 = 1 << 4;

/// An NBD error number, and a message for the clients that use structured replies.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct ErrorReply(pub u32, pub &'static str);

pub(super) type PieceOutcome = Result<(), &'static ErrorReply>;

const PAST_THE_END: &str = "the range ends past the end of the export";

impl ErrorReply {
    pub fn of(error: Error) -> &'static Self {
        match error {
            Error::OutOfRange => &Self(EINVAL, PAST_THE_END),
            Error::NoSpace => &Self(ENOSPC, "the device is at its memory limit; trim to go on"),
            Error::Fenced => &Self(
                EIO,
                "this connection was closed, and another has taken over",
            ),
            Error::Damaged | Error::Swept => &Self(EIO, "a stored page is damaged"),
            Error::Backing | Error::WouldBlock => &Self(EIO, "the backing store cannot be read"),
            _ => &Self(EIO, "the request failed"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    Read,
    /// A read that is longer than the buffer, from a client without structured replies. It cannot be split,
    /// because its reply must be one unbroken stream.
    LongRead,
    Write,
    Discard,
    Status {
        one_extent: bool,
    },
    /// A flush, which RAM does not need, or a refused request.
    ReplyOnly,
}

/// A whole request, or as much of a long request as one thread handles at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct RequestPiece {
    pub task: Task,
    pub cookie: u64,
    /// Our own number for the request. The cookie will not do, since a client may use one cookie twice.
    pub id: u32,
    pub offset: u64,
    pub length: u32,
    /// The length in bytes of the whole request.
    pub whole: u32,
    pub outcome: PieceOutcome,
}

impl RequestPiece {
    /// The request to execute on the store. `None` unless the piece is a read, write or discard.
    pub fn request(&self) -> Option<BlockRequest> {
        let operation = match self.task {
            Task::Read | Task::LongRead => BlockOperation::Read,
            Task::Write => BlockOperation::Write,
            Task::Discard => BlockOperation::Discard,
            Task::Status { .. } | Task::ReplyOnly => return None,
        };
        Some(BlockRequest {
            operation,
            offset: self.offset,
            length: self.length.into(),
        })
    }

    /// How many bytes from the start of this piece fit in `room` bytes, without splitting a page.
    pub fn bytes_that_fit(&self, room: usize) -> usize {
        if self.length as usize <= room {
            return self.length as usize;
        }
        let past_boundary = (self.offset + room as u64) % PAGE as u64;
        room.saturating_sub(past_boundary as usize)
    }

    /// Splits the piece into its first `length` bytes and the rest. The rest is `None` if it would be empty.
    pub fn split(self, length: u32) -> (Self, Option<Self>) {
        let rest = Self {
            offset: self.offset + u64::from(length),
            length: self.length - length,
            ..self
        };
        (Self { length, ..self }, (rest.length > 0).then_some(rest))
    }
}

impl Header {
    pub(super) fn to_piece(&self, id: u32, negotiated: Negotiated, size: u64) -> RequestPiece {
        let task = self.check(negotiated, size);
        RequestPiece {
            task: task.unwrap_or(Task::ReplyOnly),
            cookie: self.cookie.get(),
            id,
            offset: self.offset.get(),
            length: self.length.get(),
            whole: self.length.get(),
            outcome: task.map(drop),
        }
    }

    fn check(&self, negotiated: Negotiated, size: u64) -> Result<Task, &'static ErrorReply> {
        let (command, flags) = (self.command.get(), self.flags.get());
        let (offset, length) = (self.offset.get(), self.length.get());
        let one_extent = flags & FLAG_REQ_ONE != 0;
        let (task, own_flags) = match command {
            CMD_READ => (Task::Read, 0),
            CMD_WRITE => (Task::Write, 0),
            CMD_FLUSH => (Task::ReplyOnly, 0),
            CMD_TRIM => (Task::Discard, 0),
            CMD_WRITE_ZEROES => (Task::Discard, FLAG_NO_HOLE | FLAG_FAST_ZERO),
            CMD_BLOCK_STATUS if negotiated.allocation => {
                (Task::Status { one_extent }, FLAG_REQ_ONE)
            }
            CMD_BLOCK_STATUS => {
                return Err(&ErrorReply(EINVAL, "base:allocation was not selected"));
            }
            _ => return Err(&ErrorReply(EINVAL, "this command is not supported")),
        };
        let outside = offset > size || u64::from(length) > size - offset;
        Err(match command {
            _ if flags & !(own_flags | FLAG_FUA) != 0 => {
                &ErrorReply(EINVAL, "a flag does not go with this command")
            }
            CMD_FLUSH if offset == 0 && length == 0 => return Ok(task),
            CMD_FLUSH => &ErrorReply(EINVAL, "a flush takes no range"),
            CMD_READ | CMD_WRITE if length > MAX_PAYLOAD => {
                &ErrorReply(EINVAL, "the request is longer than the maximum block size")
            }
            CMD_WRITE | CMD_WRITE_ZEROES if outside => &ErrorReply(ENOSPC, PAST_THE_END),
            _ if outside => &ErrorReply(EINVAL, PAST_THE_END),
            _ if length == 0 => &ErrorReply(EINVAL, "the range is empty"),
            _ => return Ok(task),
        })
    }
}
