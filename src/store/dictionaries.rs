//! The trained dictionaries: the current one for new objects, and older ones for as long as a
//! page needs them.

use std::io;
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use super::region::{DICTIONARIES, DictionaryArea, Region, Shared, Word};
use crate::codec::dictionary::{DecodingDictionary, EncodingDictionary};
use crate::codec::zstd::{Content, Effort};
use crate::sys::Unpoisoned;

/// A larger dictionary saves no more than it takes.
pub const DICTIONARY_BYTES: usize = 112 << 10;

/// A dictionary's number and the word that describes it. A number is used again; this is not.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct DictionaryVersion {
    pub id: u8,
    word: u64,
}

impl DictionaryVersion {
    pub fn length(self) -> usize {
        self.word as u32 as usize
    }
}

/// The current dictionary, prepared for compressing with one effort.
pub struct Current {
    prepared: EncodingDictionary,
    /// `None` until it has loaded.
    of: Option<(DictionaryVersion, Effort)>,
}

impl Current {
    pub fn new(most: Effort) -> io::Result<Self> {
        EncodingDictionary::new(most).map(|prepared| Self { prepared, of: None })
    }

    pub fn prepare(&mut self, dictionaries: &Dictionaries, effort: Effort) -> &EncodingDictionary {
        let version = dictionaries.current();
        if self.of != Some((version, effort)) {
            let content = dictionaries
                .entry(version.id)
                .map(|entry| (version.id, entry.content.clone() as Content));
            self.prepared.load(content, effort);
            self.of = Some((version, effort));
        }
        &self.prepared
    }

    pub fn is_outdated(&self, dictionaries: &Dictionaries) -> bool {
        self.of
            .is_some_and(|(version, _)| version != dictionaries.current())
    }

    pub fn release(&mut self) {
        self.of = None;
        self.prepared.release();
    }
}

/// One dictionary's bytes, and their form for decompressing.
pub struct Entry {
    content: Arc<DictionaryArea>,
    pub decoding: DecodingDictionary,
}

impl Entry {
    /// `None` while anything is prepared from them.
    fn content_mut(&mut self) -> Option<&mut DictionaryArea> {
        self.decoding.release();
        Arc::get_mut(&mut self.content)
    }
}

pub struct Dictionaries {
    region: Arc<Region>,
    /// A reader locks its entry before it unlocks the leaf, so one in use cannot be retired.
    entries: Box<[RwLock<Entry>]>,
    installing: Mutex<()>,
}

impl Dictionaries {
    pub fn open(region: Arc<Region>) -> io::Result<Self> {
        let open_entry = |id| {
            let version = version_of(&region, id);
            #[allow(unsafe_code)]
            // SAFETY: a region is open once at a time. The keeper starts a worker only when the last
            // has ended, and the library cannot reach a region twice.
            let content =
                Arc::new(unsafe { DictionaryArea::new(region.clone(), id, version.length()) });
            let mut decoding = DecodingDictionary::new()?;
            // With a damaged dictionary, the pages that touch the damage fail their checks.
            let is_sound = version.word != 0
                && decoding.load(content.clone())
                && describe((*content).as_ref()) == version.word;
            if !is_sound && u64::from(id) == region.get(Word::CurrentDictionary) {
                region.set(Word::CurrentDictionary, 0);
            }
            Ok(RwLock::new(Entry { content, decoding }))
        };
        Ok(Self {
            entries: (1..=DICTIONARIES)
                .map(open_entry)
                .collect::<io::Result<_>>()?,
            installing: Mutex::default(),
            region,
        })
    }

    /// The RAM that is set aside for dictionaries under `limit`.
    pub fn share_of(limit: Option<u64>) -> u64 {
        let most = u64::from(DICTIONARIES) * DICTIONARY_BYTES as u64;
        limit.map_or(most, |limit| most.min(limit / 8))
    }

    /// Its number is 0 if there is none.
    pub fn current(&self) -> DictionaryVersion {
        version_of(&self.region, self.region.get(Word::CurrentDictionary) as u8)
    }

    pub fn current_content(&self) -> Option<Arc<DictionaryArea>> {
        self.entry(self.current().id)
            .map(|entry| entry.content.clone())
    }

    /// Whether a page that names dictionary `id` can be read.
    pub fn has(&self, id: u8) -> bool {
        id == 0 || version_of(&self.region, id).word != 0
    }

    pub fn installed(&self) -> impl Iterator<Item = DictionaryVersion> {
        (1..=DICTIONARIES)
            .map(|id| version_of(&self.region, id))
            .filter(|version| version.word != 0)
    }

    /// Whether a new one may be installed. It would be of format 2.
    pub fn has_room(&self) -> bool {
        let bytes = (self.installed().count() + 1) * DICTIONARY_BYTES;
        !self.region.is_format_1() && bytes as u64 <= Self::share_of(self.region.limit())
    }

    pub fn resident_bytes(&self) -> u64 {
        let frame_bytes = self.region.geometry.frame_bytes;
        self.installed()
            .map(|version| version.length().next_multiple_of(frame_bytes) as u64)
            .sum()
    }

    pub fn entry(&self, id: u8) -> Option<RwLockReadGuard<'_, Entry>> {
        (id != 0).then(|| self.lock_of(id).read().unpoisoned())
    }

    /// Makes `length` bytes of `source` the current dictionary. It may wait in the kernel's reclaim.
    pub fn install(&self, length: usize, source: impl io::Read) -> io::Result<()> {
        let _installing = self.installing.lock().unpoisoned();
        let id = (1..=DICTIONARIES)
            .find(|&id| !self.has(id))
            .ok_or(io::ErrorKind::StorageFull)?;
        let mut entry = self.lock_of(id).write().unpoisoned();
        let filled = entry
            .content_mut()
            .ok_or(io::ErrorKind::ResourceBusy)?
            .fill(length, source);
        let content = entry.content.clone();
        let word = describe((*content).as_ref());
        if !entry.decoding.load(content) || filled.is_err() {
            entry.content_mut().map(DictionaryArea::clear);
            return filled.and(Err(io::ErrorKind::InvalidData.into()));
        }
        drop(entry);
        self.region.words(Word::Dictionaries)[usize::from(id)].publish(word);
        self.region.set(Word::CurrentDictionary, id.into());
        Ok(())
    }

    /// A bit for each dictionary that no page can newly come to need.
    pub fn superseded(&self) -> u8 {
        let Ok(_installing) = self.installing.try_lock() else {
            return 0;
        };
        let old = self
            .installed()
            .filter(|&version| version != self.current());
        old.fold(0, |bits, version| bits | 1 << version.id)
    }

    /// Frees the superseded dictionaries in `unused`, which no slot names. One that something still
    /// holds stays until the next call.
    pub fn retire(&self, unused: u8) {
        let Ok(_installing) = self.installing.try_lock() else {
            return;
        };
        for id in (1..=DICTIONARIES).filter(|id| unused >> id & 1 != 0) {
            if let Ok(mut entry) = self.lock_of(id).try_write()
                && let Some(content) = entry.content_mut()
            {
                self.region.words(Word::Dictionaries)[usize::from(id)].publish(0);
                content.clear();
            }
        }
    }

    fn lock_of(&self, id: u8) -> &RwLock<Entry> {
        &self.entries[usize::from(id - 1)]
    }
}

fn version_of(region: &Region, id: u8) -> DictionaryVersion {
    DictionaryVersion {
        id,
        word: region.words(Word::Dictionaries)[usize::from(id)].get(),
    }
}

fn describe(content: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(content) << 32 | content.len() as u64
}
