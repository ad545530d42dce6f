//! Creates, runs, recovers and removes a device.
//!
//! [`daemon`] is what runs inside a device: its keeper and its worker. All other modules are what commands do to a
//! device from outside.

pub mod amount;
mod backing;
mod cgroup;
mod checks;
mod client;
mod command_lock;
mod create;
pub mod daemon;
mod dead_route;
mod disk_swap;
pub mod file_system;
mod hand_over;
mod jobs;
mod kill;
mod late_discard;
mod launch;
mod mounted_disk;
mod persist;
mod recover;
mod recovery_unit;
mod release;
mod remove;
mod revive;
mod route;
mod set;
mod signatures;
pub mod sleep;
mod spec;
pub mod stable_name;
mod status;
mod swap_area;
mod swap_by_hand;
mod swap_share;
mod sysctls;

pub use checks::{
    check_address, check_any_limit, check_backing_size, check_size, is_roomy_swap_limit,
    parse_duration, parse_interval, parse_pass_through, parse_sector_size, parse_size,
};
pub use client::{mounted_on, names, usage};
pub use command_lock::{ensure_served, wait_until_gone};
pub use create::create;
pub use denseram_block::ublk::check_io_uring;
pub use denseram_dirsync::{Incomplete, JOURNAL_DIRECTORY};
pub use denseram_swap::probe::check as check_probe;
pub use file_system::options::{check_mkfs_options, check_mount_options};
pub use file_system::unmount_passed;
pub use jobs::{check, compact, write_back};
pub use persist::{count_unsynced, kept_names, sync};
pub use recover::recover;
pub use release::Force;
pub use remove::{end, remove, remove_once_unmounted, remove_once_unused};
pub use revive::{orphaned_regions, revive};
pub use route::{check_fuse, check_nbd_device, check_ublk};
pub use set::{check_resize, remount, set, upgrade};
pub use spec::{
    Attach, Backing, DEFAULT_MOUNT_SIZE, DEFAULT_PRIORITY, DEFAULT_SECTOR_BYTES,
    DEFAULT_SYNC_INTERVAL, FileSystemSpec, GROWTH_FACTOR, Spec, default_swap_size,
};
pub use status::{status, status_while_dead};

pub use disk_swap::other_swap;
pub use swap_share::uncompressed_swap_in;

pub use crate::daemon::protocol::{Changes, CheckReport};
pub use crate::daemon::record::Usage;
pub use crate::daemon::registry::{lock_names, names as recorded_names, parse_name};
pub use crate::daemon::status::{PersistStatus, SpaceStatus, Status, TIERS, TierStatus};
