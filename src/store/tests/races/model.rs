//! What each page must hold.

use std::ops::Range;

use crate::store::{Error, PAGE, Page};

/// A change to a page that has begun and not returned.
struct Unfinished {
    page: u32,
    at: usize,
    bytes: Vec<u8>,
}

/// One state of a page.
#[derive(Clone)]
struct Version {
    bytes: Box<Page>,
    /// The kernel has freed its swap slot, so the store may drop it.
    is_freed: bool,
}

pub struct Model {
    first: u32,
    /// For each page, every state since the store was last quiet. The latest is last.
    versions: Vec<Vec<Version>>,
    /// Threads interrupt each other, so the last to begin is the first to return.
    unfinished: Vec<Unfinished>,
}

impl Model {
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
        self.unfinished.push(Unfinished { page, at, bytes });
    }

    /// A change takes effect under its last lock, and no thread runs between that and its return.
    pub fn end_change(&mut self, has_succeeded: bool) {
        let change = self.unfinished.pop().unwrap();
        if has_succeeded {
            self.push(change.page, self.after(&change));
        }
    }

    /// Marks the start of a read of `page`.
    pub fn begin_read(&self, page: u32) -> usize {
        self.history(page).len() - 1
    }

    /// A read must give a state that the page had at some moment between its start and its return.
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

    /// After a crash each unfinished change has happened or not. `read` says which.
    pub fn settle(&mut self, mut read: impl FnMut(u32) -> Result<Page, Error>) {
        while let Some(change) = self.unfinished.last() {
            let (page, after) = (change.page, self.after(change));
            // The kernel's mark is cleared first, so a freed page that is lost is not wrong.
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

    /// Call it while no read is under way.
    pub fn forget_history(&mut self) {
        for history in &mut self.versions {
            history.drain(..history.len() - 1);
        }
    }

    fn after(&self, change: &Unfinished) -> Version {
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
