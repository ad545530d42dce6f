//! A batch: the request pieces that one thread handles together, and the buffer for their data.

use std::io;
use std::ops::Range;

use denseram_linux::memory::Buffer;
use denseram_store::Error;

use super::request::{ErrorReply, PAGE, RequestPiece, Task};
use crate::context::IoContext;
use crate::fence::Fence;

/// The most pieces in a batch. This is enough to share one system call among many requests. It is also small
/// enough that a client with a deep queue has replies to process while we do the next batch.
pub(super) const MAX_PIECES: usize = 16;
/// The most bytes of data in a batch.
pub(super) const LARGE_BUFFER: usize = 128 << 10;
/// The most bytes of data in a batch while other threads hold all of the large buffers.
pub(super) const SMALL_BUFFER: usize = 4 * PAGE;
/// The most bytes in one block status reply. The client asks again for the extents that did not fit.
pub(super) const STATUS_BYTES: usize = PAGE;

/// NBD_STATE_HOLE and NBD_STATE_ZERO.
const READS_AS_ZEROS: u32 = 3;

pub(super) struct BatchEntry {
    pub piece: RequestPiece,
    /// Where the piece's data lies in the batch's buffer.
    pub data: Range<usize>,
    /// True if the piece would have had to wait, and so has not been executed yet.
    pub blocked: bool,
}

pub(super) struct Batch {
    pub entries: Vec<BatchEntry>,
    pub buffer: Buffer,
    /// How many bytes of the buffer may be used: [`SMALL_BUFFER`] or [`LARGE_BUFFER`].
    pub capacity: usize,
    used: usize,
}

impl Batch {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            entries: Vec::with_capacity(MAX_PIECES),
            buffer: Buffer::new(LARGE_BUFFER)?,
            capacity: SMALL_BUFFER,
            used: 0,
        })
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.used = 0;
    }

    /// The unused part of the buffer.
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.buffer[self.used..self.capacity]
    }

    /// Adds a piece whose data is the first `bytes` bytes of [`room`](Self::room).
    pub fn push(&mut self, piece: RequestPiece, bytes: usize) {
        let data = self.used..self.used + bytes;
        self.used = data.end;
        self.entries.push(BatchEntry {
            piece,
            data,
            blocked: false,
        });
    }

    pub fn execute(&mut self, context: &mut IoContext, fence: &Fence) {
        for BatchEntry {
            piece,
            data,
            blocked,
        } in &mut self.entries
        {
            let bytes = &mut self.buffer[data.clone()];
            let result = match (piece.task, piece.request()) {
                (Task::Status { one_extent }, _) => describe(context, piece, bytes, one_extent)
                    .map(|length| data.end = data.start + length),
                (Task::LongRead, _) | (_, None) => continue,
                (_, Some(request)) => context.execute(request, bytes, Some(fence)),
            };
            *blocked = result == Err(Error::WouldBlock);
            piece.outcome = result.map_err(ErrorReply::of);
        }
    }
}

/// Fills `reply` with block status descriptors, and returns their total length in bytes.
fn describe(
    context: &mut IoContext,
    piece: &RequestPiece,
    reply: &mut [u8],
    one: bool,
) -> Result<usize, Error> {
    let (mut done, mut filled) = (0, 0);
    for descriptor in reply.chunks_exact_mut(8) {
        let extent = context.extent(piece.offset + done, u64::from(piece.length) - done)?;
        let state = if extent.has_data { 0 } else { READS_AS_ZEROS };
        descriptor[..4].copy_from_slice(&(extent.length as u32).to_be_bytes());
        descriptor[4..].copy_from_slice(&state.to_be_bytes());
        done += extent.length;
        filled += descriptor.len();
        if one || done == u64::from(piece.length) {
            break;
        }
    }
    Ok(filled)
}
