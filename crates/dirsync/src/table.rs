//! A table in a file of the runtime directory, with one *row* for each inode.
//!
//! A row has a fixed header, a value encoded with postcard, and a *tail*: bytes that can be long and are read
//! only on request. The header holds two *stamps*, which are hashes that change whenever the inode in RAM, or
//! its copy underneath, changes.
//!
//! Only each row's offset is kept in memory, so that a sync of many files stays small. Rows are appended, and
//! a later row for an inode number replaces the earlier one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use anyhow::Context;
use denseram_linux::inode_table::Inode;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// A tail of up to this many bytes is written in one system call with the rest of its row. Most tails fit.
const SHORT_TAIL_BYTES: usize = 256;
/// One read fetches this many bytes, which is about 50 rows.
const WINDOW_BYTES: usize = 4096;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RowHeader {
    number: u32,
    generation: u32,
    /// The [stamp](Inode::stamp) of the inode in RAM.
    stamp: u64,
    copy_stamp: u64,
    value_bytes: u32,
    tail_bytes: u32,
}

pub struct Row<T> {
    /// The inode in RAM. A stamp of 0 matches no real stamp, and so makes the next sync read the inode.
    pub inode: Inode,
    /// The [stamp](super::tree::Node::stamp) of the inode's copy underneath, or 0 if that stamp is not known.
    pub copy_stamp: u64,
    pub value: T,
    /// The file offset and the length in bytes of the row's [tail](Table::tail).
    pub tail: (u64, usize),
}

pub struct Table<T> {
    file: File,
    /// The file offset at which the next row will be written.
    end: u64,
    /// The file offset of the latest row for each inode number.
    offsets: BTreeMap<u32, u64>,
    /// A read cache: the offset and bytes of the last read. Rows are mostly read in the order of the file.
    window: RefCell<(u64, Vec<u8>)>,
    values: PhantomData<T>,
}

impl<T: Serialize + DeserializeOwned> Table<T> {
    /// Opens the table whose rows start at the file's current position.
    pub fn open(mut file: File) -> io::Result<Self> {
        let (mut end, length) = (file.stream_position()?, file.metadata()?.len());
        let (mut reader, mut offsets) = (BufReader::new(&file), BTreeMap::new());
        while end < length {
            let mut header = RowHeader::new_zeroed();
            reader.read_exact(header.as_mut_bytes())?;
            offsets.insert(header.number, end);
            let rest = u64::from(header.value_bytes) + u64::from(header.tail_bytes);
            reader.seek_relative(rest as i64)?;
            end += size_of::<RowHeader>() as u64 + rest;
        }
        file.seek(SeekFrom::Start(end))?;
        Ok(Self {
            file,
            end,
            offsets,
            window: RefCell::default(),
            values: PhantomData,
        })
    }

    pub fn has(&self, number: u32) -> bool {
        self.offsets.contains_key(&number)
    }

    pub fn get(&self, number: u32) -> anyhow::Result<Option<Row<T>>> {
        self.offsets
            .get(&number)
            .map(|&offset| self.read(offset))
            .transpose()
    }

    /// All rows, in the order of their inode numbers.
    pub fn rows(&self) -> impl Iterator<Item = anyhow::Result<Row<T>>> {
        self.offsets.values().map(|&offset| self.read(offset))
    }

    /// Reads a row's tail.
    pub fn tail(&self, row: &Row<T>) -> io::Result<Vec<u8>> {
        self.bytes_at(row.tail.0, row.tail.1)
    }

    /// Reads `length` bytes at `offset` in the table's file.
    pub fn bytes_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let read = |length| {
            let mut bytes = vec![0; length];
            self.file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        if length > WINDOW_BYTES {
            return read(length);
        }
        let (start, window) = &mut *self.window.borrow_mut();
        if offset < *start || offset + length as u64 > *start + window.len() as u64 {
            *window = read((self.end.saturating_sub(offset) as usize).clamp(length, WINDOW_BYTES))?;
            *start = offset;
        }
        Ok(window[(offset - *start) as usize..][..length].to_vec())
    }

    /// Appends a row, which replaces any earlier row with the same inode number.
    pub fn put(
        &mut self,
        inode: Inode,
        copy_stamp: u64,
        value: &T,
        tail: &[u8],
    ) -> anyhow::Result<()> {
        let value = postcard::to_allocvec(value)?;
        let header = RowHeader {
            number: inode.number,
            generation: inode.generation,
            stamp: inode.stamp,
            copy_stamp,
            value_bytes: value.len().try_into()?,
            tail_bytes: tail.len().try_into().context("a file is too large")?,
        };
        let mut bytes = [header.as_bytes(), &value].concat();
        let (short, long) = tail.split_at(tail.len().min(SHORT_TAIL_BYTES));
        bytes.extend(short);
        (self
            .file
            .write_all(&bytes)
            .and_then(|()| self.file.write_all(long)))
        .context("cannot write to the runtime directory")?;
        self.offsets.insert(inode.number, self.end);
        self.end += (bytes.len() + long.len()) as u64;
        Ok(())
    }

    /// Overwrites both stamps in the row of inode `number`. Panics if there is no such row.
    pub fn set_stamps(&self, number: u32, stamp: u64, copy_stamp: u64) -> io::Result<()> {
        let offset = self.offsets[&number] + offset_of!(RowHeader, stamp) as u64;
        self.window.borrow_mut().1.clear();
        self.file
            .write_all_at([stamp, copy_stamp].as_bytes(), offset)
    }

    fn read(&self, offset: u64) -> anyhow::Result<Row<T>> {
        let header = self.bytes_at(offset, size_of::<RowHeader>())?;
        let header = RowHeader::read_from_bytes(&header)
            .ok()
            .context("a row is truncated")?;
        let value_offset = offset + size_of::<RowHeader>() as u64;
        let value = self.bytes_at(value_offset, header.value_bytes as usize)?;
        Ok(Row {
            inode: Inode {
                number: header.number,
                generation: header.generation,
                stamp: header.stamp,
            },
            copy_stamp: header.copy_stamp,
            value: postcard::from_bytes(&value)?,
            tail: (
                value_offset + value.len() as u64,
                header.tail_bytes as usize,
            ),
        })
    }
}
