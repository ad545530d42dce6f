//! `denseram compare` as root, where it creates a denseram device and a zram device.

use std::process::Command;

use serde_json::Value;

use crate::support::installed::require_program;
use crate::support::program::{PROGRAM, succeed};

#[test]
fn all_four_rows_run_and_leave_nothing_behind() {
    require_program("qemu-system-x86_64");
    require_program("mkfs.ext4");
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
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    let mut guest = Command::new("tools/vm/run-in-guest");
    guest.args(["--memory", "384", "--timeout", "240"]);
    guest.args(["--with", "mkfs.ext4", "--with", PROGRAM]);
    let output = succeed(guest.arg(file.path()));
    let results: Value = serde_json::from_str(&output).expect(&output);
    let runs = results["runs"].as_array().unwrap();
    let names = Vec::from_iter(runs.iter().map(|run| &run["name"]));
    assert_eq!(names, ["disk", "denseram", "zram", "tmpfs"], "{results}");
    let held_mib = |row: usize| results["runs"][row]["memory_bytes"].as_f64().unwrap() / 1048576.0;
    assert!(
        held_mib(1) > 4.0,
        "no compressor passes 4:1 on mixed data: {results}"
    );
    assert!((4.0..12.0).contains(&held_mib(2)), "{results}");
    assert_eq!(held_mib(3), 16.0);
}
