//! The scratch memory that all of maintenance shares.

use std::io;

use crate::codec::zstd::{Effort, Input};
use crate::codec::{CLUSTER, Encoder, Object};
use crate::store::core::Core;
use crate::store::dictionaries::CurrentCDict;
use crate::store::reader::{Access, Reader};
use crate::store::{PAGE, Page};
use crate::sys::memory::Buffer;

pub struct Scratch {
    reader: Reader,
    encoder: Encoder,
    dictionary: CurrentCDict,
    /// Room for the pages of a cluster, or for any object.
    pub bytes: Buffer,
}

impl Scratch {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            reader: Reader::new(false)?,
            encoder: Encoder::new(Input::Cluster)?,
            dictionary: CurrentCDict::new(Effort::Thorough)?,
            bytes: Buffer::new((CLUSTER + 1) * PAGE)?,
        })
    }

    pub fn pages(&mut self) -> &mut [Page] {
        self.bytes.as_chunks_mut().0
    }

    /// Reads a page that is itself in RAM into scratch page `number`, and watches it.
    pub fn watch(&mut self, core: &Core, page: u32, number: usize) -> bool {
        let out = &mut self.bytes.as_chunks_mut().0[number];
        let found = self.reader.read(core, page, Access::Watched, out);
        found.is_ok_and(|found| found.resolved_page == page && found.slot.is_watched())
    }

    /// Encodes the first `count` scratch pages as one object, which leaves them changed.
    pub fn encode(&mut self, core: &Core, count: usize, effort: Effort) -> Object<'_> {
        self.dictionary.prepare(&core.dictionaries, effort);
        self.encoder.cluster(
            &mut self.bytes.as_chunks_mut().0[..count],
            self.dictionary.parameters(),
        )
    }

    pub fn drop_old_dictionary(&mut self, core: &Core) {
        if self.dictionary.is_outdated(&core.dictionaries) {
            self.dictionary.release();
        }
    }

    pub fn release(&mut self) {
        self.reader.release();
        self.encoder.release();
        self.dictionary.release();
        self.bytes.release();
    }
}
