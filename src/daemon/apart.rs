//! Setting a process apart, so that what kills a device's keeper and worker misses it: a
//! `pkill denseram`, or a kill of their cgroup.

use std::ffi::CStr;

use crate::sys::{cgroup, title};

/// What the name of a device's own cgroup starts with.
pub const CGROUP_PREFIX: &str = "denseram-";

/// Gives this process a `name` that does not contain "denseram". The command line starts with an
/// `@`, which systemd spares at shutdown.
pub fn rename(name: &CStr, device: &str) {
    let command_line = [b"@", name.to_bytes_with_nul(), device.as_bytes()].concat();
    let _ = title::set(name, &command_line);
}

/// Moves this process out of a cgroup that was made for a device. It stays in any other, which is a
/// supervisor's or its creator's.
pub fn leave_own_cgroup() {
    let path = cgroup::path_of("self").unwrap_or_default();
    let name = path.rsplit('/').next().unwrap_or_default();
    if name.starts_with(CGROUP_PREFIX) && !name.ends_with(".service") {
        let _ = cgroup::join_root();
    }
}
