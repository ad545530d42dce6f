//! A watchdog process that thaws a file system which a sync has frozen. Without it, a sync that was killed or
//! stopped would leave all writers waiting for ever.

use std::time::Duration;

use denseram_linux::{cgroup, ext4, process};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::stdio::{stderr, stdin, stdout};

/// How long the watchdog lets a sync run before it thaws the file system anyway.
pub const LONGEST_FREEZE: Duration = Duration::from_secs(30);

/// Runs until the sync ends. Standard input is a pipe from the sync, and standard error is a pipe
/// to the sync. Standard output is a descriptor in the file system to thaw.
pub fn watch() -> anyhow::Result<()> {
    process::ignore_signals(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]);
    let _ = cgroup::join_root();
    // The OOM killer may end the sync, and this process must survive that.
    let _ = process::set_oom_score(-1000);
    // Report that we are ready. The sync freezes nothing until it has read this line.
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
