//! The simulated threads, which make requests and run maintenance steps. One thread interrupts another by
//! running inside that thread's [`race_point`](super::race_point).

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use denseram_codec::{CLUSTER, Page};
use fastrand::Rng;

use super::model::RaceModel;
use crate::tests::TestMarks;
use crate::{Assistant, Error, Handle, Job, Maintainer, Next, PAGE, Store};

/// The number of handles. Each can have one request in progress, so one request can interrupt another.
const HANDLES: usize = 2;

/// The state of the simulation that survives a simulated crash.
pub struct SimulationState {
    pub random: RefCell<Rng>,
    pub model: RefCell<RaceModel>,
    pub now: Cell<SystemTime>,
    /// The pages that requests use. There are few, so that threads often collide on one page.
    pub pages: Range<u32>,
    /// The bitmaps of dead pages. `None` if the simulated owner marks no pages.
    pub marks: Option<Arc<TestMarks>>,
    /// On average, one race point in this many is interrupted.
    pub rarity: u32,
    pub interruptions: Cell<u64>,
    pub refusals: Cell<u64>,
}

impl SimulationState {
    pub fn below(&self, end: u32) -> u32 {
        self.random.borrow_mut().u32(..end)
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    pub fn pass(&self, time: Duration) {
        self.now.set(self.now.get() + time);
    }

    fn any_page(&self) -> u32 {
        self.pages.start + self.below(self.pages.len() as u32)
    }

    /// Generates random contents for a page: same-filled, incompressible, a duplicate, nearly a duplicate, or mostly zeros. Most
    /// kinds are fast to compress.
    fn contents(&self) -> Page {
        let mut bytes = [0; PAGE];
        match self.below(12) {
            0 => bytes.fill(self.below(2) as u8),
            1 => self.random.borrow_mut().fill(&mut bytes),
            2 | 3 => bytes = *self.model.borrow().bytes(self.any_page()),
            4..=6 => {
                bytes = *self.model.borrow().bytes(self.any_page());
                bytes[self.below(PAGE as u32) as usize] ^= 1;
            }
            _ => {
                let length = self.pick(&[8, 100, 200, 200, 700]);
                self.random.borrow_mut().fill(&mut bytes[..length]);
            }
        }
        bytes
    }
}

/// The threads of one worker.
pub struct Threads {
    pub store: Store,
    outside: Rc<SimulationState>,
    /// The idle handles. A running thread takes its handle, or the maintainer, out of this struct.
    handles: RefCell<Vec<Handle>>,
    maintainer: RefCell<Option<Maintainer>>,
    assistant: Assistant,
}

impl Threads {
    pub fn new(store: Store, outside: Rc<SimulationState>) -> Self {
        let mut maintainer = store.maintainer_with(None).unwrap();
        Self {
            assistant: maintainer.add_assistant().unwrap(),
            handles: RefCell::new(Vec::from_iter(
                (0..HANDLES).map(|_| store.handle().unwrap()),
            )),
            maintainer: RefCell::new(Some(maintainer)),
            store,
            outside,
        }
    }

    pub fn interrupt(&self) {
        let outside = &self.outside;
        // A request has only a few race points, so each gets a fixed, high chance of an interruption.
        let is_in_request = self.handles.borrow().len() < HANDLES;
        if outside.below(if is_in_request { 4 } else { outside.rarity }) > 0 {
            return;
        }
        outside.interruptions.update(|count| count + 1);
        if outside.below(4) == 0 {
            self.assistant.run_once();
        }
        if outside.below(3) > 0 || self.maintain(1).is_none() {
            self.request();
        }
    }

    /// Runs up to `steps` maintenance steps. `None` if maintenance is already running.
    pub fn maintain(&self, steps: u32) -> Option<()> {
        let mut maintainer = self.maintainer.take()?;
        for _ in 0..steps {
            self.refill();
            maintainer.throttled = self.outside.below(8) == 0;
            maintainer.set_idle_cpus(self.outside.pick(&[0, 1]));
            let pages = self.outside.pick(&[1, 64, 64]);
            match maintainer.maintain(self.outside.now.get(), pages) {
                Next::Now | Next::Soon => {}
                Next::After(_) | Next::Idle => break,
            }
        }
        self.maintainer.replace(Some(maintainer));
        Some(())
    }

    /// Drops the maintainer, and with it any frames that a search has borrowed.
    pub fn end_maintenance(&self) {
        self.maintainer.take();
    }

    /// Starts `job`. Any job in progress is abandoned.
    pub fn begin(&self, job: Job) {
        self.maintainer.borrow_mut().as_mut().unwrap().begin(job);
    }

    /// Makes one request, if a handle is free.
    pub fn request(&self) {
        let Some(mut handle) = self.handles.borrow_mut().pop() else {
            return;
        };
        let outside = &self.outside;
        // An owner that marks dead pages never has two requests in flight for the same page.
        let has_marks = outside.marks.is_some();
        let page = outside.any_page();
        let is_busy = has_marks && outside.model.borrow().is_changing(page);
        let part = match has_marks || outside.below(3) > 0 {
            true => 0..PAGE,
            false => outside.pick(&[0, 8, 16]) + 1..outside.pick(&[24, 32, PAGE]),
        };
        match outside.below(10) {
            _ if is_busy => {}
            0..=4 => {
                let bytes = outside.contents()[part.clone()].to_vec();
                self.change(page, part.start, bytes, |at, bytes| handle.write(at, bytes));
            }
            5 if has_marks => self.free(page),
            5 => self.change(page, part.start, vec![0; part.len()], |at, zeros| {
                handle.discard(at, zeros.len() as u64)
            }),
            6 => {
                let first = page.min(outside.pages.end - CLUSTER as u32);
                self.read(&mut handle, first..first + CLUSTER as u32);
            }
            // The third read of a page promotes it to the hot tier, which stores it again.
            _ => (0..outside.pick(&[1, 3])).for_each(|_| self.read(&mut handle, page..page + 1)),
        }
        self.handles.borrow_mut().push(handle);
    }

    /// Reads every page, and checks the store's invariants.
    pub fn check(&self) {
        let handle = &mut self.handles.borrow_mut()[0];
        self.store.verify().unwrap();
        for page in self.outside.pages.clone() {
            self.read(handle, page..page + 1);
        }
    }

    /// Tells the model which of the requests that a crash interrupted have taken effect.
    pub fn settle(&self) {
        let handle = &mut self.handles.borrow_mut()[0];
        self.outside.model.borrow_mut().settle(|page| {
            let mut bytes = [0; PAGE];
            handle.read(offset_of(page), &mut bytes).map(|()| bytes)
        });
    }

    fn refill(&self) {
        while self.store.frames().has_reserve() && self.store.frames().refill(u64::MAX) {}
    }

    fn free(&self, page: u32) {
        self.outside.model.borrow_mut().free(page);
        let marks = self.outside.marks.as_ref().unwrap();
        marks.mark(page as usize / 64, 1 << (page % 64));
    }

    fn change(
        &self,
        page: u32,
        at: usize,
        bytes: Vec<u8>,
        request: impl FnOnce(u64, &[u8]) -> Result<(), Error>,
    ) {
        let model = &self.outside.model;
        self.refill();
        model.borrow_mut().begin_change(page, at, bytes.clone());
        let outcome = request(offset_of(page) + at as u64, &bytes);
        model.borrow_mut().end_change(outcome.is_ok());
        if let Err(error) = outcome {
            assert_eq!(error, Error::NoSpace);
            self.outside.refusals.update(|count| count + 1);
        }
    }

    fn read(&self, handle: &mut Handle, pages: Range<u32>) {
        let model = &self.outside.model;
        let began = Vec::from_iter(pages.clone().map(|page| model.borrow().begin_read(page)));
        let mut bytes = vec![0xee; pages.len() * PAGE];
        match handle.read(offset_of(pages.start), &mut bytes) {
            Ok(()) => {
                for ((page, began), bytes) in pages.zip(began).zip(bytes.chunks(PAGE)) {
                    model.borrow().check_read(page, began, Ok(bytes));
                }
            }
            Err(Error::Swept) if pages.len() > 1 => assert!(self.outside.marks.is_some()),
            Err(error) => model.borrow().check_read(pages.start, began[0], Err(error)),
        }
    }
}

fn offset_of(page: u32) -> u64 {
    u64::from(page) * PAGE as u64
}
