//! Tracks the request pieces that one connection has passed to the blocking queue.
//!
//! The blocking queue serves every client, so its threads must never block on one client's socket. They only
//! hand each result back, and the connection's own thread sends the reply.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use denseram_linux::Unpoisoned;
use denseram_linux::memory::Buffer;
use denseram_store::Error;

use super::batch::LARGE_BUFFER;
use super::request::{ErrorReply, RequestPiece, Task};
use super::socket::Socket;
use crate::blocking::{BlockingQueue, Completion};
use crate::pending_writes::{PendingWrite, PendingWrites};
use crate::request::BlockRequest;

/// A connection takes no new request while this many of its pieces are deferred.
pub(super) const MAX_DEFERRED: usize = 256;
/// The most reads that one connection has on the blocking queue at once.
pub(super) const READS_AT_ONCE: usize = 2;

pub(super) struct DeferredPiece {
    owner: Arc<DeferredPieces>,
    piece: RequestPiece,
    payload: PiecePayload,
}

enum PiecePayload {
    Read(Buffer),
    Change(PendingWrite),
}

impl Completion for DeferredPiece {
    fn payload(&mut self) -> &mut [u8] {
        match &mut self.payload {
            PiecePayload::Read(buffer) => buffer,
            PiecePayload::Change(data) => data.bytes(),
        }
    }

    fn complete(self, _: BlockRequest, result: Result<(), Error>) {
        let piece = RequestPiece {
            outcome: result.map_err(ErrorReply::of),
            ..self.piece
        };
        let buffer = match self.payload {
            PiecePayload::Read(buffer) => Some(buffer),
            PiecePayload::Change(_) => None,
        };
        self.owner
            .queues
            .lock()
            .unpoisoned()
            .finished
            .push_back((piece, buffer));
        self.owner.socket.wake_up.wake();
    }
}

struct Queues {
    /// Deferred reads that wait for a free buffer.
    reads: VecDeque<RequestPiece>,
    buffers: Vec<Buffer>,
    finished: VecDeque<(RequestPiece, Option<Buffer>)>,
}

pub(super) struct DeferredPieces {
    socket: Arc<Socket>,
    queues: Mutex<Queues>,
}

impl DeferredPieces {
    /// Never allocates while at most `capacity` pieces are deferred.
    pub fn new(socket: Arc<Socket>, capacity: usize) -> io::Result<Arc<Self>> {
        let buffers = (0..READS_AT_ONCE).map(|_| Buffer::new(LARGE_BUFFER));
        let queues = Mutex::new(Queues {
            reads: VecDeque::with_capacity(capacity),
            buffers: buffers.collect::<io::Result<_>>()?,
            finished: VecDeque::with_capacity(capacity),
        });
        Ok(Arc::new(Self { socket, queues }))
    }

    /// Passes a piece that would block to the blocking queue. For a write or discard, this blocks while too
    /// many other writes are pending.
    pub fn defer(
        self: &Arc<Self>,
        blocking: &BlockingQueue<DeferredPiece>,
        pending_writes: &Arc<PendingWrites>,
        piece: RequestPiece,
        data: &[u8],
    ) {
        self.socket.deferred.fetch_add(1, SeqCst);
        if piece.task == Task::Read {
            let mut queues = self.queues.lock().unpoisoned();
            queues.reads.push_back(piece);
            self.start_read(blocking, &mut queues);
        } else {
            self.submit(
                blocking,
                piece,
                PiecePayload::Change(pending_writes.hold(data)),
            );
        }
    }

    /// Calls `answer` with each piece that the blocking queue has finished, and with its data if it is a
    /// read.
    pub fn collect(
        self: &Arc<Self>,
        blocking: &BlockingQueue<DeferredPiece>,
        mut answer: impl FnMut(&RequestPiece, &[u8]),
    ) {
        let next = || self.queues.lock().unpoisoned().finished.pop_front();
        while let Some((piece, buffer)) = next() {
            if let Some(mut buffer) = buffer {
                answer(&piece, &buffer[..piece.length as usize]);
                buffer.release();
                let mut queues = self.queues.lock().unpoisoned();
                queues.buffers.push(buffer);
                self.start_read(blocking, &mut queues);
            } else {
                answer(&piece, &[]);
            }
            self.socket.deferred.fetch_sub(1, SeqCst);
        }
    }

    fn start_read(self: &Arc<Self>, blocking: &BlockingQueue<DeferredPiece>, queues: &mut Queues) {
        if let Some(&piece) = queues.reads.front()
            && let Some(buffer) = queues.buffers.pop()
        {
            queues.reads.pop_front();
            self.submit(blocking, piece, PiecePayload::Read(buffer));
        }
    }

    fn submit(
        self: &Arc<Self>,
        blocking: &BlockingQueue<DeferredPiece>,
        piece: RequestPiece,
        payload: PiecePayload,
    ) {
        let request = piece
            .request()
            .expect("only the store's requests can block");
        let deferred = DeferredPiece {
            owner: self.clone(),
            piece,
            payload,
        };
        blocking.defer(request, Some(self.socket.fence.clone()), deferred);
    }
}
