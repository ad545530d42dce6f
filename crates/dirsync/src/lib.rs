//! Syncs a directory tree from an ext4 file system in RAM to the directory underneath it, all or nothing.
//!
//! [`load`] fills the file system in RAM, and [`sync`] writes its changes back. A sync compares three things:
//! RAM, the index of the last sync, and what is underneath now. It never destroys bytes that it did not
//! write, and never drops the only good copy. `docs/internals/design.md` has the design.
//!
//! The caller must make sure that only one process at a time works on a directory.
//!
//! # Words
//!
//! - **underneath**, **the disk**: the directory on real storage, which the mount of the RAM file system
//!   hides.
//! - **top**: the root directory of either tree.
//! - **copy**: the file or directory underneath that corresponds to an inode in RAM.
//! - **link**: one name of an inode, given as a parent directory and a file name.
//! - **index**: a file that describes every inode as it was at the last sync.
//! - **row**, **tail**: one inode's entry in a table such as the index, and the long part of that entry. A
//!   file's tail holds the hashes of its blocks.
//! - **stamp**: a hash of an inode's ctime, which shows cheaply whether the inode has changed.
//! - **audit**: the check whether another program has changed any copy since the last sync.
//! - **capture**: a changed inode in RAM, as the current sync has read it.
//! - **journal**: a log of steps in `.denseram-sync` underneath, from which an interrupted sync is finished
//!   or undone.
//! - **slot**: a temporary name in `.denseram-sync`. New, moved and deleted entries wait in slots.
//! - **patch**: a change to bytes that a copy already has. It cannot be undone, so it waits for the commit.
//! - **passed**: a pass-through path. It stays underneath, and RAM has only a mount point for it.
//!
//! An inode number always means the inode in RAM, unless a comment says otherwise. A variable named `now` is
//! a snapshot of the inodes in RAM, and one named `found` is an `O_PATH` descriptor.
//!
//! # Where to start reading
//!
//! `sync.rs` runs the phases in order: `audit.rs`, `staging.rs`, `plan/`, and the commit in `journal.rs`.
//! `steps.rs` has what each step of the journal does.

mod audit;
mod contents;
mod damage;
mod format_1;
mod freeze;
mod history;
mod index;
mod inode;
mod journal;
mod kept;
mod leases;
mod listing;
mod load;
mod plan;
mod ram;
mod room;
mod run;
mod staging;
mod start;
mod steps;
mod survey;
mod sync;
mod table;
pub mod thaw;
mod tree;
mod underneath;
mod users;
mod write_queue;

pub use self::damage::note as note_damage;
pub use self::history::History;
pub use self::kept::Kept;
pub use self::ram::{Ram, Unsynced};
pub use self::run::{
    Incomplete, RamDevice, count_unsynced, damage_warning, open_underneath, sync, tidy,
};
pub use self::start::{bytes_to_load, check, load};
pub use self::tree::JOURNAL_DIRECTORY;
