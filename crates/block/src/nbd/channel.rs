//! The path of one client's requests and replies, which all threads of its connection share.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::{io, iter};

use denseram_linux::Unpoisoned;

use super::batch::MAX_PIECES;
use super::deferred::{DeferredPieces, MAX_DEFERRED};
use super::negotiated::Negotiated;
use super::reader::RequestReader;
use super::shared::ServerResources;
use super::socket::Socket;
use super::writer::ReplyWriter;

pub(super) struct ClientChannel {
    pub socket: Arc<Socket>,
    pub shared: Arc<ServerResources>,
    pub reader: Mutex<RequestReader>,
    pub writer: Mutex<ReplyWriter>,
    pub deferred: Arc<DeferredPieces>,
}

impl ClientChannel {
    pub fn new(
        socket: Arc<Socket>,
        shared: Arc<ServerResources>,
        negotiated: Negotiated,
    ) -> io::Result<Self> {
        let most_pieces = MAX_DEFERRED + shared.threads_per_client * MAX_PIECES;
        Ok(Self {
            reader: Mutex::new(RequestReader::new(negotiated, shared.export_info.size)?),
            writer: Mutex::new(ReplyWriter::new(negotiated.structured, most_pieces + 1)),
            deferred: DeferredPieces::new(socket.clone(), most_pieces)?,
            socket,
            shared,
        })
    }

    /// Sends the replies that the blocking queue has finished. True if some pieces are still deferred.
    pub fn answer_deferred(&self) -> bool {
        let any = || self.socket.deferred.load(SeqCst) > 0;
        if any() {
            self.deferred.collect(&self.shared.blocking, |piece, data| {
                let mut writer = self.writer.lock().unpoisoned();
                writer.send(&self.socket, iter::once((piece, data)));
            });
        }
        any()
    }
}
