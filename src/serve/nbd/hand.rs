//! One thread's share of a connection: gather a batch, do it, answer it.

use std::io::{self, IoSlice};
use std::iter;
use std::sync::atomic::Ordering::SeqCst;

use super::batch::{Batch, Entry, NARROW, WIDE};
use super::connection::Connection;
use super::detour::MAX_DEFERRED;
use super::intake::Pause;
use super::request::{Fault, Piece, Task};
use crate::sys::Unpoisoned;

pub(super) struct Hand {
    batch: Batch,
    /// Whether it has touched memory since it last rested.
    pub warm: bool,
}

impl Hand {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            batch: Batch::new()?,
            warm: false,
        })
    }

    /// Takes a share of the server's buffer budget, if one is left.
    pub fn widen(&mut self, connection: &Connection) -> bool {
        if self.batch.width == NARROW && connection.commons.claim_wide_buffer() {
            self.batch.width = WIDE;
        }
        self.warm = true;
        self.batch.width == WIDE
    }

    pub fn rest(&mut self, connection: &Connection) {
        self.batch.buffer.release();
        if self.batch.width == WIDE {
            connection.commons.return_wide_buffer();
        }
        (self.batch.width, self.warm) = (NARROW, false);
        connection.commons.rest();
    }

    /// Serves one batch, and says what ended it. `None` if the slow lane must catch up.
    pub fn turn(&mut self, connection: &Connection) -> Option<Pause> {
        let Connection { link, commons, .. } = connection;
        if link.deferred.load(SeqCst) >= MAX_DEFERRED {
            return None;
        }
        let batch = &mut self.batch;
        batch.clear();
        let pause = connection.intake.lock().unpoisoned().gather(link, batch);
        if batch.entries.is_empty() {
            return Some(pause);
        }
        if pause == Pause::Full {
            connection.call_for_help();
        }
        commons.peers.outwait_dead(link);
        commons.ports.with(|port| batch.execute(port, &link.fence));

        let Batch {
            entries, buffer, ..
        } = batch;
        let is_long = |entry: &&Entry| entry.piece.task == Task::LongRead;
        let done = entries.iter().filter(|e| !e.blocked && !is_long(e));
        let replies = done.map(|entry| (&entry.piece, &buffer[entry.data.clone()]));
        connection.outlet.lock().unpoisoned().send(link, replies);
        for entry in entries.iter().filter(|entry| entry.blocked) {
            let data = &buffer[entry.data.clone()];
            connection.detour.defer(commons, entry.piece, data);
        }
        for entry in entries.iter().filter(is_long) {
            stream(connection, entry.piece, &mut buffer[entry.data.clone()]);
        }
        Some(pause)
    }
}

/// Sends a simple reply that is longer than `buffer`.
///
/// Once such a reply has begun, only a hang-up can report an error. So all of it is read once
/// beforehand, and one bad page fails one request.
fn stream(connection: &Connection, mut piece: Piece, buffer: &mut [u8]) {
    let Connection { link, commons, .. } = connection;
    let width = buffer.len();
    let split = move |piece: Piece| piece.split(piece.fitting(width) as u32);
    let (first, rest) = split(piece);
    let later = iter::successors(rest.map(split), |(_, rest)| rest.map(split));
    let later = later.map(|(part, _)| part);
    let read = |part: Piece, buffer: &mut [u8]| {
        commons.read_patiently(part.offset, &mut buffer[..part.length as usize])
    };

    let mut rehearsal = later.clone().chain([first]);
    let result = rehearsal.try_for_each(|part| read(part, buffer));
    piece.outcome = result.map_err(Fault::of);
    let mut outlet = connection.outlet.lock().unpoisoned();
    outlet.send(link, iter::once((&piece, &buffer[..first.length as usize])));
    for part in later.take_while(|_| result.is_ok() && !link.is_cut()) {
        match read(part, buffer) {
            Ok(()) => link.send(&mut [IoSlice::new(&buffer[..part.length as usize])]),
            Err(_) => link.cut(),
        }
    }
}
