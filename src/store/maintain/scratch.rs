//! The scratch memory that all of maintenance shares.

use std::io;

use crate::codec::dictionary::EncodingDictionary;
use crate::codec::zstd::{Effort, Input};
use crate::codec::{CLUSTER, ClusterEncoder, Object};
use crate::store::core::Core;
use crate::store::dictionaries::Current;
use crate::store::reader::{Access, Reader};
use crate::store::watch::Watch;
use crate::store::{PAGE, Page};
use crate::sys::memory::Buffer;

pub struct Scratch {
    reader: Reader,
    encoder: ClusterEncoder,
    dictionary: Current,
    most_effort: Effort,
    /// Room for the pages of a cluster, or for any object.
    pub bytes: Buffer,
}

impl Scratch {
    pub fn new(is_locked: bool) -> io::Result<Self> {
        let most_effort = Self::most_effort(is_locked);
        Ok(Self {
            reader: Reader::new(2, false)?,
            encoder: ClusterEncoder::new(Input::Cluster(most_effort))?,
            dictionary: Current::new(most_effort)?,
            most_effort,
            bytes: Buffer::scratch((CLUSTER + 1) * PAGE)?,
        })
    }

    /// The memory that it takes if all of it is touched.
    pub fn bytes(is_locked: bool) -> usize {
        let most = Self::most_effort(is_locked);
        Reader::bytes(2, false)
            + ClusterEncoder::bytes(Input::Cluster(most))
            + EncodingDictionary::bytes(most)
            + Buffer::bytes_for((CLUSTER + 1) * PAGE)
    }

    /// The last effort's tables would cost a locked process more RAM than they save.
    fn most_effort(is_locked: bool) -> Effort {
        if is_locked {
            Effort::Thorough
        } else {
            Effort::Densest
        }
    }

    pub fn pages(&mut self) -> &mut [Page] {
        self.bytes.as_chunks_mut().0
    }

    /// Reads a page that is itself in RAM into scratch page `number`, and watches it.
    pub fn watch(&mut self, core: &Core, page: u32, number: usize) -> Option<Watch> {
        let out = &mut self.bytes.as_chunks_mut().0[number];
        self.reader
            .read(core, page, Access::Watched, out)
            .ok()?
            .watch
    }

    /// Encodes the first `count` scratch pages as one object.
    pub fn encode(&mut self, core: &Core, count: usize, effort: Effort) -> Object<'_> {
        self.encode_expecting(core, count, effort, usize::MAX)
    }

    /// The same, with [a second try](ClusterEncoder::encode_expecting) above the `expected` bytes.
    pub fn encode_expecting(
        &mut self,
        core: &Core,
        count: usize,
        effort: Effort,
        expected: usize,
    ) -> Object<'_> {
        let dictionary = self
            .dictionary
            .prepare(&core.dictionaries, effort.min(self.most_effort));
        self.encoder
            .encode_expecting(&self.bytes.as_chunks().0[..count], dictionary, expected)
    }

    pub fn encode_quickly(&mut self) -> Object<'_> {
        self.encoder.encode_quickly(&self.bytes.as_chunks().0[0])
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
