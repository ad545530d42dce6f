//! `denseram compare`. Devices are made only in a throwaway guest.

mod bench_support;

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use bench_support::*;
use rustix::process::{Pid, Signal};
use serde_json::Value;

const NOBODY: u32 = 65534;

fn names(rows: &Value) -> Vec<&str> {
    let rows = rows.as_array().into_iter().flatten();
    rows.map(|row| row["name"].as_str().unwrap()).collect()
}

/// Runs without root, from a copy that any user can reach.
fn unprivileged(home: &Path, arguments: &str) -> std::process::Command {
    let (program, disk) = (home.join("denseram"), home.join("disk"));
    std::os::unix::fs::symlink(PROGRAM, &program).unwrap();
    std::fs::create_dir(&disk).unwrap();
    let mut command = command(&program, &disk, arguments);
    command.env("TMPDIR", &disk);
    if rustix::process::geteuid().is_root() {
        std::fs::remove_file(&program).unwrap();
        // A child does the copying, so that no other test's fork inherits the file open to write.
        let mut copy = std::process::Command::new("cp");
        assert!(copy.arg(PROGRAM).arg(&program).status().unwrap().success());
        for path in [home, &disk] {
            std::os::unix::fs::chown(path, Some(NOBODY), None).unwrap();
        }
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

#[test]
fn rows_that_cannot_run_are_skipped_with_the_reason() {
    let home = tempfile::tempdir().unwrap();
    let arguments = "compare . /proc -s 4::100 -n 1 -x 2 --min-time 0 --format json";
    let outcome = run(unprivileged(home.path(), arguments), "").succeeded();
    let results = outcome.json();
    assert_eq!(names(&results["runs"]), [".", "tmpfs"]);
    assert_eq!(names(&results["skipped"]), ["/proc", "denseram"]);
    let tmpfs = &results["runs"][1];
    assert_eq!(tmpfs["phases"].as_object().unwrap().len(), 12);
    assert_eq!(
        tmpfs["phases"]["seeks"]["repeat_rates"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_empty(&home.path().join("disk"));

    let table = report(&outcome.stdout, "text").succeeded().stdout;
    for expected in [
        "  ratio",
        "  spread",
        "RAM held",
        "Char write†",
        "denseram was skipped: making",
        "denseram was not measured, and would gain less than that.",
    ] {
        assert!(table.contains(expected), "{expected} is not in {table}");
    }
}

#[test]
fn an_interrupted_comparison_reports_and_fails() {
    let home = tempfile::tempdir().unwrap();
    let mut command = unprivileged(home.path(), "compare -s 1 -n 0 -f -x 1000 --min-time 0");
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut progress = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap() == "Measuring disk (2 of 1000)"));
    rustix::process::kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let outcome = Outcome::from(child.wait_with_output().unwrap()).failed(1, "interrupted");
    assert!(outcome.stdout.contains("\ntmpfs "), "{}", outcome.stdout);
    assert_empty(&home.path().join("disk"));
}

#[test]
fn a_mistyped_directory_is_refused_at_once() {
    denseram(Path::new("/"), "compare /no/such/place").failed(1, "/no/such/place");
}

#[test]
fn all_four_rows_run_in_a_guest_and_leave_nothing_behind() {
    if installed("qemu-system-x86_64")
        .and(installed("mkfs.ext4"))
        .is_none()
    {
        return;
    }
    let script = r#"
        set -e
        modprobe -a loop crc32c_generic ext4 ublk_drv zram
        echo 8M >/sys/block/zram0/disksize
        echo "someone's swap" >/dev/zram0
        mkdir /disk && cd /disk
        state() { ls /sys/block /tmp /disk; cat /proc/mounts; md5sum /dev/zram0; pidof denseram || true; }
        before=$(state)
        denseram compare --zram -s 16::64 -n 0 -f -x 1 --min-time 0 --format json 2>/run/log || cat /run/log
        [ "$before" = "$(state)" ] || { echo "$before"; state; exit 1; }"#;
    let work = disk_directory();
    std::fs::write(work.path().join("script"), script).unwrap();
    let tool = Path::new(env!("CARGO_MANIFEST_DIR")).join("tools/run-in-guest");
    let mut guest = command(
        tool,
        work.path(),
        "--memory 384 --timeout 240 --with mkfs.ext4 --with",
    );
    guest.args([PROGRAM, "script"]);
    let outcome = run(guest, "");
    assert_eq!(
        outcome.status,
        Some(0),
        "{}{}",
        outcome.stdout,
        outcome.stderr
    );
    let results: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stdout);
    assert_eq!(
        names(&results["runs"]),
        ["disk", "denseram", "zram", "tmpfs"],
        "{results}"
    );
    let held_mib = |row: usize| results["runs"][row]["memory_bytes"].as_f64().unwrap() / 1048576.0;
    assert!(
        held_mib(1) > 4.0,
        "no compressor passes 4:1 on mixed data: {results}"
    );
    assert!((4.0..12.0).contains(&held_mib(2)), "{results}");
    assert_eq!(held_mib(3), 16.0);
}
