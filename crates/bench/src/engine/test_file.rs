//! Creates, reads, writes and verifies one worker's large file.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use denseram_linux as sys;

use super::data::{Data, PAGE, Stream};
use super::plan::{BenchPlan, BonnieVersion, LargeFilePlan};

/// One worker's large file, which may be split into several parts. Dropping it removes the parts.
pub struct TestFile<'a> {
    paths: Vec<PathBuf>,
    /// How many of `paths` this process created. Only those may be removed.
    created: usize,
    part_bytes: u64,
    chunk: u64,
    stream: Stream<'a>,
    /// The file's start position in the data stream. It differs for each worker, so that no two write the
    /// same pages.
    origin: u64,
    /// The number of rewrite passes so far. Each pass adds 1 to the marked byte of every block.
    pub rewrites: u8,
}

impl<'a> TestFile<'a> {
    pub fn new(path: PathBuf, worker: u64, plan: &'a BenchPlan, work: LargeFilePlan) -> Self {
        let part_bytes = plan.method.part_bytes();
        let paths = match plan.method {
            BonnieVersion::V1 => (0..work.bytes.div_ceil(part_bytes))
                .map(|part| path.with_added_extension(format!("{part:03}")))
                .collect(),
            BonnieVersion::V2 => vec![path],
        };
        Self {
            paths,
            created: 0,
            part_bytes,
            chunk: work.chunk,
            stream: plan.data.stream(work.chunk),
            origin: worker * work.bytes,
            rewrites: 0,
        }
    }

    /// Replaces the file with an empty one. Fails rather than overwrite a file that this process did not
    /// create.
    pub fn recreate(&mut self) -> Result<()> {
        self.remove()?;
        self.rewrites = 0;
        for path in &self.paths {
            let mut options = OpenOptions::new();
            (options.write(true).create_new(true).mode(0o600).open(path))
                .with_context(|| format!("cannot create {}", path.display()))?;
            self.created += 1;
        }
        Ok(())
    }

    fn remove(&mut self) -> Result<()> {
        let created = &self.paths[..std::mem::take(&mut self.created)];
        let removals = created.iter().map(|path| {
            fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
        });
        // Collect all results first, so that one failure does not leave the other parts behind.
        removals.collect::<Vec<_>>().into_iter().collect()
    }

    pub fn open(&self, direct: bool) -> Result<OpenFile<'_>> {
        let mut options = OpenOptions::new();
        options.read(true).write(true);
        options.custom_flags(if direct { libc::O_DIRECT } else { 0 });
        let open = |path: &PathBuf| {
            let opened = options.open(path).map_err(|error| explain(error, direct));
            opened.with_context(|| format!("cannot open {}", path.display()))
        };
        Ok(OpenFile {
            file: self,
            parts: self.paths.iter().map(open).collect::<Result<_>>()?,
            block: AlignedBlock::new(self.chunk as usize),
            direct,
        })
    }

    /// The fraction of the file's `bytes` that is in the page cache, after evicting the file if
    /// `evict_first`.
    pub fn cached_share(&self, bytes: u64, evict_first: bool) -> Result<f64> {
        let mut cached = 0;
        for part in self.open(false)?.parts {
            if evict_first {
                (part.sync_data().and_then(|()| drop_clean_pages(&part)))
                    .context("cannot evict the test file from the page cache")?;
            }
            // A file that cannot be mapped does not use the page cache.
            cached += sys::bench::cached_bytes(&part).unwrap_or(0);
        }
        Ok(cached as f64 / bytes as f64)
    }

    /// The offset of a block's *marked byte*: the one byte that rewrites and seeks change.
    fn marked_byte(&self, block: u64) -> usize {
        (block % self.chunk) as usize
    }
}

impl Drop for TestFile<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            eprintln!("denseram: {error:#}");
        }
    }
}

pub fn drop_clean_pages(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fadvise(
        file,
        0,
        None,
        rustix::fs::Advice::DontNeed,
    )?)
}

fn explain(error: io::Error, direct: bool) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EINVAL) if direct => anyhow!(
            "this file system refuses direct I/O, at least in such chunks; \
             drop -D, or use a chunk of 4k or more"
        ),
        _ => error.into(),
    }
}

/// A page-aligned buffer, as direct I/O requires.
struct AlignedBlock {
    bytes: Vec<u8>,
    start: usize,
}

impl AlignedBlock {
    fn new(length: usize) -> Self {
        let mut bytes = vec![1; length + PAGE];
        let start = bytes.as_ptr().addr().wrapping_neg() % PAGE;
        bytes.truncate(start + length);
        Self { bytes, start }
    }

    fn get(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

/// An open test file with a buffer for one block. As in bonnie++, reads and writes use the current file
/// position of the part that holds the block.
pub struct OpenFile<'a> {
    file: &'a TestFile<'a>,
    parts: Vec<File>,
    block: AlignedBlock,
    direct: bool,
}

impl OpenFile<'_> {
    fn part_index(&self, block: u64) -> usize {
        (block * self.file.chunk / self.file.part_bytes) as usize
    }

    fn position(&self, block: u64) -> u64 {
        self.file.origin + block * self.file.chunk
    }

    /// The file part that holds `block`, and the buffer.
    pub fn access(&mut self, block: u64) -> (&File, &mut [u8]) {
        (&self.parts[self.part_index(block)], self.block.get())
    }

    /// Fills the buffer with the initial content of `block`.
    pub fn make(&mut self, block: u64) {
        (self.file.stream).fill(self.position(block), self.block.get());
    }

    /// Like [`Self::make`], but for the per-character write, where bonnie++'s data has a different pattern.
    pub fn make_characters(&mut self, block: u64, data: &Data) {
        match data {
            Data::Bonnie => (self.block.get().iter_mut().enumerate())
                .for_each(|(index, byte)| *byte = index as u8 & 127),
            _ => self.make(block),
        }
    }

    pub fn write(&mut self, block: u64) -> Result<()> {
        let (mut part, buffer) = self.access(block);
        (part.write_all(buffer)).map_err(|error| self.failure("write", block, error))
    }

    pub fn read(&mut self, block: u64) -> Result<()> {
        let (mut part, buffer) = self.access(block);
        (part.read_exact(buffer)).map_err(|error| self.failure("read", block, error))
    }

    pub fn seek(&mut self, block: u64) -> Result<()> {
        let offset = block * self.file.chunk % self.file.part_bytes;
        self.access(block).0.seek(SeekFrom::Start(offset))?;
        Ok(())
    }

    /// Adds `change` to the marked byte of the block that was just read, and writes the block back.
    pub fn update(&mut self, block: u64, change: i8) -> Result<()> {
        let marked = &mut self.block.get()[self.file.marked_byte(block)];
        *marked = marked.wrapping_add_signed(change);
        self.seek(block)?;
        self.write(block)
    }

    /// Checks that the buffer holds the expected content of `block`.
    pub fn verify(&mut self, block: u64) -> Result<()> {
        let marked = self.block.get()[self.file.marked_byte(block)];
        self.verify_with_marked(block, marked.wrapping_sub(self.file.rewrites))
    }

    /// Like [`Self::verify`], but ignores the marked byte, which concurrent seekers change unpredictably.
    pub fn verify_unmarked(&mut self, block: u64) -> Result<()> {
        let mut first = [0];
        let position = self.position(block) + self.file.marked_byte(block) as u64;
        self.file.stream.fill(position, &mut first);
        self.verify_with_marked(block, first[0])
    }

    fn verify_with_marked(&mut self, block: u64, first_value: u8) -> Result<()> {
        let (position, marked) = (self.position(block), self.file.marked_byte(block));
        let buffer = self.block.get();
        let found = std::mem::replace(&mut buffer[marked], first_value);
        let intact = self.file.stream.matches(position, buffer);
        buffer[marked] = found;
        ensure!(
            intact,
            "data corruption: {} is not what was written",
            self.describe(block)
        );
        Ok(())
    }

    pub fn flush(&self) -> Result<()> {
        (self.parts.iter().try_for_each(File::sync_all)).context("cannot flush the test file")
    }

    pub fn close(self, flush: bool) -> Result<()> {
        if flush { self.flush() } else { Ok(()) }
    }

    pub fn failure(&self, verb: &str, block: u64, error: io::Error) -> anyhow::Error {
        explain(error, self.direct).context(format!("cannot {verb} {}", self.describe(block)))
    }

    fn describe(&self, block: u64) -> String {
        let offset = block * self.file.chunk % self.file.part_bytes;
        let path = self.file.paths[self.part_index(block)].display();
        format!("the block at byte {offset} of {path}")
    }
}

/// Evicts the files from the page cache if the plan asks for that. Returns the fraction that is still cached.
pub fn cached_share(plan: &BenchPlan, files: &[TestFile], work: LargeFilePlan) -> Result<f64> {
    let shares = (files.iter()).map(|file| file.cached_share(work.bytes, plan.evict_cache));
    Ok(shares.sum::<Result<f64>>()? / files.len() as f64)
}
