//! The kernel's ublk interface (`linux/ublk_cmd.h`), over io_uring.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, cqueue, opcode, squeue};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Unpoisoned;
use super::doorbell::Doorbell;
use super::edges::Edges;
use super::memory::{Buffer, KernelWords};

/// Requests wait for a new server, and those that the old one had taken are sent again.
const RECOVER_AND_REISSUE: u64 = 1 << 3 | 1 << 4;
/// Linux 6.4 may otherwise touch the buffers at any system call. Later ones always act so.
const COPY_ONLY_IN_WAIT: u64 = 1 << 1;
const NO_QUEUE: u16 = u16::MAX;
const WAKE_UP: u64 = u64::MAX;

const fn command(number: u32, writes: bool, size: usize) -> u32 {
    (if writes { 3 } else { 2 }) << 30 | (size as u32) << 16 | (b'u' as u32) << 8 | number
}

/// Commands to the driver.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Command {
    Describe = command(0x02, false, 32),
    Add = command(0x04, true, 32),
    Delete = command(0x05, true, 32),
    Start = command(0x06, true, 32),
    Stop = command(0x07, true, 32),
    SetParameters = command(0x08, true, 32),
    BeginRecovery = command(0x10, true, 32),
    EndRecovery = command(0x11, true, 32),
}

const FETCH: u32 = command(0x20, true, 16);
const COMMIT_AND_FETCH: u32 = command(0x21, true, 16);

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ControlMessage {
    device: u32,
    queue: u16,
    length: u16,
    address: u64,
    data: u64,
    reserved: u64,
}

/// What the driver knows of a device.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Description {
    pub queues: u16,
    pub depth: u16,
    /// 0 until it is started.
    pub state: u16,
    padding: u16,
    pub request_bytes: u32,
    pub id: u32,
    server: i32,
    more_padding: u32,
    flags: u64,
    /// Ours to choose: tells this device from a later one with the same number.
    pub token: u64,
    reserved: [u64; 3],
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Parameters {
    length: u32,
    parts: u32,
    attributes: u32,
    /// Logical, physical, optimal and minimal block, as powers of two.
    block_shifts: [u8; 4],
    request_sectors: u32,
    chunk_sectors: u32,
    sectors: u64,
    boundary_mask: u64,
    discard_alignment: u32,
    discard_granularity: u32,
    discard_sectors: u32,
    write_zeroes_sectors: u32,
    discard_segments: u16,
    reserved: [u16; 3],
}

/// `/dev/ublk-control`.
pub struct Control {
    driver: OwnedFd,
    ring: IoUring<squeue::Entry128>,
}

impl Control {
    pub fn new(driver: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            driver,
            ring: IoUring::builder().build(2)?,
        })
    }

    /// Adds a device of `size` bytes, which exists until it is deleted.
    pub fn add(
        &mut self,
        size: u64,
        queues: u16,
        depth: u16,
        request_bytes: u32,
        token: u64,
    ) -> io::Result<u32> {
        let mut device = Description {
            queues,
            depth,
            request_bytes,
            token,
            id: u32::MAX,
            flags: RECOVER_AND_REISSUE | COPY_ONLY_IN_WAIT,
            ..Description::default()
        };
        self.run(Command::Add, u32::MAX, device.as_mut_bytes())?;
        const BASIC_AND_DISCARD: u32 = 3;
        // Long discards are split, so that other requests get their turn.
        const DISCARD_SECTORS: u32 = 64 << 11;
        let mut parameters = Parameters {
            length: size_of::<Parameters>() as u32,
            parts: BASIC_AND_DISCARD,
            block_shifts: [12; 4],
            request_sectors: device.request_bytes >> 9,
            sectors: size >> 9,
            discard_granularity: 4096,
            discard_sectors: DISCARD_SECTORS,
            write_zeroes_sectors: DISCARD_SECTORS,
            discard_segments: 1,
            ..Parameters::default()
        };
        let set = match device.flags & RECOVER_AND_REISSUE {
            RECOVER_AND_REISSUE => {
                self.run(Command::SetParameters, device.id, parameters.as_mut_bytes())
            }
            _ => Err(Errno::OPNOTSUPP.into()),
        };
        set.map(|()| device.id)
            .inspect_err(|_| drop(self.send(Command::Delete, device.id)))
    }

    pub fn describe(&mut self, id: u32) -> io::Result<Description> {
        let mut device = Description::default();
        self.run(Command::Describe, id, device.as_mut_bytes())
            .map(|()| device)
    }

    /// Runs a command that takes nothing but, at most, the server's process id.
    pub fn send(&mut self, command: Command, id: u32) -> io::Result<()> {
        self.run(command, id, &mut [])
    }

    /// Deletes a device. The driver then waits for its last user, which this does only for a while.
    pub fn delete(mut self, id: u32, patience: Duration) -> io::Result<()> {
        self.post(Command::Delete, id, &mut [])?;
        let limit = Timespec::from(patience);
        match self
            .ring
            .submitter()
            .submit_with_args(1, &SubmitArgs::new().timespec(&limit))
        {
            Err(error) if !self.ring.submission().is_empty() => Err(error),
            _ => self.outcome().unwrap_or(Ok(())),
        }
    }

    fn run(&mut self, command: Command, device: u32, buffer: &mut [u8]) -> io::Result<()> {
        self.post(command, device, buffer)?;
        loop {
            match self.ring.submit_and_wait(1) {
                Err(error)
                    if error.kind() != io::ErrorKind::Interrupted
                        && !self.ring.submission().is_empty() =>
                {
                    return Err(error);
                }
                _ => {}
            }
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
        }
    }

    fn outcome(&mut self) -> Option<io::Result<()>> {
        Some(match self.ring.completion().next()?.result() {
            0.. => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        })
    }

    /// Unless `buffer` is empty, the caller must wait for the outcome.
    fn post(&mut self, command: Command, device: u32, buffer: &mut [u8]) -> io::Result<()> {
        let message = ControlMessage {
            device,
            queue: NO_QUEUE,
            length: buffer.len() as u16,
            address: if buffer.is_empty() {
                0
            } else {
                buffer.as_mut_ptr() as u64
            },
            data: std::process::id().into(),
            reserved: 0,
        };
        let mut bytes = [0; 80];
        bytes[..size_of::<ControlMessage>()].copy_from_slice(message.as_bytes());
        let entry = opcode::UringCmd80::new(Fd(self.driver.as_raw_fd()), command as u32)
            .cmd(bytes)
            .build();
        // SAFETY: only `run` passes a buffer, and it awaits the command's completion.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)
    }
}

/// What a request asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    Flush,
    /// A discard, or a write of zeros.
    Clear,
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub tag: u16,
    pub operation: Operation,
    pub offset: u64,
    pub length: u64,
}

pub enum Event {
    Request(Request),
    /// The descriptor that the queue watches was signalled.
    WakeUp,
    /// The driver has taken a tag back for good.
    Ended,
}

/// One buffer for each tag. It belongs to the kernel except between a request and its answer.
pub type Buffers = Arc<[Mutex<Buffer>]>;

fn offer(
    device: &OwnedFd,
    command: u32,
    queue_and_tag: [u16; 2],
    result: i32,
    buffer: u64,
) -> squeue::Entry {
    let mut bytes = [0; 16];
    bytes[..4].copy_from_slice(queue_and_tag.as_bytes());
    bytes[4..8].copy_from_slice(result.as_bytes());
    bytes[8..].copy_from_slice(buffer.as_bytes());
    opcode::UringCmd16::new(Fd(device.as_raw_fd()), command)
        .cmd(bytes)
        .build()
        .user_data(queue_and_tag[1].into())
}

/// The kernel touches a queue's buffers only while the ring's own thread waits on it.
fn queue_ring(description: &Description) -> io::Result<IoUring> {
    IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .build(2 * u32::from(description.depth))
}

/// Makes this thread the server of a queue that has none, and serves nothing. It maps no
/// descriptors, since the driver may still reserve those for a dead process.
pub fn claim_queue(device: &OwnedFd, number: u16, description: &Description) -> io::Result<()> {
    let mut buffer = Buffer::new(description.request_bytes as usize)?;
    let mut ring = queue_ring(description)?;
    for tag in 0..description.depth {
        let entry = offer(device, FETCH, [number, tag], 0, buffer.as_mut_ptr() as u64);
        // SAFETY: the entry points only at the buffer.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
    }
    // The driver may copy a request there as the ring closes.
    std::mem::forget(buffer);
    ring.submit().map(drop)
}

/// One queue of a device. The thread that makes it must be the one that uses it.
pub struct Queue {
    ring: IoUring,
    device: Arc<OwnedFd>,
    number: u16,
    descriptors: KernelWords,
    buffers: Buffers,
    /// Signalled by the ring during [`Queue::sleep`], and never read.
    arrivals: Doorbell,
    edges: Edges,
}

impl Queue {
    /// Offers every tag to the driver, in one system call.
    pub fn open(device: Arc<OwnedFd>, number: u16, description: &Description) -> io::Result<Self> {
        const DESCRIPTOR_BYTES: usize = 24;
        let pages =
            |tags: usize| (tags * DESCRIPTOR_BYTES).next_multiple_of(rustix::param::page_size());
        let offset = u64::from(number) * pages(4096) as u64;
        let buffer = |_| Buffer::new(description.request_bytes as usize).map(Mutex::new);
        let mut queue = Self {
            ring: queue_ring(description)?,
            descriptors: KernelWords::map(
                device.as_fd(),
                offset,
                pages(description.depth.into()) / 8,
                false,
            )?,
            buffers: (0..description.depth)
                .map(buffer)
                .collect::<io::Result<_>>()?,
            arrivals: Doorbell::new()?,
            edges: Edges::new()?,
            device,
            number,
        };
        let arrivals = queue.arrivals.as_fd();
        queue.edges.add(arrivals)?;
        queue
            .ring
            .submitter()
            .register_eventfd(arrivals.as_raw_fd())?;
        queue.ring.completion().disable_eventfd();
        (0..description.depth).for_each(|tag| queue.offer(FETCH, tag, 0));
        queue.ring.submit()?;
        Ok(queue)
    }

    pub fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    /// Signalled when an event comes during [`sleep`](Self::sleep).
    pub fn arrivals(&self) -> BorrowedFd<'_> {
        self.arrivals.as_fd()
    }

    /// Asks for [`Event::WakeUp`] when `event`, which must outlive the queue, is readable.
    pub fn watch(&mut self, event: BorrowedFd) {
        self.push(
            &opcode::PollAdd::new(Fd(event.as_raw_fd()), libc::POLLIN as u32)
                .multi(true)
                .build()
                .user_data(WAKE_UP),
        );
    }

    /// Answers a request with its length or a negative error, at the next `wait`.
    pub fn answer(&mut self, tag: u16, result: i32) {
        self.offer(COMMIT_AND_FETCH, tag, result);
    }

    /// Like [`wait`](Self::wait), but outside the ring. That costs more system calls, and is the
    /// only way before Linux 6.15 not to be counted as waiting for I/O. True may be spurious.
    pub fn sleep(&mut self, limit: Option<Duration>) -> io::Result<bool> {
        self.ring.completion().enable_eventfd();
        std::sync::atomic::fence(SeqCst);
        // The ring signals only the first of the events that its thread has yet to collect.
        let woken = self.wait(Duration::ZERO)? || self.edges.wait(limit);
        self.ring.completion().disable_eventfd();
        Ok(woken)
    }

    /// Sends the answers and waits for an event. False if none came in time.
    pub fn wait(&mut self, limit: Duration) -> io::Result<bool> {
        let limit = Timespec::from(limit);
        let waited = self
            .ring
            .submitter()
            .submit_with_args(1, &SubmitArgs::new().timespec(&limit));
        match waited.as_ref().map_err(Errno::from_io_error) {
            // A call that has submitted something reports that, even if its wait ran out.
            Err(Some(Errno::TIME)) | Ok(_) => Ok(!self.ring.completion().is_empty()),
            // The freezer, or no memory for the moment: nothing is lost.
            Err(Some(Errno::INTR | Errno::AGAIN | Errno::BUSY)) => Ok(true),
            Err(_) => waited.map(|_| true),
        }
    }

    pub fn next_event(&mut self, watched: BorrowedFd) -> Option<Event> {
        let completion = self.ring.completion().next()?;
        if completion.user_data() == WAKE_UP {
            if !cqueue::more(completion.flags()) {
                self.watch(watched);
            }
            return Some(Event::WakeUp);
        }
        if completion.result() < 0 {
            return Some(Event::Ended);
        }
        let tag = completion.user_data() as u16;
        let word = |number: usize| self.descriptors[usize::from(tag) * 3 + number].load(Relaxed);
        let [flags, sectors]: [u32; 2] = zerocopy::transmute!(word(0));
        let operation = match flags & 0xff {
            0 => Operation::Read,
            1 => Operation::Write,
            2 => Operation::Flush,
            3 | 5 => Operation::Clear,
            _ => Operation::Unknown,
        };
        Some(Event::Request(Request {
            tag,
            operation,
            offset: word(1) << 9,
            length: u64::from(sectors) << 9,
        }))
    }

    fn offer(&mut self, command: u32, tag: u16, result: i32) {
        let address = self.buffers[usize::from(tag)]
            .lock()
            .unpoisoned()
            .as_mut_ptr() as u64;
        self.push(&offer(
            &self.device,
            command,
            [self.number, tag],
            result,
            address,
        ));
    }

    fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: entries point only at `buffers`, which outlive the ring.
        unsafe { self.ring.submission().push(entry) }.expect("the ring has room for every tag");
    }
}
