//! The NBD device's journal: it receives requests and sends replies on a stream socket in such a way that
//! another process can finish them, wherever this process is killed.
//!
//! `recvmmsg` and `sendmmsg` store their byte count in the caller's memory before they return, and a kill
//! takes effect only after that. Both the count and the bytes are in shared memory, so the next process
//! always knows the exact position in the stream. `docs/internals/formats.md` has the layout.

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::param::page_size;

use super::checked;
use super::memory::SharedMemory;

/// The longest payload in bytes, which is the most that the NBD driver can be configured to send.
pub const MAX_PAYLOAD: usize = 32 << 20;
pub const REQUEST_BYTES: usize = 28;
pub const REPLY_BYTES: usize = 16;
/// The bytes at the start of the journal that hold every entry's [`Head`]. The payloads follow, and take RAM
/// only where they are touched.
const HEADS_BYTES: usize = 64 << 10;

/// How many bytes of a message have been transferred. It has the layout of an `mmsghdr`, so that the kernel
/// updates it directly.
#[repr(C)]
struct TransferCount {
    /// Holds pointers into this process, so it means nothing to the next one.
    message: libc::msghdr,
    /// Two 32-bit counts, whose sum is the total. The first is `msg_len`, where the kernel stores the bytes
    /// of the latest call. The second, in the `mmsghdr`'s padding, holds the bytes of all earlier calls.
    halves: AtomicU64,
}

const _: () = assert!(offset_of!(TransferCount, halves) == offset_of!(libc::mmsghdr, msg_len));

impl TransferCount {
    fn get(&self) -> usize {
        let halves = self.halves.load(SeqCst);
        ((halves >> 32) + (halves & u64::from(u32::MAX))) as usize
    }

    /// Sets the total, and zeroes the kernel's half. This is a single store, so a kill cannot split it.
    fn set(&self, bytes: usize) {
        let [a, b, c, d] = (bytes as u32).to_ne_bytes();
        self.halves
            .store(u64::from_ne_bytes([0, 0, 0, 0, a, b, c, d]), SeqCst);
    }

    /// Runs `call` on the bytes of `parts` that are not transferred yet. Returns how many bytes the call
    /// moved.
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
    received: TransferCount,
    sent: TransferCount,
    request: [u8; REQUEST_BYTES],
    reply: [u8; REPLY_BYTES],
}

/// Makes a journal with `entries` entries, all free.
pub fn create(entries: usize) -> io::Result<SharedMemory> {
    assert!(entries * size_of::<Head>() <= HEADS_BYTES);
    SharedMemory::create(HEADS_BYTES + entries * MAX_PAYLOAD)
}

/// The bytes of RAM that a journal takes if no payload is longer than `payload` bytes.
pub fn resident_bytes(entries: usize, payload: usize) -> usize {
    (entries * size_of::<Head>()).next_multiple_of(page_size()) + entries * payload
}

/// The journal's place for one request and its reply. The payload holds a write's data, or the data of the
/// reply to a read.
pub struct NbdJournalEntry {
    journal: Arc<SharedMemory>,
    number: usize,
}

impl NbdJournalEntry {
    /// The entries of `journal`, as the last process left them.
    ///
    /// # Safety
    ///
    /// `journal` must come from [`create`]. While the entries exist, nothing else may touch the journal, in
    /// this process or in another.
    pub unsafe fn all_of(journal: &Arc<SharedMemory>) -> Vec<Self> {
        let entry = |number| Self {
            journal: journal.clone(),
            number,
        };
        let mut entries =
            Vec::from_iter((0..(journal.length() - HEADS_BYTES) / MAX_PAYLOAD).map(entry));
        // The last process may have been killed between the two stores in `free`.
        for entry in &mut entries {
            if entry.received() == 0 {
                entry.free();
            }
        }
        entries
    }

    /// How many bytes of the request have been received, including the header. 0 if the entry is free.
    pub fn received(&self) -> usize {
        self.head().received.get()
    }

    /// How many bytes of the reply have been sent, including the header.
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

    /// Receives more of a request that has `payload` bytes after its header. Returns how many bytes were
    /// received, which is 0 at the end of the stream.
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

    /// Faults in the first `bytes` bytes of the payload, so that using them later needs no memory.
    pub fn populate(&self, bytes: usize) -> io::Result<()> {
        self.journal.populate(self.payload_at(0..bytes))
    }

    /// Returns the payload's pages to the kernel, except for the first `kept` bytes.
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
        // SAFETY: the pointer is aligned, any bytes are a valid `Head`, and only this entry accesses this
        // head.
        unsafe { &*self.head_pointer() }
    }

    fn parts(&mut self) -> (&mut Head, &mut [u8]) {
        let payload = self.journal.at(self.payload_at(0..MAX_PAYLOAD));
        // SAFETY: as in `head`. The head and the payload do not overlap, and `&mut self` makes the borrows
        // unique.
        unsafe {
            (
                &mut *self.head_pointer(),
                std::slice::from_raw_parts_mut(payload, MAX_PAYLOAD),
            )
        }
    }
}
