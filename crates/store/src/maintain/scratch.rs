//! The buffers and codec contexts that all maintenance tasks share.

use std::io;

use denseram_codec::dictionary::EncodingDictionary;
use denseram_codec::zstd::{CompressorInput, Effort};
use denseram_codec::{CLUSTER, ClusterEncoder, Object, PAGE, Page};
use denseram_linux::memory::Buffer;

use crate::core::Core;
use crate::dictionaries::PreparedDictionary;
use crate::reader::{Access, PageReader};
use crate::watch::Watch;

pub struct Scratch {
    reader: PageReader,
    encoder: ClusterEncoder,
    dictionary: PreparedDictionary,
    most_effort: Effort,
    /// A buffer that can hold the pages of one cluster, or any one object.
    pub bytes: Buffer,
}

impl Scratch {
    pub fn new(is_locked: bool) -> io::Result<Self> {
        let most_effort = Self::most_effort(is_locked);
        Ok(Self {
            reader: PageReader::new(2, false)?,
            encoder: ClusterEncoder::new(CompressorInput::Cluster(most_effort))?,
            dictionary: PreparedDictionary::new(most_effort)?,
            most_effort,
            bytes: Buffer::scratch((CLUSTER + 1) * PAGE)?,
        })
    }

    /// The size of the scratch memory in bytes, when all of it is resident.
    pub fn bytes(is_locked: bool) -> usize {
        let most = Self::most_effort(is_locked);
        PageReader::bytes(2, false)
            + ClusterEncoder::bytes(CompressorInput::Cluster(most))
            + EncodingDictionary::bytes(most)
            + Buffer::bytes_for((CLUSTER + 1) * PAGE)
    }

    /// The highest effort to reserve memory for. In a process with locked memory, the tables for `Densest`
    /// would take more RAM than that effort saves.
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

    /// Reads `page` into scratch page `number`, and returns a watch on it. `None` if the read fails, or if
    /// the page's own slot does not point to an object in RAM.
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

    /// Like [`encode`](Self::encode), but makes [a second try](ClusterEncoder::encode_expecting) if the
    /// object is larger than `expected` bytes.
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
