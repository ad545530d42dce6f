//! Detects and erases existing data on a file or device that is to become a backing store.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use denseram_linux::memory::Buffer;
use denseram_linux::programs;
use denseram_size::MIB;
use denseram_store::{HEADER_BYTES, is_ours};
use rustix::io::Errno;

/// A block device is scanned in full for this long. If that is not enough, the rest is only sampled.
const FULL_SCAN: Duration = Duration::from_secs(10);

/// The byte offset, magic bytes and name of well-known formats. We check these ourselves, because blkid
/// ignores a format once it is damaged.
const SIGNATURES: [(usize, &[u8], &str); 12] = [
    (0x438, b"\x53\xef", "an ext2, ext3 or ext4 file system"),
    (0, b"XFSB", "an XFS file system"),
    (0x10040, b"_BHRfS_M", "a Btrfs file system"),
    (0x400, b"\x10\x20\xf5\xf2", "an F2FS file system"),
    (0, b"hsqs", "a SquashFS file system"),
    (3, b"NTFS    ", "an NTFS file system"),
    (0, b"LUKS\xba\xbe", "a LUKS volume"),
    (0x200, b"LABELONE", "an LVM volume"),
    (0xff6, b"SWAPSPACE2", "a swap area"),
    (0x3ff6, b"SWAPSPACE2", "a swap area"),
    (0x200, b"EFI PART", "a GPT partition table"),
    (0x1fe, b"\x55\xaa", "a partition table or a FAT file system"),
];

/// Describes the data in `file`. `None` if it is an earlier backing store of ours, or if its first `length`
/// bytes are all zeros.
pub fn foreign_contents(file: &File, path: &Path, length: u64) -> anyhow::Result<Option<String>> {
    let mut chunk = Buffer::new(MIB as usize)?;
    let count = file.read_at(&mut chunk, 0)?;
    let start = &chunk[..count];
    // Formatting can leave our old header in place, so any other signature takes precedence over it.
    let known = SIGNATURES.iter().find(|(offset, magic, _)| {
        start
            .get(*offset..)
            .is_some_and(|there| there.starts_with(magic))
    });
    if let Some((.., name)) = known {
        return Ok(Some((*name).into()));
    }
    if let Some(found) = ask_blkid(path)? {
        return Ok(Some(found));
    }
    let unknown = match is_ours(&start[..count.min(HEADER_BYTES)]) {
        // We write nothing between our header and the first segment, and most formats begin in that gap. So
        // any data there is not ours.
        true => first_nonzero(&start[count.min(HEADER_BYTES)..]).map(|at| at + HEADER_BYTES as u64),
        false => find_data(file, length, &mut chunk)?,
    };
    Ok(unknown.map(|at| format!("data that is not denseram's, from byte {at}")))
}

/// Erases the signatures of foreign data, so that the next device to use this backing store finds only our
/// header.
pub fn erase(file: &File, path: &Path) -> anyhow::Result<()> {
    // Some formats have signatures further in, or at the end.
    if let Some(wipefs) = programs::find("wipefs") {
        let mut command = Command::new(wipefs);
        command
            .args(["--all", "--force"])
            .arg(path)
            .stdin(Stdio::null())
            .output()?;
        file.sync_all()?;
    }
    Ok(file.write_all_at(&Buffer::new(MIB as usize)?, 0)?)
}

/// Describes what blkid finds at `path`. `None` if it finds nothing, or is not installed.
fn ask_blkid(path: &Path) -> anyhow::Result<Option<String>> {
    let Some(blkid) = programs::find("blkid") else {
        return Ok(None);
    };
    let mut command = Command::new(blkid);
    let output = command
        .arg("-p")
        .arg(path)
        .stdin(Stdio::null())
        .output()
        .context("cannot run blkid")?;
    let [found, complaint] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    match output.status.code() {
        Some(0) => {}
        Some(2) if complaint.is_empty() => return Ok(None),
        Some(8) => return Ok(Some("the signatures of several formats".into())),
        _ => bail!("blkid cannot tell what it holds: {}", complaint.trim()),
    }
    // Look only at TYPE and PTTYPE. Even for an empty partition, blkid prints its place in the table.
    let field = |name: &str| {
        found
            .rsplit_once(&format!(" {name}=\""))?
            .1
            .split('"')
            .next()
    };
    let table = || field("PTTYPE").map(|kind| format!("a {kind} partition table"));
    Ok(field("TYPE")
        .map(|kind| format!("data of type {kind}"))
        .or_else(table))
}

fn first_nonzero(bytes: &[u8]) -> Option<u64> {
    let is_zero = bytes.iter().fold(0, |any, byte| any | byte) == 0;
    (!is_zero).then(|| bytes.iter().take_while(|&&byte| byte == 0).count() as u64)
}

/// The offset of the first non-zero byte that a scan of `length` bytes finds. `None` if it finds only zeros.
fn find_data(file: &File, length: u64, chunk: &mut [u8]) -> io::Result<Option<u64>> {
    let is_file = file.metadata()?.is_file();
    let (began, mut offset) = (Instant::now(), 0);
    while offset < length {
        if is_file {
            match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)) {
                Ok(data) => offset = data - data % MIB,
                Err(Errno::NXIO) => break,
                Err(_) => {}
            }
        }
        let count = file.read_at(chunk, offset)?;
        if let Some(at) = first_nonzero(&chunk[..count]) {
            return Ok(Some(offset + at));
        }
        let stride = if is_file || began.elapsed() < FULL_SCAN {
            MIB
        } else {
            (length / 128).next_multiple_of(MIB)
        };
        let last = (length - 1) / MIB * MIB;
        offset = if offset < last {
            (offset + stride).min(last)
        } else {
            length
        };
    }
    Ok(None)
}
