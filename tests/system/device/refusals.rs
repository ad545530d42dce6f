//! Each mistake has its own message and exit status, and creates nothing.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;

use crate::support::clients::tool;
use crate::support::program::PROGRAM;
use crate::support::root::{NOBODY, is_root, require_root, require_root_fuse_and_loop};
use crate::support::sandbox::{Sandbox, assert_nothing_is_left, fail, words};

#[test]
fn a_block_device_needs_root() {
    let sandbox = Sandbox::new();
    let program = sandbox.path("denseram");
    tool("cp", &[PROGRAM, &program]);
    let user = is_root().then_some(NOBODY);
    chown(sandbox.path(""), user, user).unwrap();
    for line in ["create --size 8M", "create --size 8M --mount mnt"] {
        let mut create = sandbox.program(&program, &words(line));
        if let Some(user) = user {
            create.uid(user).gid(user);
        }
        fail(&mut create, 1, "needs root; use sudo, or --nbd SOCKET");
    }
    assert!(!fs::exists(sandbox.path("mnt")).unwrap());
    assert_eq!(sandbox.leftovers(), [""; 0]);
}

#[test]
fn a_missing_driver_is_named_as_root() {
    require_root();
    let sandbox = Sandbox::new();
    // With an empty /dev no machine has ublk or NBD devices, so this never turns swap on.
    let script = "mount -t tmpfs none /dev && exec \"$@\"";
    let without_drivers = |line: &[&str]| {
        let mut command = sandbox.program("unshare", &["--mount", "sh", "-c", script, "sh"]);
        command.args(line);
        command
    };
    for (flags, message) in [
        (
            "--swap",
            "swap needs ublk or the NBD driver: the ublk driver is missing",
        ),
        ("--attach nbd-device", "NBD"),
        ("--swap --attach fuse", "swap on FUSE would deadlock"),
        ("--attach ublk", "CONFIG_BLK_DEV_UBLK"),
        ("--attach fuse", "the loop driver is missing"),
        ("--attach auto", "Nor does FUSE work"),
    ] {
        let mut create = without_drivers(&[PROGRAM, "create", "--size", "8M"]);
        fail(create.args(words(flags)), 1, message);
    }
    assert_eq!(sandbox.leftovers(), [""; 0]);
}

#[test]
fn an_unfit_mount_point_is_refused_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("file"), "").unwrap();
    for (directory, message) in [("file", "not a directory"), ("file/below", "cannot make")] {
        let create = ["create", "misplaced", "--size", "8M", "--mount", directory];
        sandbox.refuse(&create, 1, message);
        assert_nothing_is_left(&sandbox, "misplaced");
    }
}
