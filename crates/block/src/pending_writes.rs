//! Holds the data of writes that wait on the blocking queue, in a bounded amount of RAM.

use std::io;
use std::sync::{Arc, Condvar, Mutex};

use denseram_linux::Unpoisoned;
use denseram_linux::memory::Buffer;
use rustix::param::page_size;

/// How many pending writes there can be at once.
pub(super) const MAX_PENDING_WRITES: usize = 128;

struct FreeBuffers {
    buffers: Vec<Buffer>,
    bytes: usize,
}

pub(super) struct PendingWrites {
    free: Mutex<FreeBuffers>,
    returned: Condvar,
}

impl PendingWrites {
    /// Makes a set that holds up to `bytes` in total, in writes of up to `largest` bytes each. A buffer takes
    /// RAM only while it holds a write.
    pub fn new(largest: usize, bytes: usize) -> io::Result<Arc<Self>> {
        assert!(cost(largest) <= bytes);
        let buffers = (0..MAX_PENDING_WRITES).map(|_| Buffer::new(largest));
        let buffers = buffers.collect::<io::Result<_>>()?;
        Ok(Arc::new(Self {
            free: Mutex::new(FreeBuffers { buffers, bytes }),
            returned: Condvar::new(),
        }))
    }

    /// Copies `data` into a buffer. If there is no room, first waits for earlier writes to be dropped.
    pub fn hold(self: &Arc<Self>, data: &[u8]) -> PendingWrite {
        let length = data.len();
        let mut free = self.free.lock().unpoisoned();
        let mut buffer = loop {
            if free.bytes >= cost(length)
                && let Some(buffer) = free.buffers.pop()
            {
                break buffer;
            }
            free = self.returned.wait(free).unpoisoned();
        };
        free.bytes -= cost(length);
        drop(free);
        buffer[..length].copy_from_slice(data);
        PendingWrite {
            pending_writes: self.clone(),
            buffer: Some(buffer),
            length,
        }
    }
}

fn cost(length: usize) -> usize {
    length.next_multiple_of(page_size())
}

/// One write's data.
pub(super) struct PendingWrite {
    pending_writes: Arc<PendingWrites>,
    /// Always `Some`, until `drop` takes the buffer.
    buffer: Option<Buffer>,
    length: usize,
}

impl PendingWrite {
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.buffer.as_deref_mut().unwrap_or_default()[..self.length]
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.buffer.iter_mut().for_each(Buffer::release);
        let mut free = self.pending_writes.free.lock().unpoisoned();
        free.buffers.extend(self.buffer.take());
        free.bytes += cost(self.length);
        self.pending_writes.returned.notify_all();
    }
}
