//! Memory mappings whose pages take RAM only once they are touched, and can be returned to the kernel.

use std::ffi::c_void;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MlockAllFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;

use super::{checked, pacing, segments};

/// The scratch segment, and how many of its bytes have been given to buffers. Swap's keeper holds this
/// segment for its workers. Otherwise the ballast (memory held for a restart) would have to cover every
/// buffer a second time.
static SCRATCH: OnceLock<(Arc<SharedMemory>, AtomicUsize)> = OnceLock::new();

/// Makes [`Buffer::scratch`] allocate from `segment` for the rest of this process's life.
///
/// # Safety
///
/// Until this process has ended, nothing else may touch the segment, in this process or in another.
pub unsafe fn take_scratch_from(segment: Arc<SharedMemory>) {
    let _ = SCRATCH.set((segment, 0.into()));
}

/// A page-aligned buffer that owns its bytes. They start as zeros.
pub struct Buffer {
    start: NonNull<u8>,
    length: usize,
    /// The shared segment that the buffer is a part of. `None` if the buffer has its own mapping.
    segment: Option<Arc<SharedMemory>>,
}

// SAFETY: a buffer owns its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The bytes of RAM that a buffer of `length` bytes takes: `length` rounded up to whole pages.
    pub fn bytes_for(length: usize) -> usize {
        length.next_multiple_of(page_size())
    }

    /// Makes a buffer that a worker keeps until it ends. If there is a scratch segment with room, the buffer
    /// comes from there, and so needs no new memory from the kernel.
    pub fn scratch(length: usize) -> io::Result<Self> {
        let Some((segment, taken)) = SCRATCH.get() else {
            return Self::new(length);
        };
        let take = |offset: usize| {
            Some(offset + Self::bytes_for(length)).filter(|&end| end <= segment.length)
        };
        let Ok(offset) = taken.fetch_update(Relaxed, Relaxed, take) else {
            return Self::new(length);
        };
        // SAFETY: only this process uses the segment, and `taken` gives each byte to only one buffer.
        let mut buffer = unsafe { Self::part_of(segment, offset..offset + length) }?;
        buffer.fill(0);
        Ok(buffer)
    }

    /// Makes a buffer of a `range` of `segment`, keeping the bytes that are there. Releasing such a buffer
    /// frees no memory.
    ///
    /// # Safety
    ///
    /// While the buffer exists, nothing else may touch that range, in this process or in another.
    pub unsafe fn part_of(segment: &Arc<SharedMemory>, range: Range<usize>) -> io::Result<Self> {
        Ok(Self {
            length: range.len(),
            start: NonNull::new(segment.at(range)).ok_or(Errno::NOMEM)?,
            segment: Some(segment.clone()),
        })
    }

    /// Maps `length` bytes. `length` must not be 0.
    pub fn new(length: usize) -> io::Result<Self> {
        let paced = pacing::is_on();
        let access = if paced {
            ProtFlags::empty()
        } else {
            ProtFlags::READ | ProtFlags::WRITE
        };
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), length, access, flags)? };
        // SAFETY: the advice affects only the new mapping. With huge pages, touching one byte would take
        // 2 MiB.
        let _ = unsafe { mm::madvise(start, length, Advice::LinuxNoHugepage) };
        let start = NonNull::new(start.cast()).ok_or(Errno::NOMEM)?;
        let buffer = Self {
            start,
            length,
            segment: None,
        };
        if paced {
            buffer.populate_in_strides()?;
        }
        Ok(buffer)
    }

    /// Makes the buffer writable in small steps, and waits for free memory before each. In a process that has
    /// locked its memory, the kernel allocates pages at the moment they become writable.
    fn populate_in_strides(&self) -> io::Result<()> {
        let stride = pacing::STRIDE.next_multiple_of(page_size());
        for offset in (0..self.length).step_by(stride) {
            pacing::wait();
            let (length, access) = (
                stride.min(self.length - offset),
                MprotectFlags::READ | MprotectFlags::WRITE,
            );
            // SAFETY: the range is inside our mapping, and only gains permissions.
            unsafe { mm::mprotect(self.start.as_ptr().add(offset).cast(), length, access)? };
        }
        Ok(())
    }

    /// Returns the pages to the kernel, so that the bytes read as zeros. In a process that has locked its
    /// memory, this does nothing.
    pub fn release(&mut self) {
        self.release_part(0..self.length);
    }

    /// Like [`release`](Self::release), for a `part` of the buffer that starts at a page boundary.
    pub fn release_part(&mut self, part: Range<usize>) {
        let part = &mut self[part];
        // SAFETY: the bytes are ours alone, and zeros are valid bytes.
        let _ = unsafe { mm::madvise(part.as_mut_ptr().cast(), part.len(), Advice::LinuxDontNeed) };
    }

    /// Like [`release`](Self::release), for a process that has locked its memory. Fails before Linux 5.18.
    pub fn release_locked(&mut self) -> io::Result<()> {
        let (start, advice) = (self.as_mut_ptr().cast(), Advice::LinuxDontneedLocked);
        // SAFETY: the bytes are ours alone, and zeros are valid bytes.
        Ok(unsafe { mm::madvise(start, self.length, advice) }?)
    }

    /// Asks the kernel to swap the buffer out.
    pub fn page_out(&self) -> io::Result<()> {
        // SAFETY: changes no byte.
        Ok(unsafe {
            mm::madvise(
                self.start.as_ptr().cast(),
                self.length,
                Advice::LinuxPageOut,
            )
        }?)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is initialised and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the borrow unique.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.segment.is_none() {
            // SAFETY: no borrow of the mapping outlives `self`.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.length) };
        }
    }
}

/// Zeroed atomic words that cost RAM only where they are written.
pub struct Words(Buffer);

impl Words {
    /// Maps `count` words. `count` must not be 0.
    pub fn new(count: usize) -> io::Result<Self> {
        Buffer::new(count * size_of::<u64>()).map(Self)
    }
}

impl From<Buffer> for Words {
    fn from(buffer: Buffer) -> Self {
        Self(buffer)
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        let count = self.0.length / size_of::<u64>();
        // SAFETY: the mapping is aligned and initialised, and is only ever accessed as these atomics.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr().cast(), count) }
    }
}

/// A System V shared memory segment that only its owner and root can attach.
pub struct SharedMemory {
    id: i32,
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: a segment hands out its bytes only as a raw pointer.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes and attaches a segment of zeros. The kernel frees it when the last process detaches it.
    pub fn create(length: usize) -> io::Result<Self> {
        let segment = Self::create_lasting(length, libc::IPC_PRIVATE)?;
        // Mark the segment for removal at once. Linux still lets other processes attach a marked segment.
        segments::destroy(segment.id).map(|()| segment)
    }

    /// Makes and attaches a segment of zeros that lasts until it is [destroyed](segments::destroy), even
    /// while no process has it attached.
    pub fn create_lasting(length: usize, key: i32) -> io::Result<Self> {
        let flags = libc::IPC_CREAT | libc::IPC_EXCL | libc::SHM_NORESERVE | 0o600;
        // SAFETY: takes no pointer.
        let id = checked(unsafe { libc::shmget(key, length, flags) })?;
        Self::attach(id).inspect_err(|_| drop(segments::destroy(id)))
    }

    /// Attaches an existing segment.
    pub fn attach(id: i32) -> io::Result<Self> {
        // SAFETY: the structure is plain integers, for which zero is valid.
        let mut facts: libc::shmid_ds = unsafe { std::mem::zeroed() };
        // SAFETY: IPC_STAT fills exactly that structure.
        checked(unsafe { libc::shmctl(id, libc::IPC_STAT, &mut facts) })?;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe { libc::shmat(id, ptr::null(), 0) };
        checked(start as isize)?;
        let segment = Self {
            id,
            start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?,
            length: facts.shm_segsz,
        };
        // No huge pages, because we return single pages to the kernel. No core dumps, because the segment
        // holds other programs' data. A kernel that lacks either feature refuses the advice, which is
        // harmless.
        for advice in [Advice::LinuxNoHugepage, Advice::LinuxDontDump] {
            let _ = segment.advise(0..segment.length, advice);
        }
        Ok(segment)
    }

    /// The number by which other processes attach it.
    pub fn id(&self) -> i32 {
        self.id
    }

    /// Its size in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The address of `range`, which must lie inside the segment.
    pub fn at(&self, range: Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.length);
        self.start.as_ptr().wrapping_add(range.start)
    }

    /// Keeps the segment's pages out of swap, with `SHM_LOCK`. Unlike `mlock`, this outlasts the calling
    /// process. So a new swap worker never has to wait for its own data to be swapped in.
    pub fn pin(&self) -> io::Result<()> {
        // SAFETY: SHM_LOCK reads no buffer.
        checked(unsafe { libc::shmctl(self.id, libc::SHM_LOCK, ptr::null_mut()) }).map(drop)
    }

    /// Allocates pages and page tables for `range`, so that touching it cannot fault.
    pub fn populate(&self, range: Range<usize>) -> io::Result<()> {
        self.fault_in(range, Advice::LinuxPopulateWrite)
    }

    /// Maps pages that the segment already has into this process. Each fault maps several pages.
    pub fn map_resident(&self, range: Range<usize>) -> io::Result<()> {
        self.fault_in(range, Advice::LinuxPopulateRead)
    }

    fn fault_in(&self, range: Range<usize>, advice: Advice) -> io::Result<()> {
        match self.advise(range.clone(), advice) {
            // Before Linux 5.14 the advice is unknown. Reading a byte of shared memory allocates its page
            // too.
            Err(Errno::INVAL) => {
                for offset in range.step_by(page_size()) {
                    // SAFETY: the byte is inside the segment, and its value is not used.
                    unsafe { self.at(offset..offset + 1).read_volatile() };
                }
                Ok(())
            }
            result => Ok(result?),
        }
    }

    /// Gives the pages of `range` back to the kernel. They then read as zeros.
    ///
    /// # Safety
    ///
    /// Nothing may have those bytes borrowed, except as atomics.
    pub unsafe fn release(&self, range: Range<usize>) -> io::Result<()> {
        Ok(self.advise(range, Advice::LinuxRemove)?)
    }

    /// Reports which system pages are in RAM, starting at byte `offset`. Each byte of `pages` stands for one
    /// page, and gets its lowest bit set if the page is resident.
    pub fn residency(&self, offset: usize, pages: &mut [u8]) -> io::Result<()> {
        let length = pages.len() * page_size();
        let start = self.at(offset..offset + length).cast();
        // SAFETY: mincore writes one byte for each page of the range.
        checked(unsafe { libc::mincore(start, length, pages.as_mut_ptr()) }).map(drop)
    }

    fn advise(&self, range: Range<usize>, advice: Advice) -> Result<(), Errno> {
        let length = range.len();
        // SAFETY: the range is inside the segment. Only `release`, which is unsafe, gives advice that changes
        // the contents.
        unsafe { mm::madvise(self.at(range).cast(), length, advice) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: pointers from `at` are not used after the segment is dropped.
        unsafe { libc::shmdt(self.start.as_ptr().cast()) };
    }
}

/// Locks all of this process's current and future mappings in RAM, so that a swap server never waits for its
/// own pages. The sparse `segments` are left out, because locking would allocate all of their pages.
pub fn lock_process<'a>(
    segments: impl Iterator<Item = &'a SharedMemory> + Clone,
) -> io::Result<()> {
    let ranges = segments.map(|segment| (segment.start.as_ptr().cast::<c_void>(), segment.length));
    // Remove access for the moment, because `mlockall` does not populate an inaccessible mapping. The
    // segments are unlocked again below, because MADV_REMOVE fails on a locked mapping.
    for (start, length) in ranges.clone() {
        // SAFETY: the caller lets no other thread touch the segment meanwhile.
        unsafe { mm::mprotect(start, length, MprotectFlags::empty())? };
    }
    let locked = mm::mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE);
    for (start, length) in ranges {
        // SAFETY: restores the segment's mapping as it was.
        unsafe {
            mm::munlock(start, length)?;
            mm::mprotect(start, length, MprotectFlags::READ | MprotectFlags::WRITE)?;
        }
    }
    Ok(locked?)
}

/// Keeps the pages that this process touches out of swap, without allocating the untouched ones.
pub fn lock_touched_pages() -> io::Result<()> {
    Ok(mm::mlockall(
        MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT,
    )?)
}

/// A shared mapping of a kernel object, such as a BPF array, seen as 64-bit atomic words.
pub struct KernelWords {
    start: NonNull<AtomicU64>,
    count: usize,
}

// SAFETY: the words are only seen as atomics.
unsafe impl Send for KernelWords {}
// SAFETY: as above.
unsafe impl Sync for KernelWords {}

impl KernelWords {
    /// Maps `count` words, starting at byte `offset`. Unless `writable` is true, the words must only be
    /// loaded, and with relaxed ordering.
    pub fn map(object: BorrowedFd, offset: u64, count: usize, writable: bool) -> io::Result<Self> {
        let access = if writable {
            ProtFlags::READ | ProtFlags::WRITE
        } else {
            ProtFlags::READ
        };
        let (length, flags) = (
            count * size_of::<u64>(),
            MapFlags::SHARED | MapFlags::POPULATE,
        );
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe { mm::mmap(ptr::null_mut(), length, access, flags, object, offset)? };
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?,
            count,
        })
    }

    /// Maps `count` zeroed words that this process shares with the children that it forks.
    pub fn shared_with_children(count: usize) -> io::Result<Self> {
        let file = rustix::fs::memfd_create("words", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, (count * size_of::<u64>()) as u64)?;
        Self::map(file.as_fd(), 0, count, true)
    }
}

impl Deref for KernelWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.count) }
    }
}

impl Drop for KernelWords {
    fn drop(&mut self) {
        // SAFETY: no borrow of the mapping outlives `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.count * size_of::<u64>()) };
    }
}

/// Makes the allocator use a single heap, and grows that heap by `bytes`. If `bytes` is not 0, the heap never
/// shrinks and the allocator never calls `mmap`. Allocations that fit then never change the address space.
///
/// Swap needs this. A thread in reclaim holds the address space's lock. A change to the address space would
/// wait for that lock, and every other thread's page faults would queue behind the change.
pub fn fix_heap_size(bytes: usize) {
    #[cfg(target_env = "gnu")]
    // SAFETY: only tunes the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        if bytes > 0 {
            libc::mallopt(libc::M_MMAP_MAX, 0);
            libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        }
    }
    drop(std::hint::black_box(Vec::<u8>::with_capacity(bytes)));
}
