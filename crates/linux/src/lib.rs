//! Wraps Linux system calls, `/proc` and sysfs. This crate has no policy: other crates decide when to make a
//! call, and with which values.
#![allow(unsafe_code, reason = "making system calls is this crate's job")]

pub mod bench;
pub mod block;
pub mod bpf;
pub mod btf;
#[cfg(feature = "devices")]
pub mod cgroup;
pub mod counting;
pub mod epoll;
pub mod event_fd;
pub mod ext4;
pub mod files;
pub mod fstab;
pub mod holders;
pub mod inode_table;
#[cfg(feature = "devices")]
pub mod journal;
pub mod loop_device;
#[cfg(feature = "devices")]
pub mod machine;
pub mod meminfo;
pub mod memory;
#[cfg(feature = "devices")]
pub mod mounts;
pub mod namespace;
pub mod netlink;
pub mod pacing;
pub mod process;
pub mod programs;
pub mod runtime_files;
pub mod segments;
pub mod swap;
pub mod sysctl;
pub mod systemd;
pub mod title;
#[cfg(feature = "devices")]
pub mod ublk;
pub mod waker;
pub mod zones;

mod errors;
mod log;

use self::errors::checked;
pub use self::errors::{Unpoisoned, retry_briefly};
pub use self::log::{log, warn};
