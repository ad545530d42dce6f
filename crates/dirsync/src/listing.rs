//! The names in a directory in RAM, packed, since there may be very many.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use denseram_linux::inode_table::ROOT_INODE;

use super::tree::{JOURNAL_DIRECTORY, entries_in};

/// Underneath, the name of a user's own file that is named like the journal's directory.
pub const OWN_JOURNAL_NAME: &str = ".denseram-sync.own";

/// For each name: its inode's number, its length in a byte, and itself.
pub struct Listing(pub Vec<u8>);

pub struct Listed<'a> {
    pub number: u32,
    pub name: &'a OsStr,
    /// Where the name starts in the listing.
    pub offset: usize,
}

impl Listing {
    /// The names are those that the copies get. `directory` is inode `number`.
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

    pub fn entries(&self) -> impl Iterator<Item = Listed<'_>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let (&[a, b, c, d, length], _) = self.0[end..].split_first_chunk()?;
            let offset = end + 5;
            end = offset + usize::from(length);
            Some(Listed {
                number: u32::from_ne_bytes([a, b, c, d]),
                name: OsStr::from_bytes(&self.0[offset..end]),
                offset,
            })
        })
    }
}
