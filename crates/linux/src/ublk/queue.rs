//! Fetches and completes the requests of one queue of `/dev/ublkcN`, through an io_uring.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use rustix::io::Errno;

use super::abi::*;
use crate::epoll::EdgePoll;
use crate::event_fd::EventFd;
use crate::memory::{Buffer, KernelWords};

/// The `user_data` of the poll on the queue's wake-up eventfd. Any other `user_data` is a request's tag.
const WAKE_UP: u64 = u64::MAX;

/// A request. It owns its tag's buffer, which the kernel does not touch until the request is committed.
pub struct Io {
    tag: u16,
    pub op: u8,
    pub offset: u64,
    pub length: u64,
    pub buffer: Buffer,
}

pub enum UblkEvent {
    Io(Io),
    /// The `wake_up` eventfd that was passed to [`UblkQueue::open`] was signalled.
    WakeUp,
    /// The driver has cancelled a tag permanently, so the queue can no longer be served.
    Ended,
}

fn io_command(device: &OwnedFd, command: u32, payload: ublksrv_io_cmd) -> squeue::Entry {
    let tag = payload.tag;
    opcode::UringCmd16::new(Fd(device.as_raw_fd()), command)
        .cmd(zerocopy::transmute!(payload))
        .build()
        .user_data(tag.into())
}

/// With these flags, the kernel touches a queue's buffers only while the ring's own thread waits on the ring.
fn new_ring(info: &ublksrv_ctrl_dev_info) -> io::Result<IoUring> {
    IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .build(2 * u32::from(info.queue_depth))
}

/// Registers this thread as the server of a queue that has none, but serves no request. It does not map the
/// queue's request descriptors, because the driver may still reserve that mapping for a dead process.
pub fn claim_queue(device: &OwnedFd, q_id: u16, info: &ublksrv_ctrl_dev_info) -> io::Result<()> {
    // The buffer is never freed, because the driver may copy a request into it while the ring closes.
    let mut buffer = ManuallyDrop::new(Buffer::new(info.max_io_buf_bytes as usize)?);
    let (mut ring, addr) = (new_ring(info)?, buffer.as_mut_ptr() as u64);
    for tag in 0..info.queue_depth {
        let entry = io_command(
            device,
            UBLK_U_IO_FETCH_REQ,
            ublksrv_io_cmd {
                q_id,
                tag,
                result: 0,
                addr,
            },
        );
        // SAFETY: the entry points only at the buffer, which is never freed or read.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
    }
    ring.submit().map(drop)
}

/// One ublk queue. Only the thread that opened it may use it.
pub struct UblkQueue {
    ring: IoUring,
    device: Arc<OwnedFd>,
    q_id: u16,
    descriptors: KernelWords,
    /// The buffers that are lent to the kernel, indexed by tag. They are never freed, because the kernel may
    /// use them until some time after the ring has closed.
    buffers: ManuallyDrop<Vec<Option<Buffer>>>,
    wake_up: Arc<EventFd>,
    /// Signalled by the ring during [`UblkQueue::sleep`], and never read.
    arrivals: EventFd,
    poll: EdgePoll,
}

impl UblkQueue {
    /// Opens the queue, and offers all of its tags to the driver in one system call.
    pub fn open(
        device: Arc<OwnedFd>,
        q_id: u16,
        info: &ublksrv_ctrl_dev_info,
        wake_up: Arc<EventFd>,
    ) -> io::Result<Self> {
        let bytes = |tags: usize| {
            (tags * size_of::<ublksrv_io_desc>()).next_multiple_of(rustix::param::page_size())
        };
        let (depth, offset) = (
            usize::from(info.queue_depth),
            u64::from(q_id) * bytes(UBLK_MAX_QUEUE_DEPTH) as u64,
        );
        let mut queue = Self {
            ring: new_ring(info)?,
            descriptors: KernelWords::map(device.as_fd(), offset, bytes(depth) / 8, false)?,
            buffers: ManuallyDrop::new((0..depth).map(|_| None).collect()),
            arrivals: EventFd::new()?,
            poll: EdgePoll::new()?,
            device,
            q_id,
            wake_up,
        };
        let arrivals = queue.arrivals.as_fd();
        queue.poll.add(arrivals)?;
        // Watch `wake_up` directly, and not only through the ring. The ring would pass the event on only
        // after an RCU grace period. Kernels from 6.11 that lack a fix made in 2026 also pass it on only
        // once, and then signal no later request either.
        queue.poll.add(queue.wake_up.as_fd())?;
        queue
            .ring
            .submitter()
            .register_eventfd(arrivals.as_raw_fd())?;
        queue.ring.completion().disable_eventfd();
        for tag in 0..info.queue_depth {
            queue.fetch(
                UBLK_U_IO_FETCH_REQ,
                tag,
                0,
                Buffer::scratch(info.max_io_buf_bytes as usize)?,
            );
        }
        queue.ring.submit()?;
        queue.poll_wake_up();
        Ok(queue)
    }

    /// A descriptor that is signalled when an event arrives during [`sleep`](Self::sleep).
    pub fn arrivals(&self) -> BorrowedFd<'_> {
        self.arrivals.as_fd()
    }

    /// Queues the reply to a request, which the next `wait` sends. `result` is the length in bytes, or a
    /// negative errno.
    pub fn commit(&mut self, io: Io, result: i32) {
        self.fetch(UBLK_U_IO_COMMIT_AND_FETCH_REQ, io.tag, result, io.buffer);
    }

    /// Sends the queued replies, and waits for an event. False if none came within `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<bool> {
        let limit = Timespec::from(timeout);
        let waited = self
            .ring
            .submitter()
            .submit_with_args(1, &SubmitArgs::new().timespec(&limit));
        match waited.as_ref().map_err(Errno::from_io_error) {
            // A call that submitted entries returns `Ok` even if its wait timed out, so look at the ring
            // itself. If the call submitted only some entries, it did not wait. Return true then, so that the
            // caller does not sleep with the rest unsent.
            Err(Some(Errno::TIME)) | Ok(_) => {
                Ok(!self.ring.completion().is_empty() || !self.ring.submission().is_empty())
            }
            // Interrupted by the freezer, or briefly out of memory. Nothing is lost, and the caller retries.
            Err(Some(Errno::INTR | Errno::AGAIN | Errno::BUSY)) => Ok(true),
            Err(_) => waited.map(|_| true),
        }
    }

    /// Like [`wait`](Self::wait), but sleeps in epoll. That costs more system calls, but before Linux 6.15 it
    /// is the only way not to count as iowait. True may be spurious.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        self.ring.completion().enable_eventfd();
        std::sync::atomic::fence(SeqCst);
        // Collect pending events first. The ring signals its eventfd only for the first uncollected event.
        let woken = self.wait(Duration::ZERO)? || self.poll.wait(timeout);
        self.ring.completion().disable_eventfd();
        Ok(woken)
    }

    pub fn next_event(&mut self) -> Option<UblkEvent> {
        let completion = self.ring.completion().next()?;
        if completion.user_data() == WAKE_UP {
            if !cqueue::more(completion.flags()) {
                self.poll_wake_up();
            }
            return Some(UblkEvent::WakeUp);
        }
        let tag = completion.user_data() as u16;
        let Some(buffer) = self.buffers[usize::from(tag)].take_if(|_| completion.result() >= 0)
        else {
            return Some(UblkEvent::Ended);
        };
        let words =
            [0, 1, 2].map(|word| self.descriptors[usize::from(tag) * 3 + word].load(Relaxed));
        let descriptor: ublksrv_io_desc = zerocopy::transmute!(words);
        Some(UblkEvent::Io(Io {
            tag,
            op: descriptor.op_flags as u8,
            offset: descriptor.start_sector << 9,
            length: u64::from(descriptor.nr_sectors) << 9,
            buffer,
        }))
    }

    /// Returns the buffers' pages to the kernel. Call it only when no reply is queued and no event is
    /// uncollected, since their data would be lost.
    pub fn release_buffers(&mut self) {
        self.buffers.iter_mut().flatten().for_each(Buffer::release);
    }

    fn fetch(&mut self, command: u32, tag: u16, result: i32, buffer: Buffer) {
        let addr = self.buffers[usize::from(tag)].insert(buffer).as_mut_ptr() as u64;
        self.push(&io_command(
            &self.device,
            command,
            ublksrv_io_cmd {
                q_id: self.q_id,
                tag,
                result,
                addr,
            },
        ));
    }

    fn poll_wake_up(&mut self) {
        let event = Fd(self.wake_up.as_fd().as_raw_fd());
        self.push(
            &opcode::PollAdd::new(event, libc::POLLIN as u32)
                .multi(true)
                .build()
                .user_data(WAKE_UP),
        );
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: entries point only at `buffers`, where each stays until its completion.
        unsafe { self.ring.submission().push(entry) }.expect("the ring has room for every tag");
    }
}
