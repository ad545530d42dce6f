//! Messages on a stream socket that another process can finish, wherever this one is killed.
//!
//! `recvmmsg` and `sendmmsg` store their count of bytes in the caller's memory before they return,
//! and a kill takes effect only after that. With the count and the bytes in shared memory, the
//! position in the stream is never in doubt. `docs/format.md` has the layout.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::param::page_size;

use super::checked;
use super::memory::SharedMemory;

/// The longest payload, which is the most that the NBD driver can be set to send.
pub const MAX_PAYLOAD: usize = 32 << 20;
pub const REQUEST_BYTES: usize = 28;
pub const REPLY_BYTES: usize = 16;
/// The heads come first, and then the payloads, which cost RAM only where they are touched.
const HEADS_BYTES: usize = 64 << 10;

/// An `mmsghdr` whose padding holds the bytes of the calls before the last.
#[repr(C)]
struct Count {
    /// Means nothing to another process.
    message: libc::msghdr,
    halves: AtomicU64,
}

const _: () = assert!(offset_of!(Count, halves) == offset_of!(libc::mmsghdr, msg_len));

impl Count {
    fn get(&self) -> usize {
        let halves = self.halves.load(SeqCst);
        ((halves >> 32) + (halves & u64::from(u32::MAX))) as usize
    }

    /// One store, which leaves the kernel's half zero.
    fn set(&self, bytes: usize) {
        let [a, b, c, d] = (bytes as u32).to_ne_bytes();
        self.halves
            .store(u64::from_ne_bytes([0, 0, 0, 0, a, b, c, d]), SeqCst);
    }

    /// Gives `call` what is left of `parts`. Returns how much of that it has moved.
    fn transfer(
        &mut self,
        parts: [&mut [u8]; 2],
        call: impl FnOnce(*mut libc::mmsghdr) -> libc::c_int,
    ) -> io::Result<usize> {
        let before = self.get();
        self.set(before);
        let mut skipped = before;
        let mut left = parts.map(|part| {
            let start = skipped.min(part.len());
            skipped -= start;
            libc::iovec {
                iov_base: part[start..].as_mut_ptr().cast(),
                iov_len: part.len() - start,
            }
        });
        (self.message.msg_iov, self.message.msg_iovlen) = (left.as_mut_ptr(), 2);
        checked(call((&raw mut *self).cast()))?;
        Ok(self.get() - before)
    }
}

#[repr(C, align(256))]
struct Head {
    received: Count,
    sent: Count,
    request: [u8; REQUEST_BYTES],
    reply: [u8; REPLY_BYTES],
}

/// Makes a journal whose `entries` are all free.
pub fn create(entries: usize) -> io::Result<SharedMemory> {
    assert!(entries * size_of::<Head>() <= HEADS_BYTES);
    SharedMemory::create(HEADS_BYTES + entries * MAX_PAYLOAD)
}

/// The RAM of a journal whose payloads are at most `payload` long.
pub fn resident_bytes(entries: usize, payload: usize) -> usize {
    (entries * size_of::<Head>()).next_multiple_of(page_size()) + entries * payload
}

/// One request and its reply. They take turns with the payload.
pub struct Entry {
    journal: Arc<SharedMemory>,
    number: usize,
}

impl Entry {
    /// The entries of `journal`, as the last process left them.
    ///
    /// # Safety
    ///
    /// It must be from [`create`]. While they exist nothing else may touch it, here or in another process.
    pub unsafe fn all_of(journal: &Arc<SharedMemory>) -> Vec<Self> {
        let entry = |number| Self {
            journal: journal.clone(),
            number,
        };
        let mut entries =
            Vec::from_iter((0..(journal.length() - HEADS_BYTES) / MAX_PAYLOAD).map(entry));
        // A kill may have come between the two stores of `free`.
        for entry in &mut entries {
            if entry.received() == 0 {
                entry.free();
            }
        }
        entries
    }

    /// The bytes of the request that have come, its header included. 0 if the entry is free.
    pub fn received(&self) -> usize {
        self.head().received.get()
    }

    /// The bytes of the reply that have gone.
    pub fn sent(&self) -> usize {
        self.head().sent.get()
    }

    pub fn request(&self) -> &[u8; REQUEST_BYTES] {
        &self.head().request
    }

    pub fn reply(&self) -> &[u8; REPLY_BYTES] {
        &self.head().reply
    }

    pub fn set_reply(&mut self, reply: [u8; REPLY_BYTES]) {
        self.parts().0.reply = reply;
    }

    pub fn payload(&mut self) -> &mut [u8] {
        self.parts().1
    }

    /// Receives more of a request that has `payload` bytes after its header. Returns how many
    /// came; 0 at the end of the stream.
    pub fn receive(&mut self, socket: BorrowedFd, payload: usize) -> io::Result<usize> {
        let (head, bytes) = self.parts();
        head.received
            .transfer([&mut head.request, &mut bytes[..payload]], |message| {
                // SAFETY: the message's parts are borrowed for the call, and its other fields are zero.
                unsafe {
                    libc::recvmmsg(
                        socket.as_raw_fd(),
                        message,
                        1,
                        libc::MSG_WAITALL as _,
                        std::ptr::null_mut(),
                    )
                }
            })
    }

    /// Sends more of a reply that has `payload` bytes after its header.
    pub fn send(&mut self, socket: BorrowedFd, payload: usize) -> io::Result<usize> {
        let (head, bytes) = self.parts();
        head.sent
            .transfer([&mut head.reply, &mut bytes[..payload]], |message| {
                // SAFETY: as in `receive`.
                unsafe { libc::sendmmsg(socket.as_raw_fd(), message, 1, libc::MSG_NOSIGNAL as _) }
            })
    }

    pub fn free(&mut self) {
        self.head().received.set(0);
        self.head().sent.set(0);
    }

    /// Gives the first `bytes` of the payload their pages.
    pub fn populate(&self, bytes: usize) -> io::Result<()> {
        self.journal.populate(self.payload_at(0..bytes))
    }

    /// Gives the kernel the payload's pages beyond the first `kept` bytes.
    pub fn release(&mut self, kept: usize) {
        // SAFETY: `&mut self` leaves no borrow of the payload.
        let _ = unsafe { self.journal.release(self.payload_at(kept..MAX_PAYLOAD)) };
    }

    fn payload_at(&self, range: Range<usize>) -> Range<usize> {
        let start = HEADS_BYTES + self.number * MAX_PAYLOAD;
        start + range.start..start + range.end
    }

    fn head_pointer(&self) -> *mut Head {
        let start = self.number * size_of::<Head>();
        self.journal.at(start..start + size_of::<Head>()).cast()
    }

    fn head(&self) -> &Head {
        // SAFETY: it is aligned, any bytes are a valid head, and only this entry reaches it.
        unsafe { &*self.head_pointer() }
    }

    fn parts(&mut self) -> (&mut Head, &mut [u8]) {
        let payload = self.journal.at(self.payload_at(0..MAX_PAYLOAD));
        // SAFETY: as in `head`. The two do not overlap, and `&mut self` makes the borrows unique.
        unsafe {
            (
                &mut *self.head_pointer(),
                std::slice::from_raw_parts_mut(payload, MAX_PAYLOAD),
            )
        }
    }
}
