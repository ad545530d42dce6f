//! Holds the entries of one directory in RAM, packed into bytes because there may be very many.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use denseram_linux::inode_table::ROOT_INODE;

use super::tree::{JOURNAL_DIRECTORY, entries_in};

/// If the user has an entry at the top with the name of the journal's directory, its copy underneath gets
/// this name instead.
pub const OWN_JOURNAL_NAME: &str = ".denseram-sync.own";

/// Each entry is 4 bytes of inode number, 1 byte with the name's length, and the name.
pub struct Listing(pub Vec<u8>);

pub struct ListingEntry<'a> {
    pub number: u32,
    pub name: &'a OsStr,
    /// The byte offset of the name in the listing.
    pub offset: usize,
}

impl Listing {
    /// Lists `directory`, whose inode number is `number`. The names are those that the entries get
    /// underneath.
    pub fn read(directory: &OwnedFd, number: u32) -> io::Result<Self> {
        let mut bytes = Vec::new();
        let is_free = |name: &str| super::tree::examine(directory, name.as_ref()).is_err();
        for entry in entries_in(directory)? {
            let (child, mut name) = entry?;
            if number == ROOT_INODE && name == JOURNAL_DIRECTORY && is_free(OWN_JOURNAL_NAME) {
                name = OWN_JOURNAL_NAME.into();
            }
            bytes.extend((child as u32).to_ne_bytes());
            bytes.push(name.len() as u8);
            bytes.extend(name.as_bytes());
        }
        Ok(Self(bytes))
    }

    pub fn entries(&self) -> impl Iterator<Item = ListingEntry<'_>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let (&[a, b, c, d, length], _) = self.0[end..].split_first_chunk()?;
            let offset = end + 5;
            end = offset + usize::from(length);
            Some(ListingEntry {
                number: u32::from_ne_bytes([a, b, c, d]),
                name: OsStr::from_bytes(&self.0[offset..end]),
                offset,
            })
        })
    }
}
