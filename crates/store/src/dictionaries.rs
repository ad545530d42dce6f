//! Keeps the trained dictionaries. New objects use the current dictionary, and an older one is kept for as
//! long as any page needs it.

use std::io;
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use denseram_codec::dictionary::{DecodingDictionary, EncodingDictionary};
use denseram_codec::zstd::{DictionaryContent, Effort};
use denseram_linux::Unpoisoned;

use super::geometry::DICTIONARIES;
use super::region::{DictionaryArea, Region, Word};
use super::shared_atomic::SharedAtomic;

/// The largest size of a dictionary, in bytes. A larger one would save no more memory than it takes.
pub const DICTIONARY_BYTES: usize = 112 << 10;

/// Identifies one dictionary by its number and its header word (checksum and length). The number alone is not
/// enough, because numbers are reused.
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

/// Caches the current dictionary, prepared for compressing at one effort.
pub struct PreparedDictionary {
    prepared: EncodingDictionary,
    /// The dictionary and effort that `prepared` is for, or `None` if nothing is loaded.
    of: Option<(DictionaryVersion, Effort)>,
}

impl PreparedDictionary {
    pub fn new(most: Effort) -> io::Result<Self> {
        EncodingDictionary::new(most).map(|prepared| Self { prepared, of: None })
    }

    pub fn prepare(&mut self, dictionaries: &Dictionaries, effort: Effort) {
        let version = dictionaries.current();
        if self.of != Some((version, effort)) {
            let content = dictionaries
                .entry(version.id)
                .map(|entry| (version.id, entry.content.clone() as DictionaryContent));
            self.prepared.load(content, effort);
            self.of = Some((version, effort));
        }
    }

    /// The dictionary that is loaded, if any.
    fn version(&self) -> Option<DictionaryVersion> {
        self.of.map(|(version, _)| version)
    }

    pub fn get(&self) -> &EncodingDictionary {
        &self.prepared
    }

    pub fn is_outdated(&self, dictionaries: &Dictionaries) -> bool {
        self.version()
            .is_some_and(|version| version != dictionaries.current())
    }

    pub fn release(&mut self) {
        self.of = None;
        self.prepared.release();
    }
}

/// One dictionary's bytes, and the dictionary prepared for decompressing.
pub struct StoredDictionary {
    content: Arc<DictionaryArea>,
    pub decoding: DecodingDictionary,
}

impl StoredDictionary {
    /// Releases the decoder's reference to the bytes, and gives exclusive access to them. `None` while an
    /// encoder or the trainer still holds a reference.
    fn content_mut(&mut self) -> Option<&mut DictionaryArea> {
        self.decoding.release();
        Arc::get_mut(&mut self.content)
    }
}

pub struct Dictionaries {
    region: Arc<Region>,
    /// Dictionary `id` is at index `id - 1`. A reader locks its dictionary before it unlocks the leaf, so a
    /// dictionary cannot be retired while it is in use.
    entries: Box<[RwLock<StoredDictionary>]>,
    installing: Mutex<()>,
    /// The dictionary that dense writes use. Only the maintainer locks it for writing.
    for_writes: RwLock<PreparedDictionary>,
}

impl Dictionaries {
    pub fn open(region: Arc<Region>) -> io::Result<Self> {
        let open_entry = |id| {
            let version = version_of(&region, id);
            #[allow(unsafe_code)]
            // SAFETY: a region is open only once at a time. The keeper starts a worker only after the
            // previous worker has ended, and the library's API cannot open a region twice.
            let content =
                Arc::new(unsafe { DictionaryArea::new(region.clone(), id, version.length()) });
            let mut decoding = DecodingDictionary::new()?;
            // A damaged dictionary stays loaded, but is not used for new objects. Only the pages that depend
            // on its damaged bytes fail their checksums.
            let is_sound = version.word != 0
                && decoding.load(content.clone())
                && describe((*content).as_ref()) == version.word;
            if !is_sound && u64::from(id) == region.get(Word::CurrentDictionary) {
                region.set(Word::CurrentDictionary, 0);
            }
            Ok(RwLock::new(StoredDictionary { content, decoding }))
        };
        Ok(Self {
            entries: (1..=DICTIONARIES)
                .map(open_entry)
                .collect::<io::Result<_>>()?,
            installing: Mutex::default(),
            for_writes: PreparedDictionary::new(Effort::Quick)?.into(),
            region,
        })
    }

    /// The bytes of RAM to set aside for dictionaries, given the store's memory `limit`.
    pub fn share_of(limit: Option<u64>) -> u64 {
        let most = u64::from(DICTIONARIES) * DICTIONARY_BYTES as u64;
        limit.map_or(most, |limit| most.min(limit / 8))
    }

    /// The dictionary for new objects. Its `id` is 0 if there is none.
    pub fn current(&self) -> DictionaryVersion {
        version_of(&self.region, self.region.get(Word::CurrentDictionary) as u8)
    }

    pub fn current_content(&self) -> Option<Arc<DictionaryArea>> {
        self.entry(self.current().id)
            .map(|entry| entry.content.clone())
    }

    /// True if dictionary `id` is installed, or if `id` is 0, which means no dictionary.
    pub fn has(&self, id: u8) -> bool {
        id == 0 || version_of(&self.region, id).word != 0
    }

    pub fn installed(&self) -> impl Iterator<Item = DictionaryVersion> {
        (1..=DICTIONARIES)
            .map(|id| version_of(&self.region, id))
            .filter(|version| version.word != 0)
    }

    /// True if another dictionary may be installed. It must fit in the RAM set aside for dictionaries.
    pub fn has_room(&self) -> bool {
        let bytes = (self.installed().count() + 1) * DICTIONARY_BYTES;
        bytes as u64 <= Self::share_of(self.region.limit())
    }

    pub fn resident_bytes(&self) -> u64 {
        let frame_bytes = self.region.geometry.frame_bytes;
        self.installed()
            .map(|version| version.length().next_multiple_of(frame_bytes) as u64)
            .sum()
    }

    pub fn entry(&self, id: u8) -> Option<RwLockReadGuard<'_, StoredDictionary>> {
        (id != 0).then(|| self.lock_of(id).read().unpoisoned())
    }

    /// The current dictionary, prepared for a dense write. `None` if the maintainer has yet to prepare it.
    ///
    /// The write must keep the guard until it has published its slot. The guard keeps the dictionary out of
    /// [`superseded`](Self::superseded), so that a scan which misses the new slot cannot retire the dictionary.
    pub fn for_write(&self) -> Option<RwLockReadGuard<'_, PreparedDictionary>> {
        // Writes leave an outdated dictionary alone, so that the maintainer gets the lock.
        let prepared = self.for_writes.try_read().ok();
        prepared.filter(|prepared| prepared.version() == Some(self.current()))
    }

    /// Prepares the current dictionary for writes if `is_wanted`, and otherwise frees that memory. If a write
    /// holds the lock, this is left for a later call.
    pub fn prepare_for_writes(&self, is_wanted: bool) {
        let loaded = self.for_writes.read().unpoisoned().version();
        if loaded != is_wanted.then(|| self.current())
            && let Ok(mut prepared) = self.for_writes.try_write()
        {
            match is_wanted {
                true => prepared.prepare(self, Effort::Quick),
                false => prepared.release(),
            }
        }
    }

    /// Reads a dictionary of `length` bytes from `source`, and makes it the current one. This may block in
    /// the kernel's memory reclaim.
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

    /// A bit mask, by number, of the installed dictionaries that no new object will use: all but the current
    /// one and the one that is prepared for writes. It is 0 while a dictionary is being installed.
    pub fn superseded(&self) -> u8 {
        let Ok(_installing) = self.installing.try_lock() else {
            return 0;
        };
        let in_use = [
            Some(self.current()),
            self.for_writes.read().unpoisoned().version(),
        ];
        let old = self
            .installed()
            .filter(|&version| !in_use.contains(&Some(version)));
        old.fold(0, |bits, version| bits | 1 << version.id)
    }

    /// Frees the dictionaries in the bit mask `unused`. They must be superseded, and no slot may refer to
    /// them. A dictionary that is still locked or referenced is left for a later call.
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

    fn lock_of(&self, id: u8) -> &RwLock<StoredDictionary> {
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
