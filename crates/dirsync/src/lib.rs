//! Syncs a directory tree from an ext4 file system in RAM to the directory underneath it, all or nothing.
//!
//! [`load`] fills the file system in RAM, and [`sync`] writes its changes back. A sync compares three ways: RAM,
//! the index of the last sync, and what is underneath now. It never destroys bytes that it did not write, and
//! never drops the only good copy. `docs/internals/design.md` has the design.
//!
//! The caller must make sure that only one process at a time works on a directory.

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
mod listing;
mod load;
mod plan;
mod ram;
mod room;
mod run;
mod staging;
mod start;
mod steps;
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
pub use self::start::{check, load};
