//! Creations that succeed, fail midway or are interrupted.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::installed::require_program;
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{NOBODY, require_root_fuse_and_loop};
use crate::support::sandbox::{MIB, Sandbox, assert_nothing_is_left, eventually, fail};

/// The arguments of a `create` that goes through every step: it makes a mount point and its parent, a backing
/// file and a file system.
fn every_step(name: &str) -> Vec<&str> {
    let flags = "--size 64M --mount new/mnt --backing flash";
    ["create", name]
        .into_iter()
        .chain(flags.split(' '))
        .collect()
}

#[track_caller]
fn assert_every_step_is_undone(sandbox: &Sandbox, name: &str) {
    assert_nothing_is_left(sandbox, name);
    for made in ["new", "flash"] {
        assert!(!fs::exists(sandbox.path(made)).unwrap(), "{made} is left");
    }
}

/// Installs `script` as `mkfs.ext4`, and returns a `PATH` that finds the script first.
fn stand_in_for_mkfs(sandbox: &Sandbox, script: &str) -> String {
    // A shell writes the script. If this process opened the file for writing, another test's fork could
    // inherit the descriptor, and running the script would fail with ETXTBSY.
    let install = "mkdir bin && printf '#!/bin/sh\n%s\n' \"$0\" >bin/mkfs.ext4 && chmod +x bin/*";
    succeed(&mut sandbox.program("sh", &["-c", install, script]));
    format!("{}:{}", sandbox.path("bin"), std::env::var("PATH").unwrap())
}

#[test]
fn a_bare_device_works_at_once_and_is_not_removed_while_open_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = sandbox.create("bare", &["--size", "8388609"]);
    let disk = File::options().read(true).write(true).open(&device.address);
    let disk = disk.unwrap();
    assert!(disk.metadata().unwrap().file_type().is_block_device());
    let size = 8 * MIB + rustix::param::page_size() as u64;
    disk.write_all_at(b"end", size - 3).unwrap();
    assert!(disk.write_all_at(b"beyond", size).is_err());
    disk.sync_all().unwrap();
    let status = device.status();
    assert_eq!(status["size_bytes"], size);
    assert_eq!(status["usage"], "bare");
    assert_eq!(status["device"], device.address);
    assert!(device.figure("data_bytes") > 0);

    sandbox.refuse(&["remove", "bare"], 1, "is open in process");
    drop(disk);
    device.run("remove", &[]);
    assert_nothing_is_left(&sandbox, "bare");
    sandbox.refuse(&["remove", "bare"], 1, "there is no device named bare");
}

#[test]
fn a_mount_copies_its_directorys_owner_and_mode_and_uncovers_the_old_files_on_removal_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let (directory, file) = (sandbox.path("my dir"), sandbox.path("my dir/file"));
    fs::create_dir(&directory).unwrap();
    fs::write(&file, "covered").unwrap();
    chown(&directory, Some(NOBODY), Some(NOBODY)).unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o1770)).unwrap();

    let device = sandbox.create("mounted", &["--size", "64M", "--mount", "my dir"]);
    let top = fs::metadata(&directory).unwrap();
    assert_eq!(top.dev(), fs::metadata(&device.address).unwrap().rdev());
    assert_eq!((top.uid(), top.mode() & 0o7777), (NOBODY, 0o1770));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    assert_eq!(device.status()["mount_point"], directory);
    let second = ["create", "second", "--size", "8M", "--mount", &directory];
    sandbox.refuse(&second, 1, "already mounted");

    fs::write(&file, vec![1; 16 << 20]).unwrap();
    let open = File::open(&file).unwrap();
    open.sync_all().unwrap();
    assert!(device.figure("data_bytes") >= 16 * MIB);
    sandbox.refuse(&["remove", "mounted"], 1, "is busy");
    drop(open);
    fs::remove_file(&file).unwrap();
    eventually("deleting freed the data", || {
        device.figure("data_bytes") < 8 * MIB
    });

    device.run("remove", &[]);
    assert_nothing_is_left(&sandbox, "mounted");
    assert_eq!(fs::read_to_string(&file).unwrap(), "covered");
}

#[test]
fn a_failure_at_the_last_step_leaves_nothing_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let path = stand_in_for_mkfs(&sandbox, "echo out of luck >&2; exit 1");
    let mut create = sandbox.command(&every_step("failed"));
    fail(create.env("PATH", path), 1, "mkfs.ext4 failed: out of luck");
    assert_every_step_is_undone(&sandbox, "failed");
}

#[test]
fn a_signal_at_the_last_step_leaves_nothing_as_root() {
    require_root_fuse_and_loop();
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        let sandbox = Sandbox::new();
        let script = "touch begun; until [ -e go ]; do sleep 0.01; done
            PATH=${PATH#*:}:/usr/sbin exec mkfs.ext4 \"$@\"";
        let mut create = sandbox.command(&every_step("late"));
        create.env("PATH", stand_in_for_mkfs(&sandbox, script));
        create.stdout(Stdio::piped()).stderr(Stdio::piped());
        let create = create.process_group(0).spawn().unwrap();
        eventually("mkfs began", || fs::exists(sandbox.path("begun")).unwrap());
        kill_process_group(Pid::from_child(&create), signal).unwrap();
        fs::write(sandbox.path("go"), "").unwrap();

        let output = create.wait_with_output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(
            signal == Signal::KILL || said.contains("interrupted"),
            "{said}"
        );
        assert_every_step_is_undone(&sandbox, "late");
    }
}

#[test]
fn a_signal_at_any_moment_leaves_a_whole_device_or_nothing_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let remove = || {
        fs::write(sandbox.path("new/mnt/file"), "works").unwrap();
        sandbox.run(&["remove", "anytime"]);
        // `remove` keeps the backing file, because the file holds the write budget's ledger.
        fs::remove_file(sandbox.path("flash")).unwrap();
    };
    let began = Instant::now();
    sandbox.run(&every_step("anytime"));
    let whole = began.elapsed();
    remove();
    for moment in 0..20 {
        let mut create = sandbox.command(&every_step("anytime"));
        create.stdout(Stdio::piped()).stderr(Stdio::piped());
        let create = create.process_group(0).spawn().unwrap();
        std::thread::sleep(whole * moment * moment / 300);
        let signal = [Signal::INT, Signal::TERM][moment as usize % 2];
        kill_process_group(Pid::from_child(&create), signal).unwrap();
        let output = create.wait_with_output().unwrap();
        assert_eq!(output.status.success(), !output.stdout.is_empty());
        if output.status.success() {
            remove();
        }
        assert_every_step_is_undone(&sandbox, "anytime");
    }
}

#[test]
fn a_signal_between_the_lock_and_the_fork_leaves_nothing() {
    require_program("strace");
    let sandbox = Sandbox::new();
    for call in ["flock", "socketpair"] {
        let inject = format!("--inject={call}:signal=TERM:when=1");
        let mut create = sandbox.program("strace", &["-o", "/dev/null", &inject, PROGRAM]);
        create.args(["create", "early", "--size", "8M", "--nbd", "early.sock"]);
        fail(&mut create, 1, "interrupted; nothing was created");
        assert_nothing_is_left(&sandbox, "early");
    }
}
