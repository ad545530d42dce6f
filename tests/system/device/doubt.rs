//! Commands that cannot tell whether a device is in use, and commands that run at the same time.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::clients::{assert_holds, fill, require_nbd_clients, text, tool};
use crate::support::program::PROGRAM;
use crate::support::root::require_root_fuse_and_loop;
use crate::support::sandbox::{MIB, Sandbox, assert_nothing_is_left, eventually, fail, kill};

#[test]
fn a_removal_that_meets_a_creation_leaves_a_whole_device_or_none_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    for delay in [0, 0, 2, 5, 10, 20] {
        let mut create = sandbox.command(&["create", "raced", "--size", "1G", "--mount", "mnt"]);
        let mut create = create.stdout(Stdio::null()).spawn().unwrap();
        while !fs::exists(sandbox.path("run/raced.json")).unwrap() {
            assert!(
                create
                    .try_wait()
                    .unwrap()
                    .is_none_or(|status| status.success())
            );
        }
        std::thread::sleep(Duration::from_millis(delay));
        sandbox.run(&["remove", "raced"]);
        assert!(create.wait().unwrap().success());
        assert_nothing_is_left(&sandbox, "raced");
    }
}

#[test]
fn a_live_device_whose_lock_file_was_cleaned_away_keeps_its_name() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(MIB));
    let [lock, aside] = ["run/disk.lock", "aside"].map(|name| sandbox.path(name));
    fs::rename(&lock, &aside).unwrap();
    let outcome = sandbox
        .command(&["create", "disk", "--size", "8M", "--nbd", "b.sock"])
        .output();
    fs::rename(&aside, &lock).unwrap();
    assert!(!outcome.unwrap().status.success());
    assert_holds(&device, &data);
}

#[test]
fn remove_refuses_if_it_cannot_tell_whether_a_device_is_in_use_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = sandbox.create("unseen", &["--size", "8M", "--attach", "fuse"]);
    let remove_without = |hidden: &str, message| {
        let script = format!("mount -t tmpfs none {hidden} && exec {PROGRAM} remove unseen");
        fail(
            &mut sandbox.program("unshare", &["--mount", "sh", "-c", &script]),
            1,
            message,
        );
    };
    remove_without("/dev", "cannot tell whether unseen is in use");
    for hidden in ["/sys", "/sys/block", "/sys/dev/block"] {
        remove_without(hidden, "mount /sys");
    }

    // A descriptor that is in transit on a socket is in no process's table, like one that another container
    // holds.
    let (sender, receiver) = std::os::unix::net::UnixStream::pair().unwrap();
    send_descriptor(&sender, File::open(&device.address).unwrap());
    sandbox.refuse(&["remove", "unseen"], 1, "is still open");
    drop((sender, receiver));
    fs::write(&device.address, text(MIB)).unwrap();
    assert_eq!(device.figure("data_bytes"), MIB);
    device.run("remove", &[]);
    assert_nothing_is_left(&sandbox, "unseen");
}

fn send_descriptor(socket: &std::os::unix::net::UnixStream, file: File) {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
    let mut room = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut enclosed, files) = (
        SendAncillaryBuffer::new(&mut room),
        [std::os::fd::AsFd::as_fd(&file)],
    );
    assert!(enclosed.push(SendAncillaryMessage::ScmRights(&files)));
    sendmsg(
        socket,
        &[std::io::IoSlice::new(b"x")],
        &mut enclosed,
        SendFlags::empty(),
    )
    .unwrap();
}

#[test]
fn a_removal_at_shutdown_waits_for_the_mount_to_go_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = sandbox.create("unused", &["--size", "8M", "--mount", "mnt"]);
    // Only a device in a systemd scope acts on SIGPWR. The signal must never kill a device.
    for process in ["keeper_pid", "worker_pid"] {
        kill(device.figure(process), Signal::POWER);
    }
    let mut removal = sandbox
        .command(&["remove", "--once-unused", "unused"])
        .spawn()
        .unwrap();
    std::thread::sleep(Duration::from_millis(600));
    assert_eq!(device.figure("restarts"), 0);
    tool("umount", &[&sandbox.path("mnt")]);
    eventually("the removal ended", || {
        removal.try_wait().unwrap().is_some()
    });
    assert_nothing_is_left(&sandbox, "unused");
}
