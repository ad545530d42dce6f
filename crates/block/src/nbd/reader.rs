//! Parses the bytes from a client into batches of request pieces, without ever waiting for the client.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};

use super::batch::{Batch, MAX_PIECES, STATUS_BYTES};
use super::negotiated::Negotiated;
use super::read_buffer::ReadBuffer;
use super::request::{Header, MAX_PAYLOAD, RequestPiece, Task};
use super::socket::Socket;

/// Why no more pieces were added to a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BatchEnd {
    /// The batch is full, and there is work for another.
    Full,
    /// More bytes must arrive from the client first.
    NeedsInput,
    /// The server is stopping, and the socket's next byte begins a request.
    Stopping,
    /// There will be no more requests.
    Ended,
}

pub(super) struct RequestReader {
    pub buffer: ReadBuffer,
    negotiated: Negotiated,
    size: u64,
    last_id: u32,
    /// The part of the current request that is not in any batch yet.
    rest: Option<RequestPiece>,
    /// How many bytes of a refused write's data must still be read and thrown away.
    bytes_to_skip: u32,
    ended: bool,
}

impl RequestReader {
    pub fn new(negotiated: Negotiated, size: u64) -> io::Result<Self> {
        Ok(Self {
            buffer: ReadBuffer::new()?,
            negotiated,
            size,
            last_id: 0,
            rest: None,
            bytes_to_skip: 0,
            ended: false,
        })
    }

    /// Fills an empty batch.
    pub fn fill(&mut self, socket: &Socket, batch: &mut Batch) -> BatchEnd {
        let stopping = socket.is_stopping();
        self.buffer.begin(stopping);
        while !self.ended {
            match self.advance(socket, batch, stopping) {
                Continue(()) => {}
                Break(BatchEnd::NeedsInput) if self.buffer.ended => self.ended = true,
                Break(end) => return end,
            }
        }
        BatchEnd::Ended
    }

    fn advance(
        &mut self,
        socket: &Socket,
        batch: &mut Batch,
        stopping: bool,
    ) -> ControlFlow<BatchEnd> {
        if self.rest.is_none() && self.bytes_to_skip == 0 {
            if stopping && self.buffer.is_empty() {
                return Break(BatchEnd::Stopping);
            }
            if self.buffer.is_drained() {
                return Break(BatchEnd::NeedsInput);
            }
        }
        if batch.entries.len() == MAX_PIECES {
            return Break(BatchEnd::Full);
        }
        if self.bytes_to_skip > 0 {
            return self.skip(socket, batch.room());
        }
        match self.rest {
            None => self.header(socket, batch),
            Some(piece) if piece.task == Task::Write => self.write(socket, batch, piece),
            Some(piece) => self.other(batch, piece),
        }
    }

    fn header(&mut self, socket: &Socket, batch: &mut Batch) -> ControlFlow<BatchEnd> {
        let mut bytes = [0; size_of::<Header>()];
        let count = self.buffer.take(socket, &mut bytes);
        if count < bytes.len() {
            self.buffer.put_back(&bytes[..count]);
            return Break(BatchEnd::NeedsInput);
        }
        let header: Header = zerocopy::transmute!(bytes);
        if header.is_last() {
            self.ended = true;
            return Continue(());
        }
        self.last_id = self.last_id.wrapping_add(1);
        let piece = header.to_piece(self.last_id, self.negotiated, self.size);
        if piece.outcome.is_err() {
            self.bytes_to_skip = header.payload();
        }
        // Normally the error is sent after the write's data has been read, because clients expect no reply
        // while they are sending. But a client may never send this much data, so reply at once.
        if self.bytes_to_skip > MAX_PAYLOAD {
            batch.push(piece, 0);
        } else {
            self.rest = Some(piece);
        }
        Continue(())
    }

    fn skip(&mut self, socket: &Socket, scratch: &mut [u8]) -> ControlFlow<BatchEnd> {
        let wanted = scratch.len().min(self.bytes_to_skip as usize);
        let count = self.buffer.take(socket, &mut scratch[..wanted]);
        self.bytes_to_skip -= count as u32;
        match self.bytes_to_skip {
            0 => Continue(()),
            _ if count < wanted => Break(BatchEnd::NeedsInput),
            _ => Break(BatchEnd::Full),
        }
    }

    fn write(
        &mut self,
        socket: &Socket,
        batch: &mut Batch,
        piece: RequestPiece,
    ) -> ControlFlow<BatchEnd> {
        let room = batch.room();
        let wanted = piece.bytes_that_fit(room.len());
        if wanted == 0 {
            return Break(BatchEnd::Full);
        }
        let count = self.buffer.take(socket, &mut room[..wanted]);
        let usable = piece.bytes_that_fit(count);
        self.buffer.put_back(&room[usable..count]);
        if usable > 0 {
            self.push_first(batch, piece, usable);
        }
        if count < wanted {
            return Break(BatchEnd::NeedsInput);
        }
        Continue(())
    }

    fn other(&mut self, batch: &mut Batch, mut piece: RequestPiece) -> ControlFlow<BatchEnd> {
        let (room, length) = (batch.room().len(), piece.length as usize);
        let bytes = match piece.task {
            Task::Read if length <= batch.capacity => length,
            Task::Read if self.negotiated.structured => {
                return match piece.bytes_that_fit(room) {
                    0 => Break(BatchEnd::Full),
                    bytes_that_fit => {
                        self.push_first(batch, piece, bytes_that_fit);
                        Continue(())
                    }
                };
            }
            Task::Read => {
                piece.task = Task::LongRead;
                batch.capacity
            }
            Task::Status { .. } => STATUS_BYTES,
            _ => 0,
        };
        if bytes > room {
            return Break(BatchEnd::Full);
        }
        batch.push(piece, bytes);
        self.rest = None;
        Continue(())
    }

    fn push_first(&mut self, batch: &mut Batch, piece: RequestPiece, length: usize) {
        let (first, rest) = piece.split(length as u32);
        batch.push(first, length);
        self.rest = rest;
    }
}
