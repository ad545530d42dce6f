//! The model of the race simulation, which knows what a read of each page may return.

use std::ops::Range;

use denseram_codec::Page;

use crate::{Error, PAGE};

/// A write or discard that has begun but not yet returned.
struct UnfinishedChange {
    page: u32,
    at: usize,
    bytes: Vec<u8>,
}

/// One state of a page.
#[derive(Clone)]
struct Version {
    bytes: Box<Page>,
    /// True if the owner has marked the page as dead, so that the store may drop the page.
    is_freed: bool,
}

pub struct RaceModel {
    first: u32,
    /// For each page, every state that it has had since `forget_history`, oldest first.
    versions: Vec<Vec<Version>>,
    /// A stack. One thread interrupts another by running inside it, so the last change to begin returns
    /// first.
    unfinished: Vec<UnfinishedChange>,
}

impl RaceModel {
    pub fn new(pages: Range<u32>) -> Self {
        let empty = Version {
            bytes: Box::new([0; PAGE]),
            is_freed: false,
        };
        Self {
            first: pages.start,
            versions: vec![vec![empty]; pages.len()],
            unfinished: Vec::new(),
        }
    }

    pub fn bytes(&self, page: u32) -> &Page {
        &self.latest(page).bytes
    }

    pub fn is_freed(&self, page: u32) -> bool {
        self.latest(page).is_freed
    }

    pub fn is_changing(&self, page: u32) -> bool {
        self.unfinished.iter().any(|change| change.page == page)
    }

    pub fn free(&mut self, page: u32) {
        let bytes = self.latest(page).bytes.clone();
        let is_freed = true;
        self.push(page, Version { bytes, is_freed });
    }

    pub fn begin_change(&mut self, page: u32, at: usize, bytes: Vec<u8>) {
        self.unfinished.push(UnfinishedChange { page, at, bytes });
    }

    /// Ends the latest change. The model may apply it this late, because no other thread runs between the
    /// change's last lock and its return.
    pub fn end_change(&mut self, has_succeeded: bool) {
        let change = self.unfinished.pop().unwrap();
        if has_succeeded {
            self.push(change.page, self.after(&change));
        }
    }

    /// Returns the index of the current version of `page`, to pass to `check_read` when the read returns.
    pub fn begin_read(&self, page: u32) -> usize {
        self.history(page).len() - 1
    }

    /// Asserts that a read returned a state that the page had at some moment during that read.
    pub fn check_read(&self, page: u32, began: usize, found: Result<&[u8], Error>) {
        let agrees = |version: &Version| match found {
            Ok(bytes) => *bytes == *version.bytes,
            Err(error) => error == Error::Swept && version.is_freed,
        };
        let history = self.history(page);
        assert!(
            history[began..].iter().any(agrees),
            "page {page} is wrong: {:?}",
            found.map(|_| "other bytes")
        );
    }

    /// Resolves the changes that a crash interrupted. Each may or may not have taken effect, and `read` shows
    /// which.
    pub fn settle(&mut self, mut read: impl FnMut(u32) -> Result<Page, Error>) {
        while let Some(change) = self.unfinished.last() {
            let (page, after) = (change.page, self.after(change));
            // A write clears the slot's marked and swept bits before it publishes the page. So after a crash
            // in between, a freed page that was already dropped may correctly read as zeros.
            let found = read(page);
            if self.is_freed(page) && found == Ok([0; PAGE]) {
                self.versions[(page - self.first) as usize]
                    .last_mut()
                    .unwrap()
                    .bytes
                    .fill(0);
            }
            self.end_change(found == Ok(*after.bytes) && *after.bytes != *self.bytes(page));
        }
    }

    /// Drops all but the latest state of each page. Call this only while no read is in progress.
    pub fn forget_history(&mut self) {
        for history in &mut self.versions {
            history.drain(..history.len() - 1);
        }
    }

    fn after(&self, change: &UnfinishedChange) -> Version {
        let mut bytes = self.latest(change.page).bytes.clone();
        bytes[change.at..][..change.bytes.len()].copy_from_slice(&change.bytes);
        let is_freed = false;
        Version { bytes, is_freed }
    }

    fn history(&self, page: u32) -> &[Version] {
        &self.versions[(page - self.first) as usize]
    }

    fn latest(&self, page: u32) -> &Version {
        self.history(page).last().unwrap()
    }

    fn push(&mut self, page: u32, version: Version) {
        self.versions[(page - self.first) as usize].push(version);
    }
}
