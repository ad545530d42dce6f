//! The buffers and codec contexts that all maintenance tasks share.

use std::io;
use std::sync::{Arc, RwLock};

use denseram_codec::dictionary::EncodingDictionary;
use denseram_codec::zstd::{CompressorInput, Effort};
use denseram_codec::{CLUSTER, DenseEncoder, Object, PAGE, Page};
use denseram_linux::Unpoisoned;
use denseram_linux::memory::Buffer;

use super::assistant::{Assistant, MOST_ASSISTANTS};
use super::searcher::{Searcher, WindowSearch};
use super::shared_slots::SharedSlots;
use crate::core::Core;
use crate::dictionaries::PreparedDictionary;
use crate::reader::{Access, PageReader};
use crate::watch::Watch;

pub struct Scratch {
    reader: PageReader,
    encoder: DenseEncoder,
    dictionary: Arc<RwLock<PreparedDictionary>>,
    assistants: Vec<Assistant>,
    /// How many of the assistants may be used now.
    pub idle_cpus: usize,
    most_effort: Effort,
    /// A buffer that can hold the pages of one cluster, or any one object.
    pub bytes: Buffer,
}

impl Scratch {
    pub fn new(is_locked: bool) -> io::Result<Self> {
        let most_effort = Self::most_effort(is_locked);
        Ok(Self {
            reader: PageReader::new(2, false)?,
            encoder: DenseEncoder::new(CompressorInput::Cluster(most_effort))?,
            dictionary: Arc::new(PreparedDictionary::new(most_effort)?.into()),
            assistants: Vec::new(),
            idle_cpus: 0,
            most_effort,
            bytes: Buffer::scratch((CLUSTER + 1) * PAGE)?,
        })
    }

    /// The size of the scratch memory in bytes, when all of it is resident.
    pub fn bytes(is_locked: bool) -> usize {
        let most = Self::most_effort(is_locked);
        PageReader::bytes(2, false)
            + DenseEncoder::bytes(CompressorInput::Cluster(most))
            + EncodingDictionary::bytes(most)
            + Buffer::bytes_for((CLUSTER + 1) * PAGE)
    }

    /// The size of one assistant's scratch memory in bytes, when all of it is resident.
    pub fn assistant_bytes(is_locked: bool) -> usize {
        Assistant::bytes(CompressorInput::Cluster(Self::most_effort(is_locked)))
    }

    pub fn add_assistant(&mut self, core: Arc<Core>) -> io::Result<Assistant> {
        let input = CompressorInput::Cluster(self.most_effort);
        let assistant = Assistant::new(core, input, self.dictionary.clone())?;
        self.assistants.push(assistant.clone());
        Ok(assistant)
    }

    /// The assistants that may be used now.
    pub fn assistants(&self) -> &[Assistant] {
        &self.assistants[..self
            .assistants
            .len()
            .min(self.idle_cpus)
            .min(MOST_ASSISTANTS)]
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

    pub fn pages(&self) -> &[Page] {
        self.bytes.as_chunks().0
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

    /// Encodes scratch page 0 as an object of its own.
    pub fn encode_page(&mut self, core: &Core, effort: Effort) -> Object<'_> {
        self.prepare(core, effort);
        let (pages, dictionary) = (
            self.bytes.as_chunks().0,
            self.dictionary.read().unpoisoned(),
        );
        self.encoder.encode_page(&pages[0], dictionary.get())
    }

    /// Prepares the current dictionary for `effort`. No assistant may have work meanwhile.
    pub fn prepare(&mut self, core: &Core, effort: Effort) {
        let mut dictionary = self.dictionary.write().unpoisoned();
        dictionary.prepare(&core.dictionaries, effort.min(self.most_effort));
    }

    /// Encodes the first `count` scratch pages as one object, with the prepared dictionary. It makes
    /// [a second try](DenseEncoder::encode_expecting) if the object is larger than `expected` bytes.
    pub fn encode_prepared(&mut self, count: usize, expected: usize) -> Object<'_> {
        let (pages, dictionary) = (
            self.bytes.as_chunks().0,
            self.dictionary.read().unpoisoned(),
        );
        self.encoder
            .encode_expecting(&pages[..count], dictionary.get(), expected)
    }

    /// Searches one window, with the prepared dictionary. See [`Searcher::run`].
    pub fn search(&mut self, core: &Core, search: WindowSearch) -> SharedSlots {
        let dictionary = self.dictionary.read().unpoisoned();
        Searcher::new(
            core,
            &mut self.reader,
            &mut self.encoder,
            dictionary.get(),
            &mut self.bytes,
        )
        .run(search)
    }

    pub fn drop_old_dictionary(&mut self, core: &Core) {
        let mut dictionary = self.dictionary.write().unpoisoned();
        if dictionary.is_outdated(&core.dictionaries) {
            dictionary.release();
        }
    }

    pub fn release(&mut self) {
        self.reader.release();
        self.encoder.release();
        self.assistants.iter().for_each(Assistant::release);
        self.dictionary.write().unpoisoned().release();
        self.bytes.release();
    }
}
