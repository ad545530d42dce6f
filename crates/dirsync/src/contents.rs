//! Finds the parts of a file that differ from its *copy*, without reading the copy.
//!
//! The copy is the file that receives the changes. [`Contents`] remembers a hash of each of the copy's
//! blocks, so comparing needs to read only the source file. Each difference is reported as an [`Edit`].

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The bytes that one hash covers.
pub const BLOCK: u64 = 4096;
/// The most bytes in one read, and in the data of one edit.
const CHUNK: u64 = 256 << 10;
static ZEROS: [u8; BLOCK as usize] = [0; BLOCK as usize];

/// One change to a copy: write `data` over the byte `range`, or punch a hole there if `data` is `None`.
pub struct Edit {
    pub range: Range<u64>,
    pub data: Option<Vec<u8>>,
}

impl Edit {
    /// Splits the edit into the part before `offset`, and the part from `offset` on. An empty part is `None`.
    pub fn split(mut self, offset: u64) -> (Option<Self>, Option<Self>) {
        let Range { start, end } = self.range;
        if end <= offset {
            return (Some(self), None);
        }
        if start >= offset {
            return (None, Some(self));
        }
        self.range.end = offset;
        let data = self.data.as_mut();
        let rest = Self {
            range: offset..end,
            data: data.map(|data| data.split_off((offset - start) as usize)),
        };
        (Some(self), Some(rest))
    }

    /// Makes the change in `file`. If the file system cannot punch holes, writes zeros instead.
    pub fn apply(&self, file: &File) -> io::Result<()> {
        let Range { start, end } = self.range;
        if let Some(data) = &self.data {
            return file.write_all_at(data, start);
        }
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match fallocate(file, flags, start, end - start) {
            Err(Errno::OPNOTSUPP) => {
                let end = end.min(file.metadata()?.len());
                (start..end).step_by(ZEROS.len()).try_for_each(|at| {
                    file.write_all_at(&ZEROS[..(end - at).min(BLOCK) as usize], at)
                })
            }
            punched => Ok(punched?),
        }
    }
}

/// The length and block hashes of a copy. A block of zeros counts as a hole.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    length: u64,
    /// The hash of each block that is not all zeros, by block number. The last block is padded with zeros.
    blocks: BTreeMap<u64, u64>,
}

impl Contents {
    /// Reads and hashes the first `size` bytes of `file`.
    pub fn of(file: &File, size: u64, seed: u64) -> anyhow::Result<Self> {
        let mut contents = Self::default();
        contents
            .update(file, size, seed, |_, _| Ok(()))
            .map(|()| contents)
    }

    pub fn encode(&self) -> anyhow::Result<Vec<u8>> {
        Ok(postcard::to_allocvec(self)?)
    }

    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(postcard::from_bytes(bytes)?)
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// The hashes of the block that contains the byte `offset`, and of all later blocks.
    pub fn hashes_from(&self, offset: u64) -> Vec<u64> {
        self.blocks
            .range(offset / BLOCK..)
            .map(|(_, &hash)| hash)
            .collect()
    }

    /// Calls `report` with each edit that the copy needs to match the first `size` bytes of `file`, and
    /// updates `self` as if the edit had been made. `report` also gets the old and new hashes of the edit's
    /// blocks.
    ///
    /// The copy is never shortened here; see [`truncate`](Self::truncate). If `file` changes during the call,
    /// `self` still describes the edited copy, so another call finds the remaining differences.
    pub fn update(
        &mut self,
        file: &File,
        size: u64,
        seed: u64,
        mut report: impl FnMut(Edit, Vec<u64>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        // `offset` is the next byte to read. `compared` is the number of the first block not yet dealt with.
        let (mut offset, mut compared) = (0, 0);
        while let Some(start) = next_data(file, offset)?.filter(|&start| start < size) {
            let chunk = read_chunk(file, start..size.min(start + CHUNK))?;
            offset = start + chunk.len() as u64;
            // The byte ranges of adjacent changed blocks, each with its old and new hashes.
            let mut runs: Vec<(Range<u64>, Vec<u64>)> = Vec::new();
            for (number, block) in (start / BLOCK..).zip(chunk.chunks(ZEROS.len())) {
                let Some(new) = hash(block, seed) else {
                    continue;
                };
                self.clear(compared..number, &mut report)?;
                compared = number + 1;
                let old = self.blocks.insert(number, new);
                if old == Some(new) {
                    continue;
                }
                let mut range = number * BLOCK..size.max(self.length).min(compared * BLOCK);
                // If the copy's last block has only been appended to, write just the new bytes.
                if range.contains(&self.length) {
                    let mut before = block.to_vec();
                    before[(self.length - range.start) as usize..].fill(0);
                    if hash(&before, seed) == old {
                        range.start = self.length;
                    }
                }
                match runs.last_mut() {
                    Some((run, _)) if run.end == range.start => run.end = range.end,
                    _ => runs.push((range, Vec::new())),
                }
                runs.last_mut()
                    .into_iter()
                    .for_each(|(_, hashes)| hashes.extend(old.into_iter().chain([new])));
            }
            for (range, hashes) in runs {
                let data = &chunk[(range.start - start) as usize..(range.end - start) as usize];
                let data = Some(data.to_vec());
                report(Edit { range, data }, hashes)?;
            }
        }
        self.clear(compared..size.div_ceil(BLOCK), &mut report)?;
        self.length = self.length.max(size);
        Ok(())
    }

    /// Records that the copy was cut to `size` bytes, which must be the size in the last
    /// [`update`](Self::update).
    pub fn truncate(&mut self, size: u64) {
        self.blocks.split_off(&size.div_ceil(BLOCK));
        self.length = size;
    }

    /// Reports edits that punch a hole wherever the copy has data in the blocks `numbers`, and forgets their
    /// hashes.
    fn clear(
        &mut self,
        numbers: Range<u64>,
        report: &mut impl FnMut(Edit, Vec<u64>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        while let Some((&first, _)) = self.blocks.range(numbers.clone()).next() {
            let hashes =
                Vec::from_iter((first..numbers.end).map_while(|it| self.blocks.remove(&it)));
            let range = first * BLOCK..(first + hashes.len() as u64) * BLOCK;
            report(Edit { range, data: None }, hashes)?;
        }
        Ok(())
    }
}

/// True if overwriting `range` of `file` would destroy nothing unknown: each block in the range either has a
/// `known` hash, or has only zeros from the range's start on.
pub fn has_only_known_blocks(
    file: &File,
    range: Range<u64>,
    seed: u64,
    known: &BTreeSet<u64>,
) -> io::Result<bool> {
    let mut offset = range.start;
    while let Some(start) = next_data(file, offset)?.filter(|&start| start.max(offset) < range.end)
    {
        let block = read_chunk(file, start..start + BLOCK)?;
        let part = &block[offset.saturating_sub(start) as usize..];
        if part != &ZEROS[..part.len()] && !hash(&block, seed).is_some_and(|it| known.contains(&it))
        {
            return Ok(false);
        }
        offset = start + BLOCK;
    }
    Ok(true)
}

/// `None` for a block of zeros.
fn hash(block: &[u8], seed: u64) -> Option<u64> {
    (block != ZEROS).then(|| xxh3_64_with_seed(block, seed))
}

/// The byte offset of the first block from `offset` on that is not in a hole. `None` if no data follows.
fn next_data(file: &File, offset: u64) -> io::Result<Option<u64>> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(None),
        found => Ok(Some(found? / BLOCK * BLOCK)),
    }
}

/// Reads `range`, and pads it with zeros to whole blocks. Bytes past the end of the file are zeros too.
fn read_chunk(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let length = (range.end - range.start) as usize;
    let (mut chunk, mut filled) = (vec![0; length.next_multiple_of(ZEROS.len())], 0);
    while filled < length {
        match file.read_at(&mut chunk[filled..length], range.start + filled as u64)? {
            0 => break,
            read => filled += read,
        }
    }
    Ok(chunk)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn bytes_of(mut file: &File) -> Vec<u8> {
        let mut bytes = Vec::new();
        seek(file, SeekFrom::Start(0)).unwrap();
        file.read_to_end(&mut bytes).unwrap();
        bytes
    }

    /// Updates the copy, and returns how many bytes were written.
    fn update(contents: &mut Contents, file: &File, copy: &File) -> usize {
        let (size, mut written) = (file.metadata().unwrap().len(), 0);
        let apply = |edit: Edit, _| {
            written += edit.data.as_ref().map_or(0, Vec::len);
            Ok(edit.apply(copy)?)
        };
        contents.update(file, size, 7, apply).unwrap();
        written
    }

    #[test]
    fn a_copy_follows_any_changes_over_any_number_of_passes() {
        let mut random = fastrand::Rng::with_seed(1);
        let [file, copy] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let mut contents = Contents::default();
        for round in 0..1500 {
            let start = random.u64(..[3 * BLOCK, 2 * CHUNK][round / 100 % 2]);
            let range = start..start + random.u64(1..3 * BLOCK);
            let data = Vec::from_iter(range.clone().map(|_| random.u8(..)));
            match random.u8(..5) {
                0 => file.set_len(start).unwrap(),
                1 => Edit { range, data: None }.apply(&file).unwrap(),
                2 => file.write_all_at(&vec![0; data.len()], start).unwrap(),
                _ => file.write_all_at(&data, start).unwrap(),
            }
            update(&mut contents, &file, &copy);
            if random.bool() {
                let size = file.metadata().unwrap().len();
                copy.set_len(size).unwrap();
                contents.truncate(size);
                assert!(bytes_of(&file) == bytes_of(&copy), "round {round}");
            }
        }
    }

    #[test]
    fn an_append_writes_only_the_new_bytes() {
        let [file, copy] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let (mut contents, mut size) = (Contents::default(), 0);
        for length in [300_001, 10, 0, 5000] {
            file.write_all_at(&vec![b'x'; length], size).unwrap();
            size += length as u64;
            assert_eq!(update(&mut contents, &file, &copy), length);
        }
    }
}
