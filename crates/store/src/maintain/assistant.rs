//! Lets other threads compress clusters for the maintainer.
//!
//! An assistant only turns bytes into an object. The maintainer still reads the pages and publishes the
//! objects, so the rules about watches, dictionaries and crashes stay those of a single thread.

use std::io;
use std::sync::{Arc, Condvar, Mutex, RwLock};

use denseram_codec::zstd::CompressorInput;
use denseram_codec::{CLUSTER, DenseEncoder, Object, PAGE, Page};
use denseram_linux::Unpoisoned;
use denseram_linux::memory::Buffer;

use crate::dictionaries::PreparedDictionary;
use crate::table::WINDOW;

/// With this many assistants, each cluster of a window has a thread of its own.
pub const MOST_ASSISTANTS: usize = WINDOW as usize / CLUSTER - 1;

/// Compresses clusters for a [`Maintainer`](super::Maintainer), on a thread that the store's owner provides.
#[derive(Clone)]
pub struct Assistant(Arc<Shared>);

struct Shared {
    /// Locked for as long as a cluster is being compressed.
    task: Mutex<Task>,
    posted: Condvar,
    /// The maintainer's dictionary, which stays the same while any cluster is posted.
    dictionary: Arc<RwLock<PreparedDictionary>>,
}

struct Task {
    encoder: DenseEncoder,
    pages: Buffer,
    /// The number of pages that wait to be compressed, and the bytes that they are expected to take.
    waiting: Option<(usize, usize)>,
}

impl Assistant {
    pub(super) fn new(
        input: CompressorInput,
        dictionary: Arc<RwLock<PreparedDictionary>>,
    ) -> io::Result<Self> {
        let task = Task {
            encoder: DenseEncoder::new(input)?,
            pages: Buffer::scratch(CLUSTER * PAGE)?,
            waiting: None,
        };
        Ok(Self(Arc::new(Shared {
            task: task.into(),
            posted: Condvar::new(),
            dictionary,
        })))
    }

    /// The size of an assistant's scratch memory in bytes, when all of it is resident.
    pub(super) fn bytes(input: CompressorInput) -> usize {
        DenseEncoder::bytes(input) + Buffer::bytes_for(CLUSTER * PAGE)
    }

    /// Compresses each cluster that the maintainer posts, and sleeps in between.
    pub fn run(&self) -> ! {
        let mut task = self.0.task.lock().unpoisoned();
        loop {
            self.compress(&mut task);
            task = self.0.posted.wait(task).unpoisoned();
        }
    }

    /// Hands over `pages`. See [`DenseEncoder::encode_expecting`] for `expected`.
    pub(super) fn post(&self, pages: &[Page], expected: usize) {
        let mut task = self.0.task.lock().unpoisoned();
        task.pages[..size_of_val(pages)].copy_from_slice(pages.as_flattened());
        task.waiting = Some((pages.len(), expected));
        drop(task);
        self.0.posted.notify_one();
    }

    /// Passes the object of the posted pages to `take`. If the assistant's thread has not started on the pages,
    /// the caller compresses them itself.
    pub(super) fn collect(&self, take: impl FnOnce(Object)) {
        let mut task = self.0.task.lock().unpoisoned();
        self.compress(&mut task);
        take(task.encoder.last_object());
    }

    pub(super) fn release(&self) {
        let mut task = self.0.task.lock().unpoisoned();
        task.encoder.release();
        task.pages.release();
    }

    fn compress(&self, task: &mut Task) {
        if let Some((count, expected)) = task.waiting.take() {
            let (pages, dictionary) = (
                task.pages.as_chunks().0,
                self.0.dictionary.read().unpoisoned(),
            );
            task.encoder
                .encode_expecting(&pages[..count], dictionary.get(), expected);
        }
    }
}
