//! The part of the FUSE protocol that one file of fixed size needs. Layouts follow the kernel's
//! `fuse.h`, with the fields that we do not use run together.
#![allow(non_camel_case_types)]

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::serve::{Operation, Request};

/// The longest read or write. The kernel cuts longer ones up, which spreads them over threads.
pub(super) const MAX_DATA: usize = 128 << 10;
/// What precedes a write's data.
pub(super) const WRITE_HEAD: usize = size_of::<InHeader>() + size_of::<Transfer>();
/// The most reads and writes that the kernel lets out at once.
pub(super) const MAX_BACKGROUND: u16 = 256;
pub(super) const BLOCK: u32 = 4096;

const ROOT_NODE: u64 = 1;
const DISK_NODE: u64 = 2;
/// Seconds for which the kernel may trust what never changes.
const FOR_GOOD: u64 = 1 << 31;

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
const FALLOCATE: u32 = 43;

const NOTIFY_RESEND: i32 = 7;

const ASYNC_READ: u32 = 1;
const BIG_WRITES: u32 = 1 << 5;
const ASYNC_DIO: u32 = 1 << 15;
const MAX_PAGES: u32 = 1 << 22;

const FOPEN_DIRECT_IO: u32 = 1;
const FOPEN_NOFLUSH: u32 = 1 << 5;
const FOPEN_PARALLEL_DIRECT_WRITES: u32 = 1 << 6;

#[derive(FromBytes)]
#[repr(C)]
struct InHeader {
    length: u32,
    opcode: u32,
    unique: u64,
    node: u64,
    caller: [u32; 4],
}

/// `fuse_write_in` has the same layout.
#[derive(FromBytes)]
#[repr(C)]
struct Transfer {
    handle: u64,
    offset: u64,
    size: u32,
    flags_and_owner: [u32; 5],
}

#[derive(FromBytes)]
#[repr(C)]
struct FallocateIn {
    handle: u64,
    offset: u64,
    length: u64,
    mode: i32,
    padding: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct OutHeader {
    length: u32,
    error: i32,
    unique: u64,
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct InitOut {
    major: u32,
    minor: u32,
    max_readahead: u32,
    flags: u32,
    max_background: u16,
    congestion_threshold: u16,
    max_write: u32,
    time_granularity: u32,
    max_pages: u16,
    unused: [u16; 17],
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Attributes {
    inode: u64,
    size: u64,
    blocks: u64,
    times: [u32; 9],
    mode: u32,
    links: u32,
    owner_and_device: [u32; 3],
    block_size: u32,
    flags: u32,
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct StatfsOut {
    counts: [u64; 5],
    block_size: u32,
    name_length: u32,
    fragment_size: u32,
    unused: [u32; 7],
}

const _: () = assert!(WRITE_HEAD == 80 && size_of::<InitOut>() == 64);
const _: () = assert!(size_of::<Attributes>() == 88 && size_of::<StatfsOut>() == 80);

/// The id of a request that awaits its one reply.
#[derive(Clone, Copy)]
pub(super) struct Ticket(u64);

impl Ticket {
    pub fn reply(self, device: BorrowedFd, outcome: Result<&[u8], Errno>) {
        self.reply_in_parts(device, outcome.map(|body| [body, &[]]));
    }

    pub fn reply_written(self, device: BorrowedFd, length: usize) {
        self.reply(device, Ok([length as u32, 0].as_bytes()));
    }

    fn reply_in_parts(self, device: BorrowedFd, outcome: Result<[&[u8]; 2], Errno>) {
        let error = outcome.err().map_or(0, |errno| -errno.raw_os_error());
        // It fails only when the kernel has already ended the request.
        let _ = send(device, self.0, error, outcome.unwrap_or_default());
    }
}

/// Asks for every request again that was read and never answered. Linux knows how from 6.9 on.
pub(super) fn ask_to_resend(device: BorrowedFd) -> Result<(), Errno> {
    send(device, 0, NOTIFY_RESEND, [&[], &[]])
}

fn send(device: BorrowedFd, unique: u64, error: i32, body: [&[u8]; 2]) -> Result<(), Errno> {
    let header = OutHeader {
        length: (size_of::<OutHeader>() + body[0].len() + body[1].len()) as u32,
        error,
        unique,
    };
    let parts = [header.as_bytes(), body[0], body[1]].map(IoSlice::new);
    rustix::io::writev(device, &parts).map(drop)
}

/// Gives the message's request if it has one for the store, and otherwise answers it. A write's
/// data is the message from [`WRITE_HEAD`] on.
pub(super) fn parse(device: BorrowedFd, message: &[u8], size: u64) -> Option<(Ticket, Request)> {
    let (header, body) = InHeader::read_from_prefix(message).ok()?;
    let ticket = Ticket(header.unique);
    let reply = |first: &[u8], second: &[u8]| ticket.reply_in_parts(device, Ok([first, second]));
    match header.opcode {
        READ | WRITE | FALLOCATE => match parse_request(header.opcode, body, size) {
            Ok(request) => return Some((ticket, request)),
            Err(errno) => ticket.reply(device, Err(errno)),
        },
        INIT => reply(init_reply(body).as_bytes(), &[]),
        // Every name is the disk, so whoever opens it chooses what losetup shows.
        LOOKUP => {
            let entry = [DISK_NODE, 0, FOR_GOOD, FOR_GOOD, 0];
            reply(entry.as_bytes(), attributes(DISK_NODE, size).as_bytes());
        }
        GETATTR => {
            let validity = [FOR_GOOD, 0];
            reply(
                validity.as_bytes(),
                attributes(header.node, size).as_bytes(),
            );
        }
        OPEN => {
            let flags = FOPEN_DIRECT_IO | FOPEN_NOFLUSH | FOPEN_PARALLEL_DIRECT_WRITES;
            reply(0u64.as_bytes(), [flags, 0].as_bytes());
        }
        // The loop driver offers discard only if this works, and in units of this block size.
        STATFS => {
            let mut facts = StatfsOut::new_zeroed();
            (facts.block_size, facts.fragment_size, facts.name_length) = (BLOCK, BLOCK, 255);
            reply(facts.as_bytes(), &[]);
        }
        RELEASE => reply(&[], &[]),
        FORGET | BATCH_FORGET | INTERRUPT => {}
        // To fsync and flush this means "done, and never ask again".
        _ => ticket.reply(device, Err(Errno::NOSYS)),
    }
    None
}

fn parse_request(opcode: u32, body: &[u8], size: u64) -> Result<Request, Errno> {
    if opcode == FALLOCATE {
        let (request, _) = FallocateIn::read_from_prefix(body).or(Err(Errno::INVAL))?;
        if request.mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) == 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let (offset, length) = (request.offset, request.length);
        return Ok(Request {
            operation: Operation::Discard,
            offset,
            length,
        });
    }
    let (request, data) = Transfer::read_from_prefix(body).or(Err(Errno::INVAL))?;
    let (offset, length) = (request.offset, u64::from(request.size));
    match opcode {
        READ if length <= MAX_DATA as u64 => {
            let offset = offset.min(size);
            Ok(Request {
                operation: Operation::Read,
                offset,
                length: length.min(size - offset),
            })
        }
        WRITE if length == data.len() as u64 => Ok(Request {
            operation: Operation::Write,
            offset,
            length,
        }),
        _ => Err(Errno::INVAL),
    }
}

fn init_reply(offer: &[u8]) -> InitOut {
    let offered = <[u32; 4]>::read_from_prefix(offer).map_or(0, |([.., flags], _)| flags);
    InitOut {
        major: 7,
        minor: 31,
        flags: offered & (ASYNC_READ | BIG_WRITES | ASYNC_DIO | MAX_PAGES),
        max_background: MAX_BACKGROUND,
        congestion_threshold: MAX_BACKGROUND,
        max_write: MAX_DATA as u32,
        // Room for the most data even if its memory is scattered in sectors.
        max_pages: (MAX_DATA / 512) as u16,
        ..InitOut::new_zeroed()
    }
}

fn attributes(node: u64, size: u64) -> Attributes {
    let (mode, size) = match node {
        ROOT_NODE => (libc::S_IFDIR | 0o700, 0),
        _ => (libc::S_IFREG | 0o600, size),
    };
    Attributes {
        inode: node,
        size,
        mode,
        links: 1,
        block_size: BLOCK,
        ..Attributes::new_zeroed()
    }
}
