//! The trained dictionaries: the current one for new objects, and older ones for as long as a
//! page needs them.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard};

use super::codec::zstd::{DICTIONARY_BYTES, Digest, Effort, Key, Recipe};
use super::region::{DICTIONARIES, Region, Shared, Word};
use crate::sys::Unpoisoned;

/// A dictionary's number and the word that describes it. A number is used again; this is not.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Edition {
    pub id: u8,
    word: u64,
}

impl Edition {
    pub fn length(self) -> usize {
        self.word as u32 as usize
    }
}

/// The current dictionary, prepared for one effort.
pub struct Prepared {
    digest: Digest,
    /// `None` until it has loaded.
    of: Option<(Edition, Effort)>,
    effort: Effort,
}

impl Prepared {
    pub fn new(region: Arc<Region>, most: Effort) -> io::Result<Self> {
        Ok(Self {
            digest: Digest::new(region, most)?,
            of: None,
            effort: most,
        })
    }

    pub fn prepare(&mut self, edition: Edition, effort: Effort) {
        self.effort = effort;
        if self.of != Some((edition, effort)) {
            let loaded = edition.id != 0 && self.digest.load(edition.id, edition.length(), effort);
            self.of = loaded.then_some((edition, effort));
        }
    }

    pub fn recipe(&self) -> Recipe<'_> {
        match self.of {
            Some((edition, _)) => Recipe::Dictionary(edition.id, &self.digest),
            None => Recipe::Level(self.effort.level()),
        }
    }

    pub fn release(&mut self) {
        self.of = None;
        self.digest.release();
    }
}

pub struct Dictionaries {
    region: Arc<Region>,
    /// A reader takes its key before it unlocks the leaf, so a key in use cannot be retired.
    keys: Box<[RwLock<Key>]>,
    /// A writer holds this until it has published, so no new page appears with an old dictionary.
    for_writes: RwLock<Prepared>,
    installing: Mutex<()>,
}

impl Dictionaries {
    pub fn open(region: Arc<Region>) -> io::Result<Self> {
        let key = |_| Key::new(region.clone()).map(RwLock::new);
        let this = Self {
            keys: (0..DICTIONARIES).map(key).collect::<io::Result<_>>()?,
            for_writes: RwLock::new(Prepared::new(region.clone(), Effort::Fast)?),
            installing: Mutex::default(),
            region,
        };
        for edition in this.installed() {
            // With a damaged dictionary, the pages that touch the damage fail their checks.
            let intact = describe(this.content(edition)) == edition.word;
            let loaded = this
                .key_lock(edition.id)
                .write()
                .unpoisoned()
                .load(edition.id, edition.length());
            if !(intact && loaded) && edition == this.current() {
                this.region.set(Word::CurrentDictionary, 0);
            }
        }
        this.for_writes
            .write()
            .unpoisoned()
            .prepare(this.current(), Effort::Fast);
        Ok(this)
    }

    /// Its number is 0 if there is none.
    pub fn current(&self) -> Edition {
        self.edition(self.region.get(Word::CurrentDictionary) as u8)
    }

    pub fn installed(&self) -> impl Iterator<Item = Edition> {
        (1..=DICTIONARIES)
            .map(|id| self.edition(id))
            .filter(|edition| edition.word != 0)
    }

    /// The RAM that is set aside for dictionaries under `limit`.
    pub fn share_of(limit: Option<u64>) -> u64 {
        let most = u64::from(DICTIONARIES) * DICTIONARY_BYTES as u64;
        limit.map_or(most, |limit| most.min(limit / 8))
    }

    pub fn has_room(&self, limit: Option<u64>) -> bool {
        (self.installed().count() as u64 + 1) * DICTIONARY_BYTES as u64 <= Self::share_of(limit)
    }

    pub fn resident_bytes(&self) -> u64 {
        self.installed()
            .map(|edition| self.frames_of(edition.id, edition.length()).len() as u64)
            .sum()
    }

    pub fn content(&self, edition: Edition) -> &[u8] {
        match edition.id {
            0 => &[],
            id => &self.region.bytes(self.region.dictionary_room(id))[..edition.length()],
        }
    }

    pub fn key(&self, id: u8) -> Option<RwLockReadGuard<'_, Key>> {
        (id != 0).then(|| self.key_lock(id).read().unpoisoned())
    }

    /// `None` for the moment in which the dictionary changes: a write never waits for that.
    pub fn for_writes(&self) -> Option<RwLockReadGuard<'_, Prepared>> {
        self.for_writes.try_read().ok()
    }

    /// Makes `content` the current dictionary. It may wait in the kernel's reclaim.
    pub fn install(&self, content: &[u8]) -> io::Result<()> {
        let _installing = self.installing.lock().unpoisoned();
        let free = (1..=DICTIONARIES).find(|&id| self.edition(id).word == 0);
        let id = free.ok_or(io::ErrorKind::StorageFull)?;
        let room = self.frames_of(id, content.len());
        self.region.segment().populate(room.clone())?;
        self.region.write(room.start, content);
        if !self
            .key_lock(id)
            .write()
            .unpoisoned()
            .load(id, content.len())
        {
            self.region.segment().release(room)?;
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.region.words(Word::Dictionaries)[usize::from(id)].publish(describe(content));
        let mut for_writes = self.for_writes.write().unpoisoned();
        self.region.set(Word::CurrentDictionary, id.into());
        for_writes.prepare(self.edition(id), Effort::Fast);
        Ok(())
    }

    /// A bit for each dictionary that no page can newly come to need.
    pub fn superseded(&self) -> u8 {
        let Ok(_installing) = self.installing.try_lock() else {
            return 0;
        };
        let old = self
            .installed()
            .filter(|&edition| edition != self.current());
        old.fold(0, |bits, edition| bits | 1 << edition.id)
    }

    /// Frees the superseded dictionaries in `unused`, which no slot names.
    pub fn retire(&self, unused: u8) {
        let Ok(_installing) = self.installing.try_lock() else {
            return;
        };
        for id in (1..=DICTIONARIES).filter(|id| unused >> id & 1 != 0) {
            if let Ok(mut key) = self.key_lock(id).try_write() {
                key.release();
                self.region.words(Word::Dictionaries)[usize::from(id)].publish(0);
                let _ = self
                    .region
                    .segment()
                    .release(self.region.dictionary_room(id));
            }
        }
    }

    fn edition(&self, id: u8) -> Edition {
        Edition {
            id,
            word: self.region.words(Word::Dictionaries)[usize::from(id)].get(),
        }
    }

    fn frames_of(&self, id: u8, length: usize) -> Range<usize> {
        let start = self.region.dictionary_room(id).start;
        start..start + length.next_multiple_of(self.region.shape.frame_bytes)
    }

    fn key_lock(&self, id: u8) -> &RwLock<Key> {
        &self.keys[usize::from(id - 1)]
    }
}

fn describe(content: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(content) << 32 | content.len() as u64
}
