//! Changing and watching a live device.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::clients::{assert_holds, fill, libnbd, require_nbd_clients, text, tool};
use crate::support::installed::mixed_image;
use crate::support::noise::noise;
use crate::support::sandbox::{Device, MIB, Sandbox, eventually};

#[test]
fn set_changes_everything_asked_or_nothing() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "64M", "--limit", "16M"]);
    let write = "
import os
try:
    h.pwrite(os.urandom(24 << 20), 0)
    print('stored')
except nbd.Error as error:
    print(error.errno)";
    let settings = || {
        let status = device.status();
        json!([status["limit_bytes"], status["algorithm"]])
    };
    assert_eq!(libnbd(&device, write), "ENOSPC");
    assert!(device.warns("writes were refused"));
    device.run("set", &["--limit", "48M", "--algorithm", "zstd"]);
    assert_eq!(libnbd(&device, write), "stored");

    for (flag, value, message) in [
        ("--limit", "16M", "more than that limit"),
        ("--limit", "1M", "leaves no room for data"),
        ("--write-budget", "1G", "no backing store"),
    ] {
        let set = ["set", "disk", "--algorithm", "lz4", flag, value];
        sandbox.refuse(&set, 1, message);
    }
    sandbox.refuse(&["writeback", "disk"], 1, "no backing store");
    device.kill("worker_pid");
    assert_eq!(settings(), json!([48 * MIB, "zstd:3"]));
    device.run("set", &["--limit", "none", "--algorithm", "lzo-rle"]);
    assert_eq!(settings(), json!([null, "lz4"]));
}

#[test]
fn compact_packs_old_pages_after_a_change_to_auto_and_status_shows_the_tiers() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "64M", "--algorithm", "lz4"]);
    let (log, same) = (text(12 * MIB), vec![7; MIB as usize]);
    let copy = &log[..2 * MIB as usize];
    let data = fill(&device, &[&log, copy, &same, &noise(3 * MIB)].concat());
    let mebibytes = |tiers: &[&str]| {
        let status = device.status();
        let pages = |tier: &&str| status["tiers"][tier]["pages"].as_u64().unwrap();
        tiers.iter().map(pages).sum::<u64>() as f64 / 256.0
    };
    assert_eq!(mebibytes(&["hot", "duplicate"]), 14.0);
    let before = device.figure("compressed_bytes") - 3 * MIB;

    device.run("set", &["--algorithm", "auto"]);
    assert_eq!(device.run("compact", &[]), "");
    let tiers = ["same", "duplicate", "hot", "raw", "flash"].map(|tier| mebibytes(&[tier]));
    assert_eq!(tiers, [1.0, 2.0, 0.0, 3.0, 0.0]);
    assert_eq!(mebibytes(&["warm", "cold"]), 12.0);
    assert_eq!(device.figure("data_bytes"), 18 * MIB);
    assert!(device.figure("compressed_bytes") - 3 * MIB < before / 2);
    let shown = device.run("status", &[]);
    let row = ["raw", "768", "3", "MiB"];
    let is_row = |line: &str| line.split_whitespace().take(4).eq(row);
    assert!(shown.lines().any(is_row), "{shown}");
    assert_holds(&device, &data);
}

#[test]
fn memory_bytes_is_what_the_kernel_counts() {
    require_nbd_clients();
    let image = mixed_image();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "1G"]);
    // The two figures are read at different moments, and maintenance may run between them, so retry.
    let agree = || {
        eventually("memory_bytes was within 10% of the kernel's count", || {
            let (ours, kernel) = (device.figure("memory_bytes"), device.kernel_bytes());
            ours.abs_diff(kernel) <= kernel / 10
        });
    };
    tool("nbdcopy", &[&image, &device.address]);
    agree();
    let full = device.figure("memory_bytes");
    libnbd(&device, "h.trim(500 << 20, 0)");
    eventually("the memory came back", || device.kernel_bytes() < full / 4);
    agree();
    assert!(device.figure("peak_memory_bytes") >= full);
}

#[test]
fn keeper_and_worker_replace_each_other() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(4 * MIB));
    for round in 1..=3 {
        let worker = device.figure("worker_pid");
        device.kill("keeper_pid");
        assert_eq!(device.figure("worker_pid"), worker);
        device.kill("worker_pid");
        assert_eq!(device.figure("restarts"), round);
        assert_holds(&device, &data);
    }
    let log = fs::read_to_string(sandbox.path("run/disk.log")).unwrap();
    assert_eq!(log.matches("disk: keeper").count(), 3, "{log}");
}

#[test]
fn an_idle_device_wakes_no_thread() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M", "--backing", "flash"]);
    fill(&device, &text(MIB));
    let switches = switch_counter(&device);
    // The intervals between aging steps keep growing, so a quiet period of 3 seconds must come.
    eventually("no thread ran for three seconds", || {
        let before = switches();
        std::thread::sleep(Duration::from_secs(3));
        switches() == before
    });
}

/// Reads the kernel's counts of context switches for every thread of the device.
fn switch_counter(device: &Device) -> impl Fn() -> Vec<String> + use<> {
    let status = device.status();
    move || {
        let threads = |pid: &Value| fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let counts: Vec<_> = threads(&status["worker_pid"])
            .chain(threads(&status["keeper_pid"]))
            .flat_map(|thread| fs::read_to_string(thread?.path().join("status")))
            .flat_map(|text| Some(text[text.find("voluntary_ctxt_switches")?..].to_string()))
            .collect();
        assert!(counts.len() > 2);
        counts
    }
}
