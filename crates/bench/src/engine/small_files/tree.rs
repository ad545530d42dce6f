//! Creates, reads and deletes one worker's directory of small files.

use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use denseram_linux as sys;
use rustix::fs::{AtFlags, Dir, Mode, OFlags};

use crate::engine::data::{PAGE, Stream};
use crate::engine::meter::Stopwatch;
use crate::engine::{BenchPlan, BonnieVersion, Numbers, stop, test_file};
use crate::results::{DEFAULT_CHUNK, FileKind, SmallFiles};

const LETTERS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const MAX_RANDOM_LETTERS: u64 = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum FileOrder {
    /// Names begin with the file's index, and files are visited in directory order.
    Sequential,
    /// Names end with the file's index, and files are visited in shuffled order.
    Random,
}

struct SmallFile {
    /// The path relative to the root of the tree.
    path: CString,
    index: u64,
    bytes: u64,
}

/// One worker's small files. Dropping it removes any that remain.
pub struct Tree<'a> {
    plan: &'a BenchPlan,
    work: SmallFiles,
    order: FileOrder,
    worker: u64,
    path: PathBuf,
    root: File,
    /// The files, sorted by index until `reorder` shuffles them for a random order.
    entries: Vec<SmallFile>,
    removed: bool,
}

impl<'a> Tree<'a> {
    pub fn new(
        path: PathBuf,
        worker: u64,
        plan: &'a BenchPlan,
        work: SmallFiles,
        order: FileOrder,
    ) -> Result<Self> {
        let root = (DirBuilder::new().mode(0o700).create(&path))
            .and_then(|()| File::open(&path).inspect_err(|_| drop(fs::remove_dir(&path))))
            .with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self {
            plan,
            work,
            order,
            worker,
            path,
            root,
            entries: Vec::new(),
            removed: false,
        })
    }

    /// Creates the subdirectories, and picks the file names and sizes. This is not timed.
    pub fn prepare(&mut self, numbers: &mut Numbers) -> Result<()> {
        for number in (0..self.work.directories).filter(|_| self.has_subdirectories()) {
            rustix::fs::mkdirat(&self.root, self.directory_name(number), Mode::RWXU)
                .context("cannot create a subdirectory")?;
        }
        let sizes = self.work.max_bytes - self.work.min_bytes + 1;
        self.entries.reserve_exact(self.work.count as usize);
        for index in 0..self.work.count {
            stop::check()?;
            let path = CString::new(self.draw_path(index, numbers))?;
            let bytes = self.work.min_bytes + numbers.below(sizes);
            self.entries.push(SmallFile { path, index, bytes });
        }
        // Flush now, so that dirty data from earlier phases is not timed as part of this one.
        rustix::fs::syncfs(&self.root).context("cannot flush the file system")
    }

    fn draw_path(&self, index: u64, numbers: &mut Numbers) -> String {
        let letters: String = (0..numbers.below(MAX_RANDOM_LETTERS + 1))
            .map(|_| char::from(LETTERS[numbers.below(LETTERS.len() as u64) as usize]))
            .collect();
        let number = match self.plan.method {
            BonnieVersion::V1 => format!("{index:0width$}", width = self.decimal_digits()),
            BonnieVersion::V2 => format!("{index:010x}"),
        };
        let name = match self.order {
            FileOrder::Sequential => number + &letters,
            FileOrder::Random => letters + &number,
        };
        match self.has_subdirectories() {
            true => format!("{}/{name}", self.directory_name(self.directory_of(index))),
            false => name,
        }
    }

    /// The width of the index in a decimal name. A fixed width keeps names distinct whatever letters are
    /// added.
    fn decimal_digits(&self) -> usize {
        (self.work.count.ilog10() as usize + 1).max(7)
    }

    /// Finds the entry for a file name that starts with its index. `None` for other names, such as `.` and
    /// `..`.
    fn entry_named(&self, name: &CStr) -> Option<&SmallFile> {
        let (digits, radix) = match self.plan.method {
            BonnieVersion::V1 => (self.decimal_digits(), 10),
            BonnieVersion::V2 => (10, 16),
        };
        let index = usize::from_str_radix(name.to_str().ok()?.get(..digits)?, radix);
        self.entries.get(index.ok()?)
    }

    fn has_subdirectories(&self) -> bool {
        self.work.directories > 1
    }

    fn directory_of(&self, index: u64) -> u64 {
        index / (self.work.count / self.work.directories + 1)
    }

    fn directory_name(&self, number: u64) -> String {
        match self.has_subdirectories() {
            true => format!("{number:05}"),
            false => ".".into(),
        }
    }

    fn open_directory(&self, number: u64) -> Result<File> {
        open(
            self.root.as_fd(),
            self.directory_name(number),
            OFlags::DIRECTORY,
        )
    }

    /// Shuffles the files for the next pass, if the order is random. This is not timed.
    pub fn reorder(&mut self, numbers: &mut Numbers) {
        if self.order == FileOrder::Random {
            numbers.shuffle(&mut self.entries);
        }
    }

    /// Evicts the files' data from the page cache if the plan asks for that. Returns the cached fraction of
    /// one sample file. This is not timed.
    pub fn cached_share(&self) -> Result<f64> {
        // Empty files count as cached, because inodes cannot be evicted without dropping the whole machine's
        // caches.
        let Some(sample) = self.entries.iter().find(|entry| entry.bytes > 0) else {
            return Ok(1.0);
        };
        let open = |entry: &SmallFile| open(self.root.as_fd(), &*entry.path, OFlags::RDONLY);
        if self.plan.evict_cache {
            rustix::fs::syncfs(&self.root)?;
            for entry in &self.entries {
                stop::check()?;
                test_file::drop_clean_pages(&open(entry)?)?;
            }
        }
        Ok(sys::bench::cached_bytes(&open(sample)?).unwrap_or(0) as f64 / sample.bytes as f64)
    }

    pub fn create_files(&mut self, watch: &mut Stopwatch) -> Result<()> {
        let mut buffer = self.buffer();
        for entry in &self.entries {
            (self.create(entry, &mut buffer)).with_context(|| self.cannot("create", entry))?;
            self.flush_directory_of(entry)?;
            watch.lap(1)?;
        }
        self.flush_file_system()
    }

    fn create(&self, entry: &SmallFile, buffer: &mut [u8]) -> Result<()> {
        let (root, path, first) = (&self.root, &*entry.path, &*self.entries[0].path);
        match self.work.kind {
            FileKind::Link if entry.index > 0 => {
                rustix::fs::linkat(root, first, root, path, AtFlags::empty())?;
            }
            FileKind::Symlink if entry.index > 0 && self.has_subdirectories() => {
                rustix::fs::symlinkat([b"../", first.to_bytes()].concat(), root, path)?;
            }
            FileKind::Symlink if entry.index > 0 => rustix::fs::symlinkat(first, root, path)?,
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                let mut file = open(root.as_fd(), path, flags)?;
                for (position, length) in self.pieces(entry) {
                    stop::check()?;
                    self.stream().fill(position, &mut buffer[..length]);
                    file.write_all(&buffer[..length])?;
                }
                if self.plan.fsync_each {
                    file.sync_all()?;
                }
            }
        }
        Ok(())
    }

    pub fn stat_files(&mut self, watch: &mut Stopwatch) -> Result<()> {
        let mut buffer = self.buffer();
        self.visit("read", watch, |directory, name, entry| {
            let bytes = rustix::fs::statat(directory, name, AtFlags::empty())?.st_size as u64;
            let written = entry.bytes;
            ensure!(bytes == written, "its length is {bytes}, not {written}");
            if bytes > 0 {
                let mut file = open(directory, name, OFlags::RDONLY)?;
                for (position, length) in self.pieces(entry) {
                    stop::check()?;
                    file.read_exact(&mut buffer[..length])?;
                    let intact = self.stream().matches(position, &buffer[..length]);
                    ensure!(intact, "data corruption: it is not what was written");
                }
            }
            Ok(())
        })
    }

    pub fn delete_files(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.visit("delete", watch, |directory, name, entry| {
            rustix::fs::unlinkat(directory, name, AtFlags::empty())?;
            self.flush_directory_of(entry)
        })?;
        for number in (0..self.work.directories).filter(|_| self.has_subdirectories()) {
            rustix::fs::unlinkat(&self.root, self.directory_name(number), AtFlags::REMOVEDIR)
                .context("cannot remove a subdirectory")?;
        }
        fs::remove_dir(&self.path)
            .with_context(|| format!("cannot remove {}", self.path.display()))?;
        self.removed = true;
        self.flush_file_system()
    }

    /// Times `action` on each file. `action` receives a directory, the file's path from there, and its entry.
    fn visit(
        &self,
        verb: &str,
        watch: &mut Stopwatch,
        mut action: impl FnMut(BorrowedFd, &CStr, &SmallFile) -> Result<()>,
    ) -> Result<()> {
        let mut timed = |directory: &File, name: &CStr, entry: &SmallFile| {
            action(directory.as_fd(), name, entry).with_context(|| self.cannot(verb, entry))?;
            watch.lap(1)
        };
        if self.order == FileOrder::Random {
            return (self.entries.iter()).try_for_each(|it| timed(&self.root, &it.path, it));
        }
        let mut listed = 0;
        for number in 0..self.work.directories {
            let directory = self.open_directory(number)?;
            for item in Dir::read_from(&directory)? {
                let item = item.context("cannot list the files")?;
                if let Some(entry) = self.entry_named(item.file_name()) {
                    timed(&directory, item.file_name(), entry)?;
                    listed += 1;
                }
            }
        }
        let created = self.work.count;
        ensure!(
            listed == created,
            "the number of files listed is {listed}, not the {created} that were created"
        );
        Ok(())
    }

    fn chunk(&self) -> u64 {
        self.work.chunk_bytes.unwrap_or(DEFAULT_CHUNK)
    }

    fn buffer(&self) -> Vec<u8> {
        vec![0; self.chunk().min(self.work.max_bytes) as usize]
    }

    fn stream(&self) -> Stream<'a> {
        self.plan.data.stream(self.chunk())
    }

    /// The stream position and the length of each read or write of one file. No two files use the same
    /// positions.
    fn pieces(&self, entry: &SmallFile) -> impl Iterator<Item = (u64, usize)> {
        let stride = self.work.max_bytes.next_multiple_of(PAGE as u64);
        let origin = (self.worker * self.work.count + entry.index).wrapping_mul(stride) % (1 << 62);
        let (bytes, chunk) = (entry.bytes, self.chunk());
        let offsets = (0..bytes).step_by(chunk as usize);
        offsets.map(move |offset| (origin + offset, chunk.min(bytes - offset) as usize))
    }

    fn flush_directory_of(&self, entry: &SmallFile) -> Result<()> {
        match (self.plan.fsync_each, self.has_subdirectories()) {
            (false, _) => Ok(()),
            (true, false) => self.root.sync_all(),
            (true, true) => (self.open_directory(self.directory_of(entry.index))?).sync_all(),
        }
        .context("cannot flush a directory")
    }

    /// Flushes the file system under test, for the 2.00a method. bonnie++ flushes all file systems here,
    /// which also times the work of other disks.
    fn flush_file_system(&self) -> Result<()> {
        match self.plan.method {
            BonnieVersion::V1 => Ok(()),
            BonnieVersion::V2 => {
                rustix::fs::syncfs(&self.root).context("cannot flush the file system")
            }
        }
    }

    fn cannot(&self, verb: &str, entry: &SmallFile) -> String {
        let name = entry.path.to_string_lossy();
        format!("cannot {verb} {}/{name}", self.path.display())
    }
}

impl Drop for Tree<'_> {
    fn drop(&mut self) {
        if !self.removed
            && let Err(error) = fs::remove_dir_all(&self.path)
        {
            eprintln!("denseram: cannot remove {}: {error}", self.path.display());
        }
    }
}

fn open(directory: BorrowedFd, path: impl rustix::path::Arg, flags: OFlags) -> Result<File> {
    let mode = Mode::RUSR | Mode::WUSR;
    Ok(rustix::fs::openat(directory, path, flags | OFlags::CLOEXEC, mode)?.into())
}
