//! Holds the data of writes while they wait on the slow lane, within a budget of RAM.

use std::io;
use std::sync::{Arc, Condvar, Mutex};

use rustix::param::page_size;

use crate::sys::Unpoisoned;
use crate::sys::memory::Buffer;

/// How many parcels there can be at once.
pub(super) const PARCELS: usize = 128;

struct Stock {
    buffers: Vec<Buffer>,
    budget: usize,
}

pub(super) struct Spool {
    stock: Mutex<Stock>,
    returned: Condvar,
}

impl Spool {
    /// Makes room for `budget` bytes, in parcels of up to `largest`. It costs RAM only in use.
    pub fn new(largest: usize, budget: usize) -> io::Result<Arc<Self>> {
        assert!(cost(largest) <= budget);
        let buffers = (0..PARCELS).map(|_| Buffer::new(largest));
        let buffers = buffers.collect::<io::Result<_>>()?;
        Ok(Arc::new(Self {
            stock: Mutex::new(Stock { buffers, budget }),
            returned: Condvar::new(),
        }))
    }

    /// Copies `data`, after waiting for earlier parcels to be dropped if the spool is full.
    pub fn hold(self: &Arc<Self>, data: &[u8]) -> Parcel {
        let length = data.len();
        let mut stock = self.stock.lock().unpoisoned();
        let mut buffer = loop {
            if stock.budget >= cost(length)
                && let Some(buffer) = stock.buffers.pop()
            {
                break buffer;
            }
            stock = self.returned.wait(stock).unpoisoned();
        };
        stock.budget -= cost(length);
        drop(stock);
        buffer[..length].copy_from_slice(data);
        Parcel {
            spool: self.clone(),
            buffer: Some(buffer),
            length,
        }
    }
}

fn cost(length: usize) -> usize {
    length.next_multiple_of(page_size())
}

/// Bytes in the spool.
pub(super) struct Parcel {
    spool: Arc<Spool>,
    /// Taken only by `drop`.
    buffer: Option<Buffer>,
    length: usize,
}

impl Parcel {
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.buffer.as_deref_mut().unwrap_or_default()[..self.length]
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        self.buffer.iter_mut().for_each(Buffer::release);
        let mut stock = self.spool.stock.lock().unpoisoned();
        stock.buffers.extend(self.buffer.take());
        stock.budget += cost(self.length);
        self.spool.returned.notify_all();
    }
}
