//! Lets other threads compress clusters and search for similar pages, for the maintainer.
//!
//! An assistant works only within one of the maintainer's steps. For a cluster it only turns bytes into an
//! object, and the maintainer reads and publishes the pages. So watches stay those of a single thread.

use std::io;
use std::sync::{Arc, Condvar, Mutex, RwLock};

use denseram_codec::zstd::CompressorInput;
use denseram_codec::{CLUSTER, DenseEncoder, Object, PAGE, Page};
use denseram_linux::Unpoisoned;
use denseram_linux::memory::Buffer;

use super::searcher::{Searcher, WindowSearch};
use super::shared_slots::SharedSlots;
use crate::core::Core;
use crate::dictionaries::PreparedDictionary;
use crate::reader::PageReader;
use crate::table::WINDOW;

/// With this many assistants, each cluster of a window has a thread of its own.
pub const MOST_ASSISTANTS: usize = WINDOW as usize / CLUSTER - 1;

/// Works for a [`Maintainer`](super::Maintainer), on a thread that the store's owner provides.
#[derive(Clone)]
pub struct Assistant(Arc<Shared>);

struct Shared {
    core: Arc<Core>,
    /// Locked for as long as the work takes.
    task: Mutex<Task>,
    posted: Condvar,
    /// The maintainer's dictionary, which stays the same while any work is posted.
    dictionary: Arc<RwLock<PreparedDictionary>>,
}

struct Task {
    encoder: DenseEncoder,
    reader: PageReader,
    pages: Buffer,
    waiting: Option<Work>,
    /// The result of the last search.
    free_slots: Option<SharedSlots>,
}

enum Work {
    /// Compress the first `count` pages, which are `expected` to take at most this many bytes.
    Cluster {
        count: usize,
        expected: usize,
    },
    Search(WindowSearch),
}

impl Assistant {
    pub(super) fn new(
        core: Arc<Core>,
        input: CompressorInput,
        dictionary: Arc<RwLock<PreparedDictionary>>,
    ) -> io::Result<Self> {
        let task = Task {
            encoder: DenseEncoder::new(input)?,
            pages: Buffer::scratch(CLUSTER * PAGE)?,
            reader: PageReader::new(1, false)?,
            waiting: None,
            free_slots: None,
        };
        Ok(Self(Arc::new(Shared {
            core,
            task: task.into(),
            posted: Condvar::new(),
            dictionary,
        })))
    }

    /// The size of an assistant's scratch memory in bytes, when all of it is resident.
    pub(super) fn bytes(input: CompressorInput) -> usize {
        DenseEncoder::bytes(input) + PageReader::bytes(1, false) + Buffer::bytes_for(CLUSTER * PAGE)
    }

    /// Does the work that the maintainer posts, and sleeps in between.
    pub fn run(&self) -> ! {
        let mut task = self.0.task.lock().unpoisoned();
        loop {
            self.work(&mut task);
            task = self.0.posted.wait(task).unpoisoned();
        }
    }

    /// Does any posted work on this thread, unless the assistant is busy.
    #[cfg(test)]
    pub fn run_once(&self) {
        if let Ok(mut task) = self.0.task.try_lock() {
            self.work(&mut task);
        }
    }

    /// Hands over `pages`. See [`DenseEncoder::encode_expecting`] for `expected`.
    pub(super) fn post_cluster(&self, pages: &[Page], expected: usize) {
        let mut task = self.0.task.lock().unpoisoned();
        task.pages[..size_of_val(pages)].copy_from_slice(pages.as_flattened());
        task.waiting = Some(Work::Cluster {
            count: pages.len(),
            expected,
        });
        drop(task);
        self.0.posted.notify_one();
    }

    /// Passes the object of the posted pages to `take`. If the assistant's thread has not started on the pages,
    /// the caller compresses them itself.
    pub(super) fn collect_cluster(&self, take: impl FnOnce(Object)) {
        let mut task = self.0.task.lock().unpoisoned();
        self.work(&mut task);
        take(task.encoder.last_object());
    }

    pub(super) fn post_search(&self, search: WindowSearch) {
        self.0.task.lock().unpoisoned().waiting = Some(Work::Search(search));
        self.0.posted.notify_one();
    }

    /// Waits for the posted search, or does it if the assistant's thread has not started on it. See
    /// [`Searcher::run`] for the result.
    pub(super) fn collect_search(&self) -> Option<SharedSlots> {
        let mut task = self.0.task.lock().unpoisoned();
        self.work(&mut task);
        task.free_slots.take()
    }

    pub(super) fn release(&self) {
        let mut task = self.0.task.lock().unpoisoned();
        task.encoder.release();
        task.reader.release();
        task.pages.release();
    }

    fn work(&self, task: &mut Task) {
        let Some(work) = task.waiting.take() else {
            return;
        };
        let dictionary = self.0.dictionary.read().unpoisoned();
        let Task {
            encoder,
            reader,
            pages,
            ..
        } = task;
        match work {
            Work::Cluster { count, expected } => {
                encoder.encode_expecting(&pages.as_chunks().0[..count], dictionary.get(), expected);
            }
            Work::Search(search) => {
                task.free_slots = Some(
                    Searcher::new(&self.0.core, reader, encoder, dictionary.get(), pages)
                        .run(search),
                );
            }
        }
    }
}
