//! The connection to the kernel, which FUSE's reader threads and the blocking queue share.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex};

use denseram_linux::Unpoisoned;
use denseram_linux::event_fd::EventFd;
use denseram_linux::memory::Buffer;
use denseram_store::Error;

use super::wire::{MAX_DATA, Unique};
use crate::blocking::{Completion, FLASH_READERS};
use crate::pending_writes::{PendingWrite, PendingWrites};
use crate::pool::LendingPool;
use crate::request::{BlockOperation, BlockRequest};

const PENDING_WRITE_BYTES: usize = 1 << 20;

pub(super) struct FuseChannel {
    pub device: OwnedFd,
    pub size: u64,
    pub stopping: AtomicBool,
    /// Signalled once, to wake the reader threads when the server stops.
    pub stop: EventFd,
    pending_writes: Arc<PendingWrites>,
    read_buffers: LendingPool<Buffer>,
    /// How many requests are on the blocking queue.
    deferred: Mutex<usize>,
    completed: Condvar,
}

pub(super) struct DeferredFuseRequest {
    channel: Arc<FuseChannel>,
    unique: Unique,
    payload: FusePayload,
}

enum FusePayload {
    /// `None` until a thread starts on the read, so that a queued read holds no buffer.
    Read(Option<Buffer>),
    Write(PendingWrite),
    None,
}

impl FuseChannel {
    pub fn new(device: OwnedFd, size: u64) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&device, true)?;
        Ok(Self {
            device,
            size,
            stopping: AtomicBool::new(false),
            stop: EventFd::new()?,
            pending_writes: PendingWrites::new(MAX_DATA, PENDING_WRITE_BYTES)?,
            read_buffers: LendingPool::new(FLASH_READERS, || Buffer::new(MAX_DATA))?,
            deferred: Mutex::new(0),
            completed: Condvar::new(),
        })
    }

    /// Sends the reply to an executed request. For a read, `payload` holds the data.
    pub fn complete(
        &self,
        unique: Unique,
        request: BlockRequest,
        payload: &[u8],
        result: Result<(), Error>,
    ) {
        let (device, length) = (self.device.as_fd(), request.length as usize);
        match (result, request.operation) {
            (Err(error), _) => unique.reply(device, Err(error.errno())),
            (Ok(()), BlockOperation::Read) => unique.reply(device, Ok(&payload[..length])),
            (Ok(()), BlockOperation::Write) => unique.reply_written(device, length),
            (Ok(()), BlockOperation::Discard) => unique.reply(device, Ok(&[])),
        }
    }

    /// Packs a request for the blocking queue, with a copy of a write's data. Blocks while too many other
    /// writes are pending.
    pub fn defer(
        self: &Arc<Self>,
        unique: Unique,
        request: BlockRequest,
        payload: &[u8],
    ) -> DeferredFuseRequest {
        *self.deferred.lock().unpoisoned() += 1;
        let payload = match request.operation {
            BlockOperation::Read => FusePayload::Read(None),
            BlockOperation::Write => FusePayload::Write(
                self.pending_writes
                    .hold(&payload[..request.length as usize]),
            ),
            BlockOperation::Discard => FusePayload::None,
        };
        DeferredFuseRequest {
            channel: self.clone(),
            unique,
            payload,
        }
    }

    pub fn wait_for_deferred(&self) {
        let deferred = self.deferred.lock().unpoisoned();
        drop(self.completed.wait_while(deferred, |count| *count > 0));
    }
}

impl Completion for DeferredFuseRequest {
    fn payload(&mut self) -> &mut [u8] {
        match &mut self.payload {
            FusePayload::Read(buffer) => {
                buffer.get_or_insert_with(|| self.channel.read_buffers.take())
            }
            FusePayload::Write(data) => data.bytes(),
            FusePayload::None => &mut [],
        }
    }

    fn complete(mut self, request: BlockRequest, result: Result<(), Error>) {
        let channel = self.channel.clone();
        channel.complete(self.unique, request, self.payload(), result);
        if let FusePayload::Read(Some(mut buffer)) = self.payload {
            buffer.release();
            channel.read_buffers.put(buffer);
        }
        *channel.deferred.lock().unpoisoned() -= 1;
        channel.completed.notify_all();
    }
}
