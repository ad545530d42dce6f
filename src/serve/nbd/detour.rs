//! A connection's pieces on their way through the slow lane.
//!
//! The lane serves every client, so its threads never touch a socket: they bring the result
//! back, and the connection sends it.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::batch::{self, WIDE};
use super::commons::Commons;
use super::link::Link;
use super::request::{Fault, Piece, Task};
use crate::serve::Port;
use crate::serve::spool::Parcel;
use crate::sys::Unpoisoned;
use crate::sys::memory::Buffer;

/// A connection takes no new request while this many of its pieces are deferred.
pub(super) const MAX_DEFERRED: usize = 256;
/// How many reads a connection has on the lane at once.
pub(super) const READS_AT_ONCE: usize = 2;

/// A job for the slow lane.
pub(super) struct Errand {
    detour: Arc<Detour>,
    piece: Piece,
    cargo: Cargo,
}

enum Cargo {
    ToFill(Buffer),
    ToStore(Parcel),
}

impl Errand {
    pub fn run(self, port: &mut Port) {
        let (detour, mut piece) = (self.detour, self.piece);
        if detour.link.is_cut() {
            return;
        }
        let (result, buffer) = match self.cargo {
            Cargo::ToFill(mut buffer) => {
                let result = port.read(piece.offset, &mut buffer[..piece.length as usize]);
                (result, Some(buffer))
            }
            Cargo::ToStore(parcel) => (
                batch::change(port, &detour.link.fence, &piece, &parcel),
                None,
            ),
        };
        piece.outcome = result.map_err(Fault::of);
        let mut queues = detour.queues.lock().unpoisoned();
        queues.finished.push_back((piece, buffer));
        detour.link.bell.ring();
    }
}

struct Queues {
    /// Reads that wait for a buffer.
    reads: VecDeque<Piece>,
    buffers: Vec<Buffer>,
    finished: VecDeque<(Piece, Option<Buffer>)>,
}

pub(super) struct Detour {
    link: Arc<Link>,
    queues: Mutex<Queues>,
}

impl Detour {
    /// Never allocates while at most `capacity` pieces are deferred.
    pub fn new(link: Arc<Link>, capacity: usize) -> io::Result<Arc<Self>> {
        let buffers = (0..READS_AT_ONCE).map(|_| Buffer::new(WIDE));
        let queues = Mutex::new(Queues {
            reads: VecDeque::with_capacity(capacity),
            buffers: buffers.collect::<io::Result<_>>()?,
            finished: VecDeque::with_capacity(capacity),
        });
        Ok(Arc::new(Self { link, queues }))
    }

    /// Takes over a blocked piece. A change waits here while the spool is full.
    pub fn defer(self: &Arc<Self>, commons: &Commons, piece: Piece, data: &[u8]) {
        self.link.deferred.fetch_add(1, SeqCst);
        if piece.task == Task::Read {
            let mut queues = self.queues.lock().unpoisoned();
            queues.reads.push_back(piece);
            self.start_read(commons, &mut queues);
        } else {
            let cargo = Cargo::ToStore(commons.spool.hold(data));
            commons.lane.change(self.errand(piece, cargo));
        }
    }

    /// Hands what the lane has finished to `answer`.
    pub fn collect(self: &Arc<Self>, commons: &Commons, mut answer: impl FnMut(&Piece, &[u8])) {
        let next = || self.queues.lock().unpoisoned().finished.pop_front();
        while let Some((piece, buffer)) = next() {
            if let Some(mut buffer) = buffer {
                answer(&piece, &buffer[..piece.length as usize]);
                buffer.release();
                let mut queues = self.queues.lock().unpoisoned();
                queues.buffers.push(buffer);
                self.start_read(commons, &mut queues);
            } else {
                answer(&piece, &[]);
            }
            self.link.deferred.fetch_sub(1, SeqCst);
        }
    }

    fn start_read(self: &Arc<Self>, commons: &Commons, queues: &mut Queues) {
        if let Some(&piece) = queues.reads.front()
            && let Some(buffer) = queues.buffers.pop()
        {
            queues.reads.pop_front();
            commons.lane.read(self.errand(piece, Cargo::ToFill(buffer)));
        }
    }

    fn errand(self: &Arc<Self>, piece: Piece, cargo: Cargo) -> Errand {
        Errand {
            detour: self.clone(),
            piece,
            cargo,
        }
    }
}
