//! The part of NBD's wire format that both an export and the kernel's driver use.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const REQUEST_MAGIC: u32 = 0x2560_9513;
pub const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;

pub const CMD_READ: u16 = 0;
pub const CMD_WRITE: u16 = 1;
pub const CMD_DISC: u16 = 2;
pub const CMD_FLUSH: u16 = 3;
pub const CMD_TRIM: u16 = 4;
pub const CMD_WRITE_ZEROES: u16 = 6;
pub const CMD_BLOCK_STATUS: u16 = 7;

// The NBD protocol's error numbers. They differ from Linux's errno values on some architectures.
pub const EIO: u32 = 5;
pub const EINVAL: u32 = 22;
pub const ENOSPC: u32 = 28;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct RequestHeader {
    pub magic: U32,
    pub flags: U16,
    pub command: U16,
    pub cookie: U64,
    pub offset: U64,
    pub length: U32,
}

impl RequestHeader {
    /// True if no request can follow: the client is disconnecting, or the magic number is wrong, which means
    /// that the stream is out of step.
    pub fn is_last(&self) -> bool {
        self.magic != REQUEST_MAGIC || self.command == CMD_DISC
    }

    /// How many bytes of data follow the header. They follow even if the request is invalid.
    pub fn payload(&self) -> u32 {
        let writes = self.command == CMD_WRITE;
        if writes { self.length.get() } else { 0 }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SimpleReply {
    pub magic: U32,
    pub error: U32,
    pub cookie: U64,
}
