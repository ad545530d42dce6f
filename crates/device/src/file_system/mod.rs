//! Makes, mounts, grows and repairs the ext4 file system of a mounted disk.

mod grow;
mod make;
mod mount;
pub mod mount_point;
pub mod options;
mod rescue;
mod space;
pub mod umount_helper;
mod unattached;

pub(crate) use self::grow::{check_growth, grow};
pub use self::make::make;
pub(crate) use self::make::{drop_lost_and_found, mkfs, repair};
pub use self::mount::unmount_passed;
pub(crate) use self::mount::{mount, unmount_parts};
pub(crate) use self::rescue::{abandon, shut_down, take_over_mounts, thaw};
pub(crate) use self::space::{space, space_warning};
pub(crate) use self::unattached::Unattached;
pub use self::unattached::known_options;
