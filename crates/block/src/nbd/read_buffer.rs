//! Buffers the bytes that have been read from a client's socket and are not yet part of a batch.

use std::io;

use denseram_linux::memory::Buffer;

use super::request::PAGE;
use super::socket::Socket;

const CAPACITY: usize = 5 * PAGE;

/// No method blocks: each works with the bytes that have already arrived.
pub(super) struct ReadBuffer {
    buffer: Buffer,
    start: usize,
    end: usize,
    /// True once the socket was found empty, when another read would only waste a system call.
    would_block: bool,
    /// True if reading ahead is forbidden, because the socket is about to be handed to the next server.
    exact: bool,
    /// True once the client will send no more.
    pub ended: bool,
}

impl ReadBuffer {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            buffer: Buffer::new(CAPACITY)?,
            start: 0,
            end: 0,
            would_block: false,
            exact: false,
            ended: false,
        })
    }

    /// Starts a new batch, and allows the socket to be read again. `exact` forbids reading ahead.
    pub fn begin(&mut self, exact: bool) {
        (self.would_block, self.exact) = (self.ended, exact);
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// True if the buffer is empty, and the last read emptied the socket too.
    pub fn is_drained(&self) -> bool {
        self.is_empty() && self.would_block
    }

    /// Fills as much of `target` as it can, and returns the number of bytes.
    pub fn take(&mut self, socket: &Socket, target: &mut [u8]) -> usize {
        let mut filled = self.take_held(target);
        let missing = &mut target[filled..];
        if self.exact || missing.len() > PAGE {
            filled += receive(socket, missing, &mut self.would_block, &mut self.ended);
        } else if !missing.is_empty() {
            self.start = 0;
            self.end = receive(
                socket,
                &mut self.buffer,
                &mut self.would_block,
                &mut self.ended,
            );
            filled += self.take_held(missing);
        }
        filled
    }

    /// Returns `bytes` to the buffer. They must be the last bytes of a `take` that came up short, and so left
    /// the buffer empty. They must be less than a page.
    pub fn put_back(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            assert!(self.is_empty());
            self.buffer[..bytes.len()].copy_from_slice(bytes);
            (self.start, self.end) = (0, bytes.len());
        }
    }

    pub fn release_buffers(&mut self) {
        if self.is_empty() {
            self.buffer.release();
        }
    }

    fn take_held(&mut self, target: &mut [u8]) -> usize {
        let count = target.len().min(self.end - self.start);
        target[..count].copy_from_slice(&self.buffer[self.start..][..count]);
        self.start += count;
        count
    }
}

fn receive(socket: &Socket, target: &mut [u8], would_block: &mut bool, ended: &mut bool) -> usize {
    if *would_block || target.is_empty() {
        return 0;
    }
    let received = socket.receive(target);
    *ended = received.is_err();
    let count = received.unwrap_or(0);
    *would_block = count < target.len();
    count
}
