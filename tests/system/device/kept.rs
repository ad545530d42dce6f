//! Kept directories.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::support::clients::{text, tool};
use crate::support::installed::PYTHON;
use crate::support::noise::noise;
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{MountPoint, require_root_fuse_and_loop};
use crate::support::sandbox::{Device, MIB, Sandbox, assert_nothing_is_left, eventually};

fn keep<'a>(sandbox: &'a Sandbox, name: &str, flags: &[&str]) -> Device<'a> {
    let usual = ["--size=64M", "--mount=disk/kept", "--persist"];
    sandbox.create(name, &[&usual, flags].concat())
}

/// Mounts a small ext4 on `disk`, and shows it again on `under`, where nothing covers `kept`.
fn small_disk(sandbox: &Sandbox) -> [MountPoint; 2] {
    let script = "mkfs.ext4 -q -I 256 image 32M && mount --mkdir -o loop image disk && mkdir disk/kept \
                  && mount --make-private disk && mount --mkdir --bind disk under";
    succeed(&mut sandbox.program("sh", &["-c", script]));
    ["under", "disk"].map(|name| MountPoint(sandbox.path(name)))
}

fn interrupt_syncs(name: &str, seed: &str, rounds: &str, file_system: &str) {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/kept_model.py");
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let outcomes =
        succeed(&mut sandbox.program(PYTHON, &[model, PROGRAM, name, seed, rounds, file_system]));
    assert_eq!(outcomes, "done new old");
}

#[test]
fn an_interrupted_sync_leaves_the_old_or_the_new_tree_on_ext4_as_root() {
    interrupt_syncs("modelled", "1", "30", "ext4");
}

#[test]
fn an_interrupted_sync_leaves_the_old_or_the_new_tree_on_xfs_as_root() {
    interrupt_syncs("on-xfs", "3", "30", "xfs");
}

#[test]
fn an_interrupted_sync_leaves_the_old_or_the_new_tree_on_btrfs_as_root() {
    interrupt_syncs("on-btrfs", "4", "30", "btrfs");
}

#[test]
fn an_interrupted_sync_leaves_the_old_or_the_new_tree_on_an_overlay_as_root() {
    interrupt_syncs("on-overlay", "5", "30", "overlay");
}

#[test]
#[ignore = "slow"]
fn a_thousand_interrupted_syncs_each_leave_the_old_or_the_new_tree_as_root() {
    interrupt_syncs("thorough", "2", "1000", "ext4");
}

#[test]
fn files_that_do_not_fit_or_are_open_are_refused_and_stay_as_they_are_as_root() {
    require_root_fuse_and_loop();
    let (sandbox, random) = (Sandbox::new(), noise(20 * MIB));
    let file = sandbox.path("logs/file");
    fs::create_dir(sandbox.path("logs")).unwrap();
    fs::write(&file, &random).unwrap();
    let create = ["create", "unfit", "--mount=logs", "--persist"];
    let too_large = r#"1 file of 20 MiB, do not fit; the largest: "file" (20 MiB)"#;
    for flags in [
        ["--size=16M", "--limit=none"],
        ["--size=64M", "--limit=16M"],
    ] {
        sandbox.refuse(&[&create[..], &flags].concat(), 1, too_large);
    }
    let open = File::open(&file).unwrap();
    sandbox.refuse(
        &[&create[..], &["--size=64M"]].concat(),
        1,
        "has a file open in",
    );
    drop(open);
    assert_nothing_is_left(&sandbox, "unfit");
    assert_eq!(fs::read_dir(sandbox.path("logs")).unwrap().count(), 1);
    assert!(fs::read(&file).unwrap() == random);

    fs::write(&file, text(20 * MIB)).unwrap();
    sandbox.run(&[&create[..], &["--size=64M", "--limit=16M"]].concat());
    assert!(fs::read(&file).unwrap() == text(20 * MIB));
}

#[test]
fn status_counts_what_is_unsynced_and_an_append_costs_its_tail_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let _mounts = small_disk(&sandbox);
    fs::write(sandbox.path("disk/kept/log"), text(MIB + 100)).unwrap();
    let device = keep(&sandbox, "appended", &[]);
    let figures = || {
        let status = device.status();
        json!(["unsynced_files", "unsynced_bytes", "synced_bytes"].map(|it| &status["persist"][it]))
    };
    assert_eq!(figures(), json!([0, 0, 0]));
    let log = File::options()
        .append(true)
        .open(sandbox.path("disk/kept/log"));
    log.unwrap().write_all(b"one more line\n").unwrap();
    assert_eq!(figures(), json!([1, 14, 0]));
    assert!(
        device
            .run("status", &[])
            .contains("ago; every 1h\nunsynced   14 B")
    );
    device.run("upgrade", &[]);
    device.run("sync", &[]);
    assert_eq!(figures(), json!([0, 0, 14]));
    assert!(
        fs::read(sandbox.path("under/kept/log"))
            .unwrap()
            .ends_with(b"one more line\n")
    );
    device.run("remove", &[]);
}

#[test]
fn a_directory_is_synced_at_its_interval_even_by_a_new_keeper_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let _mounts = small_disk(&sandbox);
    let device = keep(&sandbox, "timed", &["--sync-interval=1s"]);
    for contents in ["first", "second"] {
        fs::write(sandbox.path("disk/kept/file"), contents).unwrap();
        eventually("it was synced", || {
            fs::read_to_string(sandbox.path("under/kept/file")).is_ok_and(|it| it == contents)
        });
        device.kill("keeper_pid");
    }
    device.run("remove", &[]);
}

#[test]
fn a_database_and_its_journal_agree_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let _mounts = small_disk(&sandbox);
    let device = keep(&sandbox, "database", &[]);
    let writer = "
import os, sqlite3
db = sqlite3.connect('disk/kept/db')
db.executescript('pragma cache_size = 2; create table t(n, pad)')
db.executemany('insert into t values (0, randomblob(2000))', [()] * 200)
db.commit()
print(flush=True)
while not os.path.exists('stop'):
    db.execute('update t set n = n + 1')
    db.commit()";
    let mut writer = sandbox.program(PYTHON, &["-c", writer]);
    let mut writer = writer.stdout(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(writer.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let mut counts = Vec::new();
    for round in 0..12 {
        device.run("sync", &[]);
        let copy = sandbox.path(&format!("copy{round}"));
        tool("cp", &["-r", &sandbox.path("under/kept"), &copy]);
        let query = "pragma integrity_check; select count(*), count(distinct n) from t";
        counts.push(tool("sqlite3", &[&format!("{copy}/db"), query]));
    }
    fs::write(sandbox.path("stop"), "").unwrap();
    assert!(writer.wait().unwrap().success());
    assert_eq!(counts, ["ok\n200|1"; 12]);
    assert!(device.status()["persist"]["synced_bytes"].as_u64() > Some(MIB));
    device.run("remove", &[]);
}

#[test]
fn a_full_or_failing_disk_underneath_loses_nothing_unless_forced_as_root() {
    require_root_fuse_and_loop();
    let (sandbox, random) = (Sandbox::new(), noise(40 * MIB));
    let _mounts = small_disk(&sandbox);
    let [file, large] = ["file", "large"].map(|name| sandbox.path(&format!("disk/kept/{name}")));
    fs::write(&file, "old").unwrap();
    let device = keep(&sandbox, "cramped", &[]);
    fs::write(&file, "old and new").unwrap();
    fs::write(&large, &random).unwrap();
    sandbox.refuse(&["sync", "cramped"], 1, "No space left");
    assert!(device.warns("the last sync failed"));
    sandbox.refuse(&["remove", "cramped"], 1, "remove --force cramped");
    assert!(fs::read(&large).unwrap() == random);
    assert_eq!(fs::read(sandbox.path("under/kept/file")).unwrap(), b"old");

    fs::remove_file(&large).unwrap();
    device.run("sync", &[]);
    assert!(!device.warns("the last sync failed"));
    fs::write(&file, "lost").unwrap();
    tool("mount", &["-o", "remount,ro", &sandbox.path("disk")]);
    sandbox.refuse(&["remove", "cramped"], 1, "Read-only");
    device.run("remove", &["--force"]);
    assert_eq!(fs::read(&file).unwrap(), b"old and new");
}

#[test]
fn a_partition_of_its_own_can_be_kept_once_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let _mounts = small_disk(&sandbox);
    // A bind mount of the kept directory itself would be refused.
    tool("umount", &[&sandbox.path("under")]);
    let source = tool("findmnt", &["-no", "SOURCE", &sandbox.path("disk")]);
    // With a shared mount, an unmount in a copy of the mount namespace would also happen here.
    tool("mount", &["--make-shared", &sandbox.path("disk")]);
    let flags = ["--size=64M", "--mount=disk", "--persist"];
    let device = sandbox.create("partition", &flags);
    tool("mount", &[&source, &sandbox.path("under")]);
    sandbox.refuse(&[&["create"], &flags[..]].concat(), 1, "already mounted");
    for contents in ["synced", "removed"] {
        fs::write(sandbox.path("disk/kept/file"), contents).unwrap();
        assert_eq!(device.status()["persist"]["unsynced_bytes"], contents.len());
        assert_ne!(
            fs::read(sandbox.path("under/kept/file")).ok(),
            Some(contents.into())
        );
        device.run(
            if contents == "synced" {
                "sync"
            } else {
                "remove"
            },
            &[],
        );
        assert_eq!(
            fs::read(sandbox.path("under/kept/file")).unwrap(),
            contents.as_bytes()
        );
    }
    assert!(fs::exists(sandbox.path("disk/lost+found")).unwrap());
}
