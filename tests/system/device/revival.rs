//! A device's data outlives its processes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::support::clients::{assert_holds, fill, require_nbd_clients, text, tool};
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{MountPoint, require_root_fuse_and_loop};
use crate::support::sandbox::{
    Device, MIB, Sandbox, assert_nothing_is_left, eventually, has_segment,
};

const BOTH: [&str; 2] = ["keeper_pid", "worker_pid"];

fn keep<'a>(sandbox: &'a Sandbox, name: &str) -> Device<'a> {
    fs::create_dir_all(sandbox.path("kept")).unwrap();
    sandbox.create(name, &["--size=64M", "--mount=kept", "--persist"])
}

fn wait_for_standby(device: &Device) {
    eventually("there is a standby", || {
        let name = fs::read_to_string(format!("/proc/{}/comm", device.figure("standby_pid")));
        name.is_ok_and(|name| name == "dense-standby\n")
    });
}

#[test]
fn the_standby_takes_over_from_any_two_dead_processes() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("outlived", &["--size", "8M"]);
    let data = fill(&device, &text(MIB));
    let pairs = [
        BOTH,
        BOTH,
        ["keeper_pid", "standby_pid"],
        ["worker_pid", "standby_pid"],
        BOTH,
    ];
    for pair in pairs {
        wait_for_standby(&device);
        let before = pair.map(|field| device.figure(field));
        device.kill_together(&pair);
        eventually("both were replaced", || {
            (pair.iter().zip(before)).all(|(field, pid)| device.figure(field) != pid)
        });
        assert_holds(&device, &data);
    }
    wait_for_standby(&device);
    let title =
        |field| fs::read_to_string(format!("/proc/{}/cmdline", device.figure(field))).unwrap();
    assert!(
        BOTH.iter()
            .all(|field| title(field).starts_with("@denseram\0keep"))
    );
    assert!(!title("standby_pid").contains("denseram"));
    let region = device.region();
    device.run("remove", &[]);
    eventually("the region is freed", || !has_segment(&region));
    assert_nothing_is_left(&sandbox, "outlived");
}

#[test]
fn every_verb_that_changes_a_dead_device_serves_it_again() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let (socket, flash) = (sandbox.path("dead.sock"), ["--size=8M", "--backing=flash"]);
    let device = sandbox.export("dead", &flash);
    fs::set_permissions(&socket, fs::Permissions::from_mode(0o660)).unwrap();
    let data = fill(&device, &text(MIB));
    for verb in [
        &["writeback", "--all"][..],
        &["recover"],
        &["set", "--algorithm=lz4"],
        &["compact"],
        &["check"],
        &["upgrade"],
        &["create", "--size=8M", "--nbd", &socket],
    ] {
        wait_for_standby(&device);
        device.kill_all();
        sandbox.refuse(&["status", "dead"], 1, "its data waits in RAM");
        device.run(verb[0], &verb[1..]);
        assert_holds(&device, &data);
        assert_eq!(fs::metadata(&socket).unwrap().mode() & 0o777, 0o660);
    }
    device.kill_all();
    sandbox.refuse(
        &["create", "dead", "--size=2M", "--nbd", &socket],
        1,
        "is taken",
    );
    assert_holds(&device, &data);
}

#[test]
fn the_name_of_a_device_whose_data_is_gone_can_be_used_again() {
    let sandbox = Sandbox::new();
    let device = sandbox.export("gone", &["--size", "8M"]);
    tool("ipcrm", &["-m", &device.region()]);
    device.kill_all();
    sandbox.refuse(&["status", "gone"], 1, "have ended, and its data with them");
    let device = sandbox.export("gone", &["--size", "2M"]);
    assert_eq!(device.figure("size_bytes"), 2 * MIB);
}

#[test]
fn a_kept_directory_goes_on_when_keeper_and_worker_die_during_a_freeze_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = keep(&sandbox, "frozen");
    let mut file = File::create(sandbox.path("kept/file")).unwrap();
    file.write_all(b"before, ").unwrap();
    tool("fsfreeze", &["--freeze", &sandbox.path("kept")]);
    device.kill_together(&BOTH);
    let writer = std::thread::spawn(move || file.write_all(b"after").unwrap());
    eventually("it was thawed", || writer.is_finished());
    device.run("remove", &[]);
    assert_eq!(
        fs::read(sandbox.path("kept/file")).unwrap(),
        b"before, after"
    );
    assert_nothing_is_left(&sandbox, "frozen");
}

#[test]
fn a_dead_kept_directory_is_synced_and_its_old_mount_accepts_nothing_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = keep(&sandbox, "synced");
    let mut file = File::create(sandbox.path("kept/file")).unwrap();
    file.write_all(b"unsynced").unwrap();
    tool("fsfreeze", &["--freeze", &sandbox.path("kept")]);
    device.kill_all();
    device.run("recover", &[]);
    assert!(file.write_all(b"lost").is_err() && device.warns("have been damaged"));
    drop(file);
    fs::write(sandbox.path("kept/other"), "later").unwrap();
    tool("sync", &["-f", &sandbox.path("kept")]);
    device.kill_all();
    device.run("remove", &[]);
    assert_eq!(fs::read(sandbox.path("kept/file")).unwrap(), b"unsynced");
    assert_eq!(fs::read(sandbox.path("kept/other")).unwrap(), b"later");
    assert_nothing_is_left(&sandbox, "synced");
}

#[test]
fn a_kept_directory_that_cannot_be_served_again_stays_until_it_can_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let flags = ["--size=64M", "--mount=kept", "--persist", "--backing=flash"];
    fs::create_dir(sandbox.path("kept")).unwrap();
    let device = sandbox.create("stranded", &flags);
    fs::write(sandbox.path("kept/file"), "unsynced").unwrap();
    tool("sync", &["-f", &sandbox.path("kept")]);
    device.run("writeback", &["--all"]);
    device.kill_all();
    let [flash, aside] = ["flash", "aside"].map(|name| sandbox.path(name));
    fs::rename(&flash, &aside).unwrap();
    sandbox.refuse(
        &["remove", "stranded"],
        1,
        "is gone; put it back. Its files stay in RAM",
    );
    assert!(fs::write(sandbox.path("kept/file"), "lost").is_err());
    let log = fs::read_to_string(sandbox.path("run/stranded.log")).unwrap();
    assert!(
        log.contains("is gone; put it back; its requests fail"),
        "{log}"
    );
    fs::rename(&aside, &flash).unwrap();
    device.run("remove", &[]);
    assert_eq!(fs::read(sandbox.path("kept/file")).unwrap(), b"unsynced");
    assert_nothing_is_left(&sandbox, "stranded");
}

#[test]
fn a_damaged_file_system_syncs_what_can_be_read_and_drops_no_copy_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = keep(&sandbox, "damaged");
    let script = format!(
        "set -e; mkdir kept/folder; for file in unreadable unlinked folder/inner changed later; do
            echo old >kept/$file; done
        {0} sync damaged; exec 3>run/damaged.command; flock 3; umount kept
        for request in 'clri unreadable' 'clri folder' 'unlink unlinked'; do debugfs -w -R \"$request\" {1}; done
        mount {1} kept; exec 3>&-; echo new >kept/changed; {0} sync damaged
        {0} status damaged | grep -q 'have been damaged'
        rm kept/changed; echo new >kept/later; {0} remove damaged
        cd kept; grep -r . | sort",
        PROGRAM,
        device.address
    );
    let found = succeed(&mut sandbox.program("sh", &["-c", &script]));
    let kept = Vec::from_iter(found.lines().filter(|line| !line.starts_with("changed.")));
    assert_eq!(
        kept,
        [
            "folder/inner:old",
            "later:new",
            "unlinked.denseram-lost:old",
            "unreadable:old"
        ]
    );
}

#[test]
fn a_file_that_was_garbled_by_a_kill_does_not_cost_its_copy_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = keep(&sandbox, "garbled");
    let run = |script| succeed(&mut sandbox.program("sh", &["-ec", script]));
    run("seq 50000 >kept/db");
    device.run("sync", &[]);
    // ext4 reuses the old file's blocks before it has written that file's inode.
    run(
        "echo more >>kept/db; sync -f kept; seq 2 50001 >kept/new; mv kept/new kept/db
         dd if=/dev/urandom of=kept/other bs=64k count=8 oflag=direct",
    );
    device.kill_all();
    device.run("remove", &[]);
    let found = run(
        "seq 50000 >old; cd kept; for file in db*; do cmp -s -n 288894 $file ../old && echo kept; done; ls",
    );
    assert!(found.starts_with("kept"), "{found}");
}

#[test]
fn a_remount_that_fails_hides_the_directory_underneath_until_it_is_finished_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = keep(&sandbox, "remounted");
    let run = |script| succeed(&mut sandbox.program("sh", &["-ec", script]));
    run("mkdir kept/part bin; echo inner >kept/part/file; sync -f kept; mount --mkdir --bind kept/part bound
         printf '#!/bin/sh\\nexit 8' >bin/e2fsck; chmod +x bin/e2fsck");
    let bound = MountPoint(sandbox.path("bound"));
    device.kill_all();
    let mut broken = sandbox.command(&["recover", "remounted"]);
    let said = broken.env("PATH", sandbox.path("bin")).output().unwrap();
    assert!(String::from_utf8_lossy(&said.stderr).contains("e2fsck cannot mend"));
    eventually("the keeper has had it mounted", || {
        fs::write(sandbox.path("kept/file"), "kept").is_ok()
    });
    eventually("the bind mount is back", || {
        fs::read(sandbox.path("bound/file")).is_ok_and(|it| it == b"inner\n")
    });
    drop(bound);
    device.run("remove", &[]);
    assert_eq!(run("ls kept; cat kept/file"), "file\npart\nkept");
}
