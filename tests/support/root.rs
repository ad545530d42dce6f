//! For tests that need root, or that act as another user when they are run by root.

use std::path::Path;
use std::process::Command;

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

/// The id of the user `nobody` and of its group.
pub const NOBODY: u32 = 65534;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Fails the test unless root runs it. The name of a test that calls this must end in `_as_root`.
#[track_caller]
pub fn require_root() {
    assert!(
        is_root(),
        "this test needs root; run it as root, or leave out all such tests with `-- --skip as_root`"
    );
    keep_mounts_private();
}

/// Moves this test's thread, and the programs that it starts, to a mount namespace of their own. A namespace that
/// another test makes would otherwise copy this test's mounts, and keep their devices in use.
#[allow(unsafe_code)]
fn keep_mounts_private() {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }
        .expect("this test needs a mount namespace; give a container CAP_SYS_ADMIN");
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .unwrap();
}

/// Like `require_root`, for a test that also creates block devices through FUSE and the loop driver.
#[track_caller]
pub fn require_root_fuse_and_loop() {
    require_root();
    for (device, module) in [("/dev/fuse", "fuse"), ("/dev/loop-control", "loop")] {
        assert!(
            Path::new(device).exists(),
            "this test needs {device}; run `modprobe {module}`, or pass the device into the container"
        );
    }
}

/// Unmounts even after a failure, so that the sandbox can remove its device.
pub struct MountPoint(pub String);

impl Drop for MountPoint {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).output();
    }
}
