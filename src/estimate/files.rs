//! Lists and reads the pages of a file, a block device or a directory tree.

use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use denseram_size as size;
use denseram_store::PAGE;
use rustix::fs::{Access, Advice, SeekFrom};
use rustix::io::Errno;

use super::limits::Limits;
use super::listing::PageListing;
use super::population::PageSource;

/// The most hard-linked files that are remembered. Any further file is counted once for each of its names.
const MAX_LINKED_FILES: usize = 400_000;

pub(super) fn list(path: &Path, limits: &Limits) -> Result<PageListing> {
    let unreadable = || format!("cannot read {}", path.display());
    let facts = fs::metadata(path).with_context(unreadable)?;
    let mut lister = FileLister {
        listing: PageListing::new(limits),
        deadline: Instant::now() + limits.listing,
        is_late: false,
        holes: 0,
    };
    if facts.is_dir() {
        lister.add_tree(fs::read_dir(path).with_context(unreadable)?, facts.dev());
    } else if facts.is_file() || facts.file_type().is_block_device() {
        lister.add_file(path, &facts).with_context(unreadable)?;
    } else {
        bail!(
            "{} is not a file, a directory or a block device; save its data in a file, and name that",
            path.display()
        );
    }
    let mut listing = lister.listing;
    if lister.holes > 0 {
        let holes = size::format(lister.holes);
        (listing.notes).push(format!("Left out: {holes} of holes, which take no RAM."));
    }
    if lister.is_late {
        listing.notes.push(format!(
            "Left out: all that was not listed in {} s. The densities may hold for the rest too; \
             for its size, name its parts one by one.",
            limits.listing.as_secs()
        ));
    }
    ensure!(
        listing.population.pages() > 0,
        "{} holds no data to estimate from. {}",
        path.display(),
        listing.notes.join(" ")
    );
    Ok(listing)
}

struct FileLister {
    listing: PageListing,
    deadline: Instant,
    is_late: bool,
    holes: u64,
}

impl FileLister {
    fn has_time(&mut self) -> bool {
        self.is_late = Instant::now() >= self.deadline;
        !self.is_late
    }

    fn add_tree(&mut self, top: fs::ReadDir, device: u64) {
        let (mut unreadable, mut mounts, mut linked) = (0, 0, HashSet::new());
        let mut directories = vec![top];
        while let Some(directory) = directories.last_mut().filter(|_| self.has_time()) {
            let Some(entry) = directory.next() else {
                directories.pop();
                continue;
            };
            let Ok((facts, path)) = entry.and_then(|it| Ok((it.metadata()?, it.path()))) else {
                unreadable += 1;
                continue;
            };
            if facts.is_dir() && facts.dev() != device {
                mounts += 1;
            } else if facts.is_dir() {
                let inner = fs::read_dir(&path);
                unreadable += u64::from(inner.is_err());
                directories.extend(inner);
            }
            if facts.is_file() && facts.nlink() > 1 {
                if linked.contains(&facts.ino()) {
                    continue;
                }
                if linked.len() < MAX_LINKED_FILES {
                    linked.insert(facts.ino());
                }
            }
            self.listing.inodes += 1;
            if facts.is_file() && self.add_file(&path, &facts).is_err() {
                unreadable += 1;
            }
        }
        if unreadable > 0 {
            let what = size::counted(unreadable, "file or directory", "files or directories");
            let is_root = rustix::process::geteuid().is_root();
            let remedy = if is_root { "" } else { "; sudo may help" };
            (self.listing.notes).push(format!("Left out: {what} that cannot be read{remedy}."));
        }
        if mounts > 0 {
            let what = size::counted(mounts, "other file system", "other file systems");
            (self.listing.notes).push(format!("Left out: {what} mounted inside."));
        }
    }

    fn add_file(&mut self, path: &Path, facts: &Metadata) -> io::Result<()> {
        rustix::fs::access(path, Access::READ_OK)?;
        let source = Rc::new(PageSource::File(path.into()));
        if !facts.is_file() {
            self.add_range(&source, 0, open(path)?.seek(io::SeekFrom::End(0))?);
        } else if facts.blocks() * 512 < facts.len() && facts.len() > PAGE as u64 {
            self.add_extents(&source, &open(path)?, facts.len())?;
        } else {
            self.add_range(&source, 0, facts.len());
        }
        self.listing.sources += 1;
        Ok(())
    }

    /// Adds the data of a sparse file, skipping its holes.
    fn add_extents(&mut self, source: &Rc<PageSource>, file: &File, length: u64) -> io::Result<()> {
        let mut next = 0;
        while next < length && self.has_time() {
            let start = match rustix::fs::seek(file, SeekFrom::Data(next)) {
                Err(Errno::NXIO) => length,
                start => (start? / PAGE as u64 * PAGE as u64).clamp(next, length),
            };
            self.holes += start - next;
            if start == length {
                break;
            }
            let data = rustix::fs::seek(file, SeekFrom::Data(start))?;
            let end = rustix::fs::seek(file, SeekFrom::Hole(data))?;
            next = end.max(start + 1).next_multiple_of(PAGE as u64);
            self.add_range(source, start, next.min(length));
        }
        Ok(())
    }

    fn add_range(&mut self, source: &Rc<PageSource>, start: u64, end: u64) {
        let pages = (end - start).div_ceil(PAGE as u64);
        self.listing.population.add(source, start, pages);
    }
}

/// Opens a file for sampling. The access time is not updated, where that is permitted. The call does not
/// block even if the file has been replaced by a FIFO.
pub fn open(path: &Path) -> io::Result<File> {
    let with = |flags| {
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | flags)
            .open(path)
    };
    let file = with(libc::O_NOATIME).or_else(|_| with(0))?;
    // Turn off read-ahead, which would read many times more than the sample.
    let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
    Ok(file)
}

/// Fills `pages` from `offset`. A partial last page is padded with zeros, as on a disk.
pub fn read(file: &File, offset: u64, pages: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < pages.len() {
        match file.read_at(&mut pages[filled..], offset + filled as u64)? {
            0 if pages.len() - filled >= PAGE => return Err(io::ErrorKind::UnexpectedEof.into()),
            0 => break,
            count => filled += count,
        }
    }
    pages[filled..].fill(0);
    Ok(())
}
