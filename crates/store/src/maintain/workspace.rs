//! One maintenance thread's buffers and codec contexts.

use std::io;

use denseram_codec::zstd::CompressorInput;
use denseram_codec::{CLUSTER, DenseEncoder, PAGE, Page};
use denseram_linux::memory::Buffer;

use crate::core::Core;
use crate::reader::{Access, PageReader};
use crate::watch::Watch;

const BUFFER_BYTES: usize = (CLUSTER + 1) * PAGE;

pub struct Workspace {
    pub reader: PageReader,
    pub encoder: DenseEncoder,
    /// A buffer that can hold the pages of one cluster, or any one object.
    pub buffer: Buffer,
}

impl Workspace {
    /// `clusters` is the number of decompressed clusters that the reader caches.
    pub fn new(input: CompressorInput, clusters: usize) -> io::Result<Self> {
        Ok(Self {
            reader: PageReader::new(clusters, false)?,
            encoder: DenseEncoder::new(input)?,
            buffer: Buffer::scratch(BUFFER_BYTES)?,
        })
    }

    /// The size of a workspace in bytes, when all of it is resident.
    pub fn bytes(input: CompressorInput, clusters: usize) -> usize {
        PageReader::bytes(clusters, false)
            + DenseEncoder::bytes(input)
            + Buffer::bytes_for(BUFFER_BYTES)
    }

    pub fn pages(&self) -> &[Page] {
        self.buffer.as_chunks().0
    }

    /// Reads `page` into page `number` of the buffer, and returns a watch on it. `None` if the read fails, or if
    /// the page's own slot does not point to an object in RAM.
    pub fn watch(&mut self, core: &Core, page: u32, number: usize) -> Option<Watch> {
        let out = &mut self.buffer.as_chunks_mut().0[number];
        self.reader
            .read(core, page, Access::Watched, out)
            .ok()?
            .watch
    }

    pub fn release(&mut self) {
        self.reader.release();
        self.encoder.release();
        self.buffer.release();
    }
}
