//! Names a device's processes, and hides its helper processes from the two things that kill the keeper and the
//! worker together: `pkill denseram`, and a kill of their cgroup.

use std::ffi::CStr;

use denseram_linux::{cgroup, title};

/// The `argv[0]` of a device's processes. At shutdown, systemd spares processes whose name starts with `@`.
pub const PROGRAM: &str = "@denseram";

/// True if a process whose `argv[0]` is `program` belongs to a device.
pub fn is_daemon(program: &str) -> bool {
    program.starts_with("@dense")
}

/// The prefix of the name of a cgroup that is created for a device.
pub const CGROUP_PREFIX: &str = "denseram-";

/// Renames this process to `name`, which must not contain "denseram". The new command line starts with `@`,
/// which tells systemd not to kill the process at shutdown.
pub fn rename(name: &CStr, device: &str) {
    let command_line = [b"@", name.to_bytes_with_nul(), device.as_bytes()].concat();
    let _ = title::set(name, &command_line);
}

/// Moves this process to the root cgroup, if its present cgroup was created for a device. Any other cgroup
/// belongs to a supervisor or to the device's creator, and the process stays in it.
pub fn leave_own_cgroup() {
    let path = cgroup::path_of("self").unwrap_or_default();
    let name = path.rsplit('/').next().unwrap_or_default();
    if name.starts_with(CGROUP_PREFIX) && !name.ends_with(".service") {
        let _ = cgroup::join_root();
    }
}
