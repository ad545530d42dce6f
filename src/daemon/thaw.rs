//! The process that stands by while a sync has a file system frozen. The kernel would leave its
//! writers waiting if the sync were killed or stopped.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::stdio::{stderr, stdin, stdout};

use super::apart;
use super::record::SHUTDOWN_SIGNAL;
use crate::sys::{cgroup, ext4, process};

pub const LONGEST_FREEZE: Duration = Duration::from_secs(30);

/// Standard input and error are pipes from and to the sync, and standard output is in the file system.
pub fn watch() -> anyhow::Result<()> {
    process::ignore_signals(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, SHUTDOWN_SIGNAL]);
    apart::rename(c"dense-thaw", "");
    let _ = cgroup::join_root();
    // The OOM killer may end the sync.
    let _ = process::set_oom_score(-1000);
    // The sync freezes nothing before this.
    rustix::io::write(stderr(), b"\n")?;
    let limit = Timespec::try_from(LONGEST_FREEZE)?;
    loop {
        let sync = &mut [PollFd::from_borrowed_fd(stdin(), PollFlags::IN)];
        let has_ended = poll(sync, Some(&limit)).is_ok_and(|ready| ready > 0);
        let _ = ext4::thaw(stdout());
        if has_ended {
            return Ok(());
        }
    }
}
