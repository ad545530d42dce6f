//! A thread that reads FUSE requests from the kernel and answers them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use denseram_linux::memory::Buffer;
use denseram_store::Error;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::channel::{DeferredFuseRequest, FuseChannel};
use super::wire::{self, BLOCK, MAX_DATA, WRITE_HEAD};
use crate::blocking::BlockingQueue;
use crate::busy_poll::BusyPoll;
use crate::context::IoContext;

/// The offset in bytes of a request's data within the buffer. The headers are read in just before this
/// offset, so that the data is page-aligned.
const DATA: usize = BLOCK as usize;
pub(super) const BUFFER_BYTES: usize = DATA + MAX_DATA;

pub(super) struct FuseReader {
    channel: Arc<FuseChannel>,
    blocking: Arc<BlockingQueue<DeferredFuseRequest>>,
    context: IoContext,
    buffer: Buffer,
    events: OwnedFd,
}

impl FuseReader {
    pub fn new(
        channel: Arc<FuseChannel>,
        blocking: Arc<BlockingQueue<DeferredFuseRequest>>,
        context: IoContext,
        buffer: Buffer,
    ) -> io::Result<Self> {
        let (events, unused) = (epoll::create(CreateFlags::CLOEXEC)?, EventData::new_u64(0));
        // With EXCLUSIVE, a request wakes only the first idle reader. Under light load one reader does all
        // the work, and its caches stay warm.
        let one_reader = EventFlags::IN | EventFlags::EXCLUSIVE;
        epoll::add(&events, &channel.device, unused, one_reader)?;
        epoll::add(&events, &channel.stop, unused, EventFlags::IN)?;
        Ok(Self {
            channel,
            blocking,
            context,
            buffer,
            events,
        })
    }

    /// Answers the request that a dead worker's reader left in this buffer, if there is one.
    pub fn finish_request(&mut self) {
        let message = &self.buffer[DATA - WRITE_HEAD..];
        if let Some(length) = wire::unanswered_length(self.channel.device.as_fd(), message) {
            self.answer(length);
        }
    }

    /// Serves until the server stops or the file system ends.
    pub fn serve(&mut self) {
        let mut busy_poll = BusyPoll::default();
        loop {
            self.wait(None);
            // Touch every page of the buffer first. If we were killed while the kernel faulted the buffer in,
            // the kernel would fail the request.
            self.buffer.chunks_mut(DATA).for_each(|page| page[0] = 1);
            loop {
                if !self.drain() {
                    return;
                }
                if !busy_poll.wait(|limit| self.wait(Some(limit))) {
                    break;
                }
            }
            self.buffer.release();
            self.context.release_buffers();
        }
    }

    /// Waits for a request or for the stop signal. False means that `limit` ran out.
    fn wait(&self, limit: Option<Duration>) -> bool {
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let mut events = [MaybeUninit::uninit(); 2];
        let ready = epoll::wait(&self.events, &mut events, limit.as_ref());
        !ready.is_ok_and(|(ready, _)| ready.is_empty())
    }

    /// Answers requests until none is waiting. False if the server is stopping or the file system has ended.
    fn drain(&mut self) -> bool {
        while !self.channel.stopping.load(SeqCst) {
            match rustix::io::read(&self.channel.device, &mut self.buffer[DATA - WRITE_HEAD..]) {
                Ok(length) => self.answer(length),
                Err(Errno::AGAIN) => return true,
                Err(Errno::INTR | Errno::NOENT) => {}
                Err(Errno::NODEV | Errno::CONNABORTED) => break,
                // Ending only this thread would hang the device. A panic gets the whole worker replaced.
                Err(errno) => panic!("cannot read a FUSE request: {errno}"),
            }
        }
        false
    }

    fn answer(&mut self, length: usize) {
        let channel = &self.channel;
        let message = &self.buffer[DATA - WRITE_HEAD..][..length];
        let Some((unique, request)) = wire::parse(channel.device.as_fd(), message, channel.size)
        else {
            return;
        };
        let payload = &mut self.buffer[DATA..];
        match self.context.execute(request, payload, None) {
            Err(Error::WouldBlock) => {
                self.blocking
                    .defer(request, None, channel.defer(unique, request, payload))
            }
            result => channel.complete(unique, request, payload, result),
        }
    }
}
