//! The resources that all connections share. A thread holds none of them while it waits for its client. The
//! one exception is the right to a large buffer, which other connections can do without.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use denseram_store::Error;

use super::batch::LARGE_BUFFER;
use super::deferred::{DeferredPiece, READS_AT_ONCE};
use super::options::ExportInfo;
use super::peers::{MAX_CLIENTS, Peers};
use crate::blocking::BlockingQueue;
use crate::context::{Export, IoContext, Mode};
use crate::pending_writes::{MAX_PENDING_WRITES, PendingWrites};
use crate::pool::LendingPool;
use crate::request::{BlockOperation, BlockRequest};

/// How many threads at once may use a large buffer. Together those take 1.25 MiB.
pub(super) const LARGE_BUFFERS: usize = 10;
const PENDING_WRITE_BYTES: usize = 512 << 10;
/// The most threads for one client. One socket cannot keep more than this busy.
const MAX_THREADS_PER_CLIENT: usize = 4;

pub(super) struct ServerResources {
    pub export: Export,
    pub export_info: ExportInfo,
    pub peers: Peers,
    /// One context for each CPU, not for each thread, because each context has its own codec memory.
    pub contexts: LendingPool<IoContext>,
    pub blocking: BlockingQueue<DeferredPiece>,
    pub pending_writes: Arc<PendingWrites>,
    pub threads_per_client: usize,
    blocking_context: LendingPool<IoContext>,
    large_buffers: AtomicUsize,
}

impl ServerResources {
    pub fn new(export: Export, name: &str) -> io::Result<Self> {
        let processors = denseram_linux::machine::processors();
        let most_deferred = MAX_PENDING_WRITES.max(MAX_CLIENTS * READS_AT_ONCE);
        Ok(Self {
            export_info: ExportInfo {
                name: name.into(),
                size: export.store.size(),
            },
            peers: Peers::default(),
            contexts: LendingPool::new(processors.clamp(2, LARGE_BUFFERS), || {
                export.context(Mode::NonBlocking)
            })?,
            blocking: BlockingQueue::start(&export, most_deferred)?,
            pending_writes: PendingWrites::new(LARGE_BUFFER, PENDING_WRITE_BYTES)?,
            threads_per_client: processors.min(MAX_THREADS_PER_CLIENT),
            blocking_context: LendingPool::new(1, || export.context(Mode::Blocking))?,
            large_buffers: AtomicUsize::new(LARGE_BUFFERS),
            export,
        })
    }

    /// Reads on the calling thread, and waits for flash if necessary.
    pub fn read_blocking(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let request = BlockRequest {
            operation: BlockOperation::Read,
            offset,
            length: buffer.len() as u64,
        };
        let mut read = |context: &mut IoContext| context.execute(request, buffer, None);
        match self.contexts.with(&mut read) {
            Err(Error::WouldBlock) => self.blocking_context.with(read),
            result => result,
        }
    }

    pub fn claim_large_buffer(&self) -> bool {
        let one_less = |left: usize| left.checked_sub(1);
        let claimed = self.large_buffers.fetch_update(Relaxed, Relaxed, one_less);
        claimed.is_ok()
    }

    pub fn return_large_buffer(&self) {
        self.large_buffers.fetch_add(1, Relaxed);
    }

    /// Returns the scratch memory of every unused context to the kernel.
    pub fn release_buffers(&self) {
        self.contexts.for_each_free(IoContext::release_buffers);
        self.blocking_context
            .for_each_free(IoContext::release_buffers);
    }
}
