//! Lists the inodes of a mounted ext4 by reading its inode tables, and opens inodes by number.
//!
//! ext4 keeps its inode tables in the block device's page cache, so reading the device shows their current
//! state. That is over ten times as fast as walking the directory tree.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, FileType, fadvise};
use xxhash_rust::xxh3::xxh3_64;

use super::checked;

pub const ROOT_INODE: u32 = 2;
const BLOCK: u64 = 4096;
const CHUNK: usize = 256 << 10;
const FILEID_INO32_GEN: i32 = 1;

/// Byte offsets in the superblock (`S_`), a group descriptor (`BG_`) and an inode (`I_`), named as in the
/// kernel.
const S_INODES_COUNT: usize = 0x00;
const S_INODES_PER_GROUP: usize = 0x28;
const S_FIRST_INO: usize = 0x54;
const S_INODE_SIZE: usize = 0x58;
const S_FEATURE_COMPAT: u64 = 0x5c;
const S_FEATURE_INCOMPAT: usize = 0x60;
const S_DESC_SIZE: usize = 0xfe;
const S_PRJ_QUOTA_INUM: usize = 0x26c;
const S_ORPHAN_FILE_INUM: usize = 0x280;
const BG_INODE_TABLE_LO: usize = 0x08;
const BG_ITABLE_UNUSED_LO: usize = 0x1c;
const I_MODE: usize = 0x00;
const I_CTIME: usize = 0x0c;
const I_LINKS_COUNT: usize = 0x1a;
const I_FLAGS: usize = 0x20;
const I_GENERATION: usize = 0x64;
const I_CTIME_EXTRA: usize = 0x84;

const COMPAT_RESIZE_INODE: u32 = 0x10;
const INCOMPAT_META_BG: u32 = 0x10;
const INCOMPAT_64BIT: u32 = 0x80;
const INCOMPAT_INLINE_DATA: u32 = 0x8000;
const EA_INODE_FL: u32 = 0x20_0000;

/// An inode that is linked into at least one directory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Inode {
    pub number: u32,
    /// Tells this inode from earlier ones that had the same number.
    pub generation: u32,
    /// A hash of the inode's ctime, which is never 0. The lowest bit is set for a directory.
    pub stamp: u64,
}

impl Inode {
    pub fn is_directory(&self) -> bool {
        self.stamp & 1 == 1
    }

    /// Opens the inode with `O_PATH`, which allows no I/O. `top` is any directory of the file system, open
    /// for reading.
    pub fn open(&self, top: BorrowedFd) -> io::Result<OwnedFd> {
        let mut handle = InodeHandle::of(self);
        let flags = libc::O_PATH | libc::O_CLOEXEC;
        // SAFETY: the kernel reads the handle, whose `bytes` field gives its true length.
        let fd = unsafe {
            libc::syscall(
                libc::SYS_open_by_handle_at,
                top.as_raw_fd(),
                &raw mut handle,
                flags,
            )
        };
        // SAFETY: the descriptor is new.
        checked(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }

    /// The inode that `fd` is open on, with a stamp of 0.
    pub fn of(fd: BorrowedFd) -> io::Result<Self> {
        let (mut handle, mut mount) = (InodeHandle::of(&Self::default()), 0);
        // SAFETY: the kernel writes the mount's id, and at most `handle.bytes` bytes of the handle's
        // contents.
        checked(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                fd.as_raw_fd(),
                c"".as_ptr(),
                &raw mut handle,
                &raw mut mount,
                libc::AT_EMPTY_PATH,
            )
        })?;
        Ok(Self {
            number: handle.number,
            generation: handle.generation,
            stamp: 0,
        })
    }
}

#[repr(C)]
struct InodeHandle {
    bytes: u32,
    kind: i32,
    number: u32,
    generation: u32,
}

impl InodeHandle {
    fn of(inode: &Inode) -> Self {
        Self {
            bytes: 8,
            kind: FILEID_INO32_GEN,
            number: inode.number,
            generation: inode.generation,
        }
    }
}

/// A file system's inodes at one moment, sorted by number.
#[derive(Default)]
pub struct InodeSnapshot(pub Vec<Inode>);

impl InodeSnapshot {
    /// Reads the inodes from a `device` with 4 KiB blocks. Unless the file system is frozen, an inode may be
    /// read in the middle of a change.
    pub fn read(device: &File) -> io::Result<Self> {
        fadvise(device, 0, None, Advice::Random)?;
        let mut head = [0; 1024];
        device.read_exact_at(&mut head, 1024)?;
        let (features, inode_bytes) = (word(&head, S_FEATURE_INCOMPAT), half(&head, S_INODE_SIZE));
        if features & INCOMPAT_META_BG != 0 || inode_bytes < 256 {
            return Err(io::Error::other(
                "a kept directory needs inodes of 256 bytes and no meta_bg; change the mkfs options",
            ));
        }
        let descriptor_bytes = match features & INCOMPAT_64BIT {
            0 => 32,
            _ => half(&head, S_DESC_SIZE),
        };
        let per_group = word(&head, S_INODES_PER_GROUP);
        let groups = (word(&head, S_INODES_COUNT) / per_group) as usize;
        let mut descriptors = vec![0; groups * descriptor_bytes];
        device.read_exact_at(&mut descriptors, BLOCK)?;
        let own = [S_PRJ_QUOTA_INUM, S_ORPHAN_FILE_INUM].map(|offset| word(&head, offset));
        let first = word(&head, S_FIRST_INO);
        let is_users = |number| number == ROOT_INODE || number >= first && !own.contains(&number);

        let (mut inodes, mut chunk) = (Vec::new(), vec![0; CHUNK]);
        for (group, descriptor) in (0..).zip(descriptors.chunks(descriptor_bytes)) {
            // A group has at most 32,768 inodes, and a disk at most 2^30 blocks. So the `_HI` halves of these
            // two fields are 0.
            let table = u64::from(word(descriptor, BG_INODE_TABLE_LO)) * BLOCK;
            let used = (per_group as usize).saturating_sub(half(descriptor, BG_ITABLE_UNUSED_LO));
            let mut numbers = group * per_group + 1..;
            for offset in (0..used * inode_bytes).step_by(CHUNK) {
                let chunk = &mut chunk[..CHUNK.min(used * inode_bytes - offset)];
                device.read_exact_at(chunk, table + offset as u64)?;
                let named = chunk.chunks(inode_bytes).zip(&mut numbers);
                inodes.extend(
                    named.filter_map(|(raw, number)| {
                        parse(raw, number).filter(|_| is_users(number))
                    }),
                );
            }
        }
        Ok(Self(inodes))
    }

    pub fn get(&self, number: u32) -> Option<&Inode> {
        let place = self.0.binary_search_by_key(&number, |inode| inode.number);
        place.ok().map(|place| &self.0[place])
    }

    /// True if an inode with the same number and generation exists, whether or not it has changed.
    pub fn has(&self, inode: &Inode) -> bool {
        (self.get(inode.number)).is_some_and(|now| now.generation == inode.generation)
    }
}

/// True if the file system on `device` can grow without switching to `meta_bg`, a layout that
/// [`InodeSnapshot::read`] does not understand.
pub fn can_grow(device: &File) -> io::Result<bool> {
    let mut features = [0; 4];
    device.read_exact_at(&mut features, 1024 + S_FEATURE_COMPAT)?;
    Ok(word(&features, 0) & COMPAT_RESIZE_INODE != 0)
}

/// True if small directories may lie inside their inodes. The kernel cannot open such a directory by its handle.
pub fn has_inline_data(device: &File) -> io::Result<bool> {
    let mut features = [0; 4];
    device.read_exact_at(&mut features, 1024 + S_FEATURE_INCOMPAT as u64)?;
    Ok(word(&features, 0) & INCOMPAT_INLINE_DATA != 0)
}

fn parse(raw: &[u8], number: u32) -> Option<Inode> {
    if half(raw, I_LINKS_COUNT) == 0 || word(raw, I_FLAGS) & EA_INODE_FL != 0 {
        return None;
    }
    let ctime = [I_CTIME, I_CTIME_EXTRA].map(|offset| word(raw, offset).to_le_bytes());
    let is_directory = FileType::from_raw_mode(half(raw, I_MODE) as u32) == FileType::Directory;
    Some(Inode {
        number,
        generation: word(raw, I_GENERATION),
        stamp: xxh3_64(ctime.as_flattened()) << 2 | 2 | u64::from(is_directory),
    })
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|index| bytes[offset + index]))
}

fn half(bytes: &[u8], offset: usize) -> usize {
    u16::from_le_bytes([bytes[offset], bytes[offset + 1]]).into()
}
