//! The part of the FUSE protocol that is needed to serve one file of fixed size. The structures follow the
//! kernel's `fuse.h`, except that neighbouring fields which we do not use are merged into arrays.
#![allow(non_camel_case_types)]

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::request::{BlockOperation, BlockRequest};

/// The longest read or write, in bytes. The kernel splits longer requests, which spreads them over threads.
pub(super) const MAX_DATA: usize = 128 << 10;
/// The bytes of headers that precede a write's data.
pub(super) const WRITE_HEAD: usize = size_of::<fuse_in_header>() + size_of::<fuse_read_in>();
/// The most reads and writes that the kernel keeps in flight at once.
pub(super) const MAX_BACKGROUND: u16 = 256;
pub(super) const BLOCK: u32 = 4096;

const ROOT_NODE: u64 = 1;
const DISK_NODE: u64 = 2;
/// How many seconds the kernel may cache names and attributes. Ours never change.
const VALID_FOR_EVER: u64 = 1 << 31;

const FUSE_LOOKUP: u32 = 1;
const FUSE_FORGET: u32 = 2;
const FUSE_GETATTR: u32 = 3;
const FUSE_OPEN: u32 = 14;
const FUSE_READ: u32 = 15;
const FUSE_WRITE: u32 = 16;
const FUSE_STATFS: u32 = 17;
const FUSE_RELEASE: u32 = 18;
const FUSE_INIT: u32 = 26;
const FUSE_INTERRUPT: u32 = 36;
const FUSE_BATCH_FORGET: u32 = 42;
const FUSE_FALLOCATE: u32 = 43;

const FUSE_NOTIFY_RESEND: i32 = 7;
const FUSE_INT_REQ_BIT: u64 = 1;

const FUSE_ASYNC_READ: u32 = 1;
const FUSE_BIG_WRITES: u32 = 1 << 5;
const FUSE_ASYNC_DIO: u32 = 1 << 15;
const FUSE_MAX_PAGES: u32 = 1 << 22;

const FOPEN_DIRECT_IO: u32 = 1;
const FOPEN_NOFLUSH: u32 = 1 << 5;
const FOPEN_PARALLEL_DIRECT_WRITES: u32 = 1 << 6;

#[derive(FromBytes)]
#[repr(C)]
struct fuse_in_header {
    len: u32,
    opcode: u32,
    unique: u64,
    nodeid: u64,
    caller: [u32; 4],
}

/// `fuse_write_in` has the same layout.
#[derive(FromBytes)]
#[repr(C)]
struct fuse_read_in {
    fh: u64,
    offset: u64,
    size: u32,
    flags_and_owner: [u32; 5],
}

#[derive(FromBytes)]
#[repr(C)]
struct fuse_fallocate_in {
    fh: u64,
    offset: u64,
    length: u64,
    mode: i32,
    padding: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct fuse_out_header {
    len: u32,
    error: i32,
    unique: u64,
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct fuse_init_out {
    major: u32,
    minor: u32,
    max_readahead: u32,
    flags: u32,
    max_background: u16,
    congestion_threshold: u16,
    max_write: u32,
    time_gran: u32,
    max_pages: u16,
    unused: [u16; 17],
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct fuse_attr {
    ino: u64,
    size: u64,
    blocks: u64,
    times: [u32; 9],
    mode: u32,
    nlink: u32,
    owner_and_device: [u32; 3],
    blksize: u32,
    flags: u32,
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct fuse_statfs_out {
    counts: [u64; 5],
    bsize: u32,
    namelen: u32,
    frsize: u32,
    unused: [u32; 7],
}

const _: () = assert!(WRITE_HEAD == 80 && size_of::<fuse_init_out>() == 64);
const _: () = assert!(size_of::<fuse_attr>() == 88 && size_of::<fuse_statfs_out>() == 80);

/// The kernel's id (`unique`) for a request that is waiting for its reply.
#[derive(Clone, Copy)]
pub(super) struct Unique(u64);

impl Unique {
    pub fn reply(self, device: BorrowedFd, outcome: Result<&[u8], Errno>) {
        self.reply_in_parts(device, outcome.map(|body| [body, &[]]));
    }

    pub fn reply_written(self, device: BorrowedFd, length: usize) {
        self.reply(device, Ok([length as u32, 0].as_bytes()));
    }

    /// True if the kernel is still waiting for the reply. To find out, we reply to an interrupt of the
    /// request. That has no effect, and the kernel accepts it only while the request is unanswered.
    fn is_awaited(self, device: BorrowedFd) -> bool {
        send(device, self.0 | FUSE_INT_REQ_BIT, 0, [&[], &[]]).is_ok()
    }

    fn reply_in_parts(self, device: BorrowedFd, outcome: Result<[&[u8]; 2], Errno>) {
        let error = outcome.err().map_or(0, |errno| -errno.raw_os_error());
        // Sending fails only if the kernel has already ended the request.
        let _ = send(device, self.0, error, outcome.unwrap_or_default());
    }
}

/// Asks the kernel to resend every request that was read and never answered. Needs Linux 6.9 or later.
pub(super) fn ask_to_resend(device: BorrowedFd) -> Result<(), Errno> {
    send(device, 0, FUSE_NOTIFY_RESEND, [&[], &[]])
}

/// The length of the message at the start of `buffer`. `None` if the kernel is not waiting for its reply.
pub(super) fn unanswered_length(device: BorrowedFd, buffer: &[u8]) -> Option<usize> {
    let (header, _) = fuse_in_header::read_from_prefix(buffer).ok()?;
    (Unique(header.unique).is_awaited(device)).then_some(header.len as usize)
}

fn send(device: BorrowedFd, unique: u64, error: i32, body: [&[u8]; 2]) -> Result<(), Errno> {
    let header = fuse_out_header {
        len: (size_of::<fuse_out_header>() + body[0].len() + body[1].len()) as u32,
        error,
        unique,
    };
    let parts = [header.as_bytes(), body[0], body[1]].map(IoSlice::new);
    rustix::io::writev(device, &parts).map(drop)
}

/// Parses a message. A valid read, write or discard is returned, for the caller to execute. Any other message
/// is answered here, and gives `None`. A write's data starts at offset [`WRITE_HEAD`] of the message.
pub(super) fn parse(
    device: BorrowedFd,
    message: &[u8],
    size: u64,
) -> Option<(Unique, BlockRequest)> {
    let (header, body) = fuse_in_header::read_from_prefix(message).ok()?;
    let unique = Unique(header.unique);
    let reply = |first: &[u8], second: &[u8]| unique.reply_in_parts(device, Ok([first, second]));
    match header.opcode {
        FUSE_READ | FUSE_WRITE | FUSE_FALLOCATE => match parse_request(header.opcode, body, size) {
            Ok(request) => return Some((unique, request)),
            Err(errno) => unique.reply(device, Err(errno)),
        },
        FUSE_INIT => reply(init_reply(body).as_bytes(), &[]),
        // Every file name leads to the disk. So the caller that opens the file chooses the name that
        // `losetup` shows.
        FUSE_LOOKUP => {
            let entry = [DISK_NODE, 0, VALID_FOR_EVER, VALID_FOR_EVER, 0];
            reply(entry.as_bytes(), attributes(DISK_NODE, size).as_bytes());
        }
        FUSE_GETATTR => {
            let validity = [VALID_FOR_EVER, 0];
            reply(
                validity.as_bytes(),
                attributes(header.nodeid, size).as_bytes(),
            );
        }
        FUSE_OPEN => {
            let flags = FOPEN_DIRECT_IO | FOPEN_NOFLUSH | FOPEN_PARALLEL_DIRECT_WRITES;
            reply(0u64.as_bytes(), [flags, 0].as_bytes());
        }
        // The loop driver offers discard only if statfs works, and uses this block size as the granularity.
        FUSE_STATFS => {
            let mut facts = fuse_statfs_out::new_zeroed();
            (facts.bsize, facts.frsize, facts.namelen) = (BLOCK, BLOCK, 255);
            reply(facts.as_bytes(), &[]);
        }
        FUSE_RELEASE => reply(&[], &[]),
        FUSE_FORGET | FUSE_BATCH_FORGET | FUSE_INTERRUPT => {}
        // For fsync and flush, the kernel takes ENOSYS as success, and never sends that request again.
        _ => unique.reply(device, Err(Errno::NOSYS)),
    }
    None
}

fn parse_request(opcode: u32, body: &[u8], size: u64) -> Result<BlockRequest, Errno> {
    if opcode == FUSE_FALLOCATE {
        let (request, _) = fuse_fallocate_in::read_from_prefix(body).or(Err(Errno::INVAL))?;
        if request.mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) == 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let (offset, length) = (request.offset, request.length);
        return Ok(BlockRequest {
            operation: BlockOperation::Discard,
            offset,
            length,
        });
    }
    let (request, data) = fuse_read_in::read_from_prefix(body).or(Err(Errno::INVAL))?;
    let (offset, length) = (request.offset, u64::from(request.size));
    match opcode {
        FUSE_READ if length <= MAX_DATA as u64 => {
            let offset = offset.min(size);
            Ok(BlockRequest {
                operation: BlockOperation::Read,
                offset,
                length: length.min(size - offset),
            })
        }
        FUSE_WRITE if length == data.len() as u64 => Ok(BlockRequest {
            operation: BlockOperation::Write,
            offset,
            length,
        }),
        _ => Err(Errno::INVAL),
    }
}

fn init_reply(offer: &[u8]) -> fuse_init_out {
    let offered = <[u32; 4]>::read_from_prefix(offer).map_or(0, |([.., flags], _)| flags);
    fuse_init_out {
        major: 7,
        minor: 31,
        flags: offered & (FUSE_ASYNC_READ | FUSE_BIG_WRITES | FUSE_ASYNC_DIO | FUSE_MAX_PAGES),
        max_background: MAX_BACKGROUND,
        congestion_threshold: MAX_BACKGROUND,
        max_write: MAX_DATA as u32,
        // Enough pages for `MAX_DATA` even if every 512-byte sector lies in a different page.
        max_pages: (MAX_DATA / 512) as u16,
        ..fuse_init_out::new_zeroed()
    }
}

fn attributes(node: u64, size: u64) -> fuse_attr {
    let (mode, size) = match node {
        ROOT_NODE => (libc::S_IFDIR | 0o700, 0),
        _ => (libc::S_IFREG | 0o600, size),
    };
    fuse_attr {
        ino: node,
        size,
        mode,
        nlink: 1,
        blksize: BLOCK,
        ..fuse_attr::new_zeroed()
    }
}
