//! The trained dictionaries: the current one for new objects, and older ones for as long as a
//! page needs them.

use std::io;
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use super::region::{DICTIONARIES, DictionaryArea, Region, Shared, Word};
use crate::codec::zstd::{CDict, DDict, DICTIONARY_BYTES, Effort, Parameters};
use crate::sys::Unpoisoned;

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
pub struct CurrentCDict {
    cdict: CDict,
    /// `None` until it has loaded.
    of: Option<(DictionaryVersion, Effort)>,
    effort: Effort,
}

impl CurrentCDict {
    pub fn new(most: Effort) -> io::Result<Self> {
        Ok(Self {
            cdict: CDict::new(most)?,
            of: None,
            effort: most,
        })
    }

    pub fn prepare(&mut self, dictionaries: &Dictionaries, effort: Effort) {
        let version = dictionaries.current();
        self.effort = effort;
        if self.of != Some((version, effort)) {
            let content = dictionaries
                .entry(version.id)
                .map(|entry| entry.content.clone());
            let loaded = content.is_some_and(|content| self.cdict.load(content, effort));
            self.of = loaded.then_some((version, effort));
        }
    }

    pub fn is_outdated(&self, dictionaries: &Dictionaries) -> bool {
        self.of
            .is_some_and(|(version, _)| version != dictionaries.current())
    }

    pub fn parameters(&self) -> Parameters<'_> {
        match self.of {
            Some((version, _)) => Parameters::Dictionary(version.id, &self.cdict),
            None => Parameters::Level(self.effort.level()),
        }
    }

    pub fn release(&mut self) {
        self.of = None;
        self.cdict.release();
    }
}

/// One dictionary's bytes, and their form for decompressing.
pub struct Entry {
    content: Arc<DictionaryArea>,
    pub ddict: DDict,
}

impl Entry {
    /// `None` while anything is prepared from them.
    fn content_mut(&mut self) -> Option<&mut DictionaryArea> {
        self.ddict.release();
        Arc::get_mut(&mut self.content)
    }
}

pub struct Dictionaries {
    region: Arc<Region>,
    /// A reader locks its entry before it unlocks the leaf, so one in use cannot be retired.
    entries: Box<[RwLock<Entry>]>,
    /// A writer holds this until it has published, so no new page appears with an old dictionary.
    for_writes: RwLock<CurrentCDict>,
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
            let mut ddict = DDict::new()?;
            // With a damaged dictionary, the pages that touch the damage fail their checks.
            let is_sound = version.word != 0
                && ddict.load(content.clone())
                && describe((*content).as_ref()) == version.word;
            if !is_sound && u64::from(id) == region.get(Word::CurrentDictionary) {
                region.set(Word::CurrentDictionary, 0);
            }
            Ok(RwLock::new(Entry { content, ddict }))
        };
        let this = Self {
            entries: (1..=DICTIONARIES)
                .map(open_entry)
                .collect::<io::Result<_>>()?,
            for_writes: RwLock::new(CurrentCDict::new(Effort::Fast)?),
            installing: Mutex::default(),
            region,
        };
        this.for_writes
            .write()
            .unpoisoned()
            .prepare(&this, Effort::Fast);
        Ok(this)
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

    pub fn has_room(&self, limit: Option<u64>) -> bool {
        (self.installed().count() as u64 + 1) * DICTIONARY_BYTES as u64 <= Self::share_of(limit)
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

    /// `None` for the moment in which the dictionary changes: a write never waits for that.
    pub fn for_writes(&self) -> Option<RwLockReadGuard<'_, CurrentCDict>> {
        self.for_writes.try_read().ok()
    }

    /// Makes `content` the current dictionary. It may wait in the kernel's reclaim.
    pub fn install(&self, content: &[u8]) -> io::Result<()> {
        let _installing = self.installing.lock().unpoisoned();
        let id = (1..=DICTIONARIES)
            .find(|&id| !self.has(id))
            .ok_or(io::ErrorKind::StorageFull)?;
        let mut entry = self.lock_of(id).write().unpoisoned();
        entry
            .content_mut()
            .ok_or(io::ErrorKind::ResourceBusy)?
            .fill(content)?;
        let shared = entry.content.clone();
        if !entry.ddict.load(shared) {
            entry.content_mut().map(DictionaryArea::clear);
            return Err(io::ErrorKind::InvalidData.into());
        }
        drop(entry);
        self.region.words(Word::Dictionaries)[usize::from(id)].publish(describe(content));
        let mut for_writes = self.for_writes.write().unpoisoned();
        self.region.set(Word::CurrentDictionary, id.into());
        for_writes.prepare(self, Effort::Fast);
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
