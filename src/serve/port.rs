//! What a front end sees of a device.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::Activity;
use super::fence::Fence;
use super::meter::{Direction, Meter, Tap};
use crate::store::{Error, Extent, Handle, Store};
use crate::sys::process;

/// What the process around the front ends does for them.
pub trait Host: Send + Sync {
    /// Runs first on every thread that serves requests.
    fn prepare_thread(&self);

    /// Waits while room is being made for a refused write. False means that none is coming.
    fn wait_for_room(&self) -> bool;

    /// Whether the limit allows for `bytes` more outside the store.
    fn can_afford(&self, bytes: u64) -> bool;
}

/// Whether a port may keep its thread waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Answers [`Error::WouldBlock`] instead of waiting for flash or for room. The request then
    /// belongs on a [`Lane`](super::Lane).
    Fast,
    /// Waits, and never answers [`Error::WouldBlock`].
    Patient,
}

/// A store, ready to be served.
#[derive(Clone)]
pub struct Export {
    /// The data.
    pub store: Store,
    /// Counts the requests of every port.
    pub meter: Arc<Meter>,
    /// The policy around the store.
    pub host: Arc<dyn Host>,
    /// Front ends that can serve swap keep this up to date.
    pub activity: Arc<Activity>,
}

impl Export {
    /// Makes a port for one thread. Its memory costs RAM only once used.
    pub fn port(&self, pace: Pace) -> io::Result<Port> {
        let mut handle = self.store.handle()?;
        if pace == Pace::Fast {
            handle.keep_off_flash();
        }
        Ok(Port {
            handle,
            pace,
            tap: Tap::new(self.meter.clone()),
            host: self.host.clone(),
        })
    }

    /// Starts a thread that serves requests.
    pub fn spawn<T: Send + 'static>(
        &self,
        name: &str,
        serve: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JoinHandle<T>> {
        let host = self.host.clone();
        process::start_thread(name, move || {
            host.prepare_thread();
            serve()
        })
    }
}

/// One thread's access to an export. No method allocates, and each checks its range.
pub struct Port {
    handle: Handle,
    pace: Pace,
    tap: Tap,
    host: Arc<dyn Host>,
}

impl Port {
    /// Fills `buffer` from `offset`.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let bytes = buffer.len() as u64;
        self.run(Direction::Read, bytes, |handle| handle.read(offset, buffer))
    }

    /// Stores `data` at `offset`.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Error> {
        let bytes = data.len() as u64;
        self.run(Direction::Write, bytes, |handle| handle.write(offset, data))
    }

    /// Makes the range read as zeros and frees its memory: both a discard and a write of zeros.
    pub fn discard(&mut self, offset: u64, length: u64) -> Result<(), Error> {
        self.run(Direction::Discard, length, |handle| {
            handle.discard(offset, length)
        })
    }

    /// A write of `data`, or else a discard of `length` bytes, that `fence` can stop.
    pub(super) fn change(
        &mut self,
        fence: &Fence,
        offset: u64,
        length: u64,
        data: Option<&[u8]>,
    ) -> Result<(), Error> {
        let direction = data.map_or(Direction::Discard, |_| Direction::Write);
        self.run(direction, length, |handle| {
            fence.pass(|| match data {
                Some(data) => handle.write(offset, data),
                None => handle.discard(offset, length),
            })
        })
    }

    /// Describes the run of data or of holes that starts at `offset`, up to `length` bytes.
    pub fn extent(&mut self, offset: u64, length: u64) -> Result<Extent, Error> {
        self.handle.extent(offset, length)
    }

    /// Gives scratch memory back to the kernel, for a thread that has gone idle.
    pub fn rest(&mut self) {
        self.handle.rest();
    }

    fn run(
        &mut self,
        direction: Direction,
        bytes: u64,
        mut request: impl FnMut(&mut Handle) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let started = self.tap.start();
        let result = loop {
            match request(&mut self.handle) {
                Err(Error::NoSpace) if self.pace == Pace::Fast => return Err(Error::WouldBlock),
                Err(Error::WouldBlock) => return Err(Error::WouldBlock),
                Err(Error::NoSpace) if self.host.wait_for_room() => {}
                result => break result,
            }
        };
        self.tap.finish(direction, bytes, started, result);
        result
    }
}
