//! What all connections share. None of it is held while a thread waits for its client, except
//! the right to a wide buffer, which the others can do without.

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::MAX_CLIENTS;
use super::batch::WIDE;
use super::detour::{Deferred, READS_AT_ONCE};
use super::options::Offer;
use super::peers::Peers;
use crate::serve::pool::Pool;
use crate::serve::spool::{PARCELS, Spool};
use crate::serve::{BlockingQueue, Export, Mode, Operation, Port, Request};
use crate::store::Error;

/// How many threads may use all of their buffer: 1.25 MiB together.
pub(super) const WIDE_BUFFERS: usize = 10;
const SPOOL_BYTES: usize = 512 << 10;
/// One socket cannot feed more threads than this.
const MAX_THREADS_PER_CLIENT: usize = 4;

pub(super) struct Commons {
    pub export: Export,
    pub offer: Offer,
    pub peers: Peers,
    /// One for each processor, since each has its own codec memory.
    pub ports: Pool<Port>,
    pub blocking: BlockingQueue<Deferred>,
    pub spool: Arc<Spool>,
    pub threads_per_client: usize,
    patient_port: Pool<Port>,
    wide_buffers: AtomicUsize,
}

impl Commons {
    pub fn new(export: Export, name: &str) -> io::Result<Self> {
        let processors = std::thread::available_parallelism().map_or(1, NonZero::get);
        let most_deferred = PARCELS.max(MAX_CLIENTS * READS_AT_ONCE);
        Ok(Self {
            offer: Offer {
                name: name.into(),
                size: export.store.size(),
            },
            peers: Peers::default(),
            ports: Pool::new(processors.clamp(2, WIDE_BUFFERS), || {
                export.port(Mode::NonBlocking)
            })?,
            blocking: BlockingQueue::start(&export, most_deferred)?,
            spool: Spool::new(WIDE, SPOOL_BYTES)?,
            threads_per_client: processors.min(MAX_THREADS_PER_CLIENT),
            patient_port: Pool::new(1, || export.port(Mode::Blocking))?,
            wide_buffers: AtomicUsize::new(WIDE_BUFFERS),
            export,
        })
    }

    /// Reads on the calling thread, from flash if need be.
    pub fn read_patiently(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let request = Request {
            operation: Operation::Read,
            offset,
            length: buffer.len() as u64,
        };
        let mut read = |port: &mut Port| port.execute(request, buffer, None);
        match self.ports.with(&mut read) {
            Err(Error::WouldBlock) => self.patient_port.with(read),
            result => result,
        }
    }

    pub fn claim_wide_buffer(&self) -> bool {
        let one_less = |left: usize| left.checked_sub(1);
        let claimed = self.wide_buffers.fetch_update(Relaxed, Relaxed, one_less);
        claimed.is_ok()
    }

    pub fn return_wide_buffer(&self) {
        self.wide_buffers.fetch_add(1, Relaxed);
    }

    /// Gives back the scratch memory of the ports that nobody is using.
    pub fn rest(&self) {
        self.ports.for_each_free(Port::rest);
        self.patient_port.for_each_free(Port::rest);
    }
}
