//! Limits of memory and of descriptors, through the real program.

use std::fs;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::support::clients::{assert_holds, fill, libnbd, require_nbd_clients, text};
use crate::support::noise::noise;
use crate::support::program::PROGRAM;
use crate::support::sandbox::{MIB, Sandbox, eventually};

#[test]
fn a_limit_too_small_for_the_tables_is_refused_and_the_minimum_is_named() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let create = [
        "create",
        "disk",
        "--size",
        "4T",
        "--nbd",
        "disk.sock",
        "--limit",
        "8M",
    ];
    sandbox.refuse(&create, 1, "needs at least 20 MiB");
    let device = sandbox.export("disk", &["--size", "4T", "--limit", "20M"]);
    libnbd(&device, "import os\nh.pwrite(os.urandom(1 << 20), 3 << 40)");
    assert!(device.figure("peak_memory_bytes") <= 20 * MIB);
    sandbox.refuse(
        &["set", "disk", "--limit", "19M"],
        1,
        "needs at least 20 MiB",
    );
}

#[test]
fn neither_partial_zeroing_nor_many_clients_take_a_device_past_its_limit() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "32M", "--limit", "12M"]);
    fill(&device, &noise(MIB).repeat(32));
    device.run("compact", &[]);
    let script = format!(
        "
refused = 0
for page in range(8192):
    try:
        h.zero(8, page * 4096 + page // 256 * 8)
    except nbd.Error as error:
        assert error.errno == 'ENOSPC', error
        refused += 1
        if refused == 300:
            break
others = []
for _ in range(63):
    other = nbd.NBD()
    try:
        other.connect_uri('{}')
    except nbd.Error:
        break
    others.append(other)
    other.pread(1 << 20, 0)
import subprocess
subprocess.run(['{}', 'status', 'disk'], env={{'DENSERAM_RUNTIME_DIR': '{}'}}, check=True, capture_output=True)
print(refused, len(others) >= 7)",
        device.address,
        PROGRAM,
        sandbox.path("run")
    );
    assert_eq!(libnbd(&device, &script), "300 True");
    let peak = device.figure("peak_memory_bytes");
    assert!(peak <= 12 * MIB, "{peak}");
}

#[test]
fn a_worker_without_descriptors_answers_and_does_not_spin() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(MIB));
    eventually("the client has left", || device.figure("clients") == 0);
    let worker = device.figure("worker_pid");
    let limit_to = |current| {
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let limit = Rlimit {
            current: Some(current),
            maximum,
        };
        prlimit(Pid::from_raw(worker as i32), Resource::Nofile, limit).unwrap();
    };
    let ticks = || {
        let stat = fs::read_to_string(format!("/proc/{worker}/stat")).unwrap();
        stat.split(' ')
            .skip(13)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum::<u64>()
    };

    for descriptors in [3, 8] {
        limit_to(descriptors);
        let _waiting =
            ["run/disk.ctl", "disk.sock"].map(|path| UnixStream::connect(sandbox.path(path)));
        let before = ticks();
        std::thread::sleep(Duration::from_secs(1));
        assert!(
            ticks() - before < 10,
            "it spins with {descriptors} descriptors"
        );
    }

    // Silent clients use up all of the worker's descriptors.
    limit_to(40);
    assert_eq!(device.figure("restarts"), 0);
    let silent = [(); 40].map(|()| UnixStream::connect(sandbox.path("disk.sock")));
    assert_eq!(device.figure("restarts"), 0);
    drop(silent);
    limit_to(1024);
    assert_holds(&device, &data);
}

#[test]
fn several_compactions_at_once_all_end() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(4 * MIB));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| device.run("compact", &[]));
        }
    });
    assert_eq!(device.pages("cold"), 1024);
    assert_holds(&device, &data);
}
