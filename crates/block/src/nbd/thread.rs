//! The work of one thread of a connection: fill a batch, execute it, and send the replies.

use std::io::{self, IoSlice};
use std::iter;
use std::sync::atomic::Ordering::SeqCst;

use denseram_linux::Unpoisoned;

use super::batch::{Batch, BatchEntry, LARGE_BUFFER, SMALL_BUFFER};
use super::channel::ClientChannel;
use super::deferred::MAX_DEFERRED;
use super::reader::BatchEnd;
use super::request::{ErrorReply, RequestPiece, Task};
use super::shared::ServerResources;

pub(super) struct ConnectionThread {
    batch: Batch,
    /// Whether the thread has touched its buffers since it last released them.
    pub holds_memory: bool,
}

impl ConnectionThread {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            batch: Batch::new()?,
            holds_memory: false,
        })
    }

    /// Claims a large buffer if one is left. True if the thread has a large buffer afterwards.
    pub fn grow_buffer(&mut self, shared: &ServerResources) -> bool {
        if self.batch.capacity == SMALL_BUFFER && shared.claim_large_buffer() {
            self.batch.capacity = LARGE_BUFFER;
        }
        self.holds_memory = true;
        self.batch.capacity == LARGE_BUFFER
    }

    pub fn release_buffers(&mut self, shared: &ServerResources) {
        self.batch.buffer.release();
        if self.batch.capacity == LARGE_BUFFER {
            shared.return_large_buffer();
        }
        (self.batch.capacity, self.holds_memory) = (SMALL_BUFFER, false);
        shared.release_buffers();
    }

    /// Serves one batch, and returns why the batch ended. `None` if nothing was served, because too many of
    /// the connection's pieces are on the blocking queue. If the batch is full, calls `wake_helper` before
    /// executing the batch, since more requests may be waiting.
    pub fn serve_batch(
        &mut self,
        channel: &ClientChannel,
        wake_helper: impl FnOnce(),
    ) -> Option<BatchEnd> {
        let ClientChannel { socket, shared, .. } = channel;
        if socket.deferred.load(SeqCst) >= MAX_DEFERRED {
            return None;
        }
        let batch = &mut self.batch;
        batch.clear();
        let end = channel.reader.lock().unpoisoned().fill(socket, batch);
        if batch.entries.is_empty() {
            return Some(end);
        }
        if end == BatchEnd::Full {
            wake_helper();
        }
        shared.peers.wait_for_dead(socket);
        shared
            .contexts
            .with(|context| batch.execute(context, &socket.fence));

        let Batch {
            entries, buffer, ..
        } = batch;
        let is_long = |entry: &&BatchEntry| entry.piece.task == Task::LongRead;
        let done = entries.iter().filter(|e| !e.blocked && !is_long(e));
        let replies = done.map(|entry| (&entry.piece, &buffer[entry.data.clone()]));
        channel.writer.lock().unpoisoned().send(socket, replies);
        for entry in entries.iter().filter(|entry| entry.blocked) {
            let data = &buffer[entry.data.clone()];
            channel
                .deferred
                .defer(&shared.blocking, &shared.pending_writes, entry.piece, data);
        }
        for entry in entries.iter().filter(is_long) {
            stream(channel, entry.piece, &mut buffer[entry.data.clone()]);
        }
        Some(end)
    }
}

/// Sends a simple reply to a read that is longer than `buffer`.
///
/// Once such a reply has begun, the only way to report an error is to disconnect. So the whole range is read
/// once before anything is sent. A bad page then fails only this request, and not the connection.
fn stream(channel: &ClientChannel, mut piece: RequestPiece, buffer: &mut [u8]) {
    let ClientChannel { socket, shared, .. } = channel;
    let capacity = buffer.len();
    let split = move |piece: RequestPiece| piece.split(piece.bytes_that_fit(capacity) as u32);
    let (first, rest) = split(piece);
    let later = iter::successors(rest.map(split), |(_, rest)| rest.map(split));
    let later = later.map(|(part, _)| part);
    let read = |part: RequestPiece, buffer: &mut [u8]| {
        shared.read_blocking(part.offset, &mut buffer[..part.length as usize])
    };

    let mut first_pass = later.clone().chain([first]);
    let result = first_pass.try_for_each(|part| read(part, buffer));
    piece.outcome = result.map_err(ErrorReply::of);
    let mut writer = channel.writer.lock().unpoisoned();
    writer.send(
        socket,
        iter::once((&piece, &buffer[..first.length as usize])),
    );
    for part in later.take_while(|_| result.is_ok() && !socket.is_disconnected()) {
        match read(part, buffer) {
            Ok(()) => socket.send(&mut [IoSlice::new(&buffer[..part.length as usize])]),
            Err(_) => socket.disconnect(),
        }
    }
}
