//! Upgrades that fail, and leave the device to the old program.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::clients::{ATTACH, assert_holds, fill, require_nbd_clients, text, tool};
use crate::support::installed::PYTHON;
use crate::support::program::succeed;
use crate::support::sandbox::{MIB, Sandbox, kill};

/// Hands `disk` to a keeper that starts no worker, and ends after `life_ms`.
fn upgrade_to_a_broken_release(sandbox: &Sandbox, life_ms: u32) {
    let (broken, life) = (sandbox.path("broken"), format!("-DLIFE_MS={life_ms}"));
    tool(
        "cc",
        &[&life, "-o", &broken, "tests/system/device/broken_release.c"],
    );
    let reply = succeed(&mut sandbox.program(&broken, &[]));
    assert!(reply.contains("done"), "{reply}");
}

/// Starts a process that poses as the new keeper's first worker. Returns the new keeper's id and that
/// process.
fn add_a_starting_worker(region: &str) -> (u64, Child) {
    let worker = Command::new("sleep").arg("200").spawn().unwrap();
    // The header's words from 64 are the keeper, the worker and the count of workers started.
    let pid = worker.id();
    let fork = format!("{ATTACH}words[65] = {pid}; words[66] += 1; print(words[64])");
    let keeper = tool(PYTHON, &["-c", &fork, region]);
    (keeper.trim().parse().unwrap(), worker)
}

#[test]
fn a_program_that_cannot_read_the_region_refuses_to_take_over() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(MIB));
    let processes = || ["worker_pid", "keeper_pid"].map(|field| device.figure(field));
    // Change the format version in the region. The running processes have already read the version, so they
    // act as a release with another format.
    let flip = format!("{ATTACH}words[1] ^= 1 << 8");
    let flip_version = || tool(PYTHON, &["-c", &flip, &device.region()]);
    let before = processes();

    flip_version();
    sandbox.refuse(&["upgrade", "disk"], 1, "this denseram reads only format");
    assert_eq!(processes(), before);
    assert_holds(&device, &data);
    device.kill("worker_pid");
    assert_holds(&device, &data);

    flip_version();
    device.run("upgrade", &[]);
    assert_ne!(device.figure("keeper_pid"), before[1]);
    assert_holds(&device, &data);
}

#[test]
fn the_old_program_resumes_if_the_new_one_dies_before_it_serves() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    // An empty store is the same in every format.
    tool(
        PYTHON,
        &["-c", &format!("{ATTACH}words[1] = 1"), &device.region()],
    );
    let data = fill(&device, &text(MIB));
    let [worker, keeper] = ["worker_pid", "keeper_pid"].map(|field| device.figure(field));

    upgrade_to_a_broken_release(&sandbox, 300);
    assert_holds(&device, &data);
    assert_ne!(device.figure("worker_pid"), worker);
    assert_eq!(device.figure("keeper_pid"), keeper);

    // Only an upgrade that succeeds raises the format.
    device.kill("keeper_pid");
    device.kill("worker_pid");
    assert_eq!(device.figure("format"), 1);
    device.run("upgrade", &[]);
    assert_eq!(device.figure("format"), 3);
    assert_holds(&device, &data);
}

#[test]
fn the_old_program_resumes_if_the_new_keeper_dies_and_then_its_starting_worker() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(MIB));
    let (keeper, region) = (device.figure("keeper_pid"), device.region());
    upgrade_to_a_broken_release(&sandbox, 30_000);

    let (new_keeper, mut worker) = add_a_starting_worker(&region);
    kill(new_keeper, Signal::KILL);
    sleep(Duration::from_millis(500));
    worker.kill().and_then(|()| worker.wait()).unwrap();

    assert_eq!(device.figure("keeper_pid"), keeper);
    assert_holds(&device, &data);
}

#[test]
#[ignore = "slow: it waits for the upgrade's minute"]
fn the_old_program_resumes_if_the_new_keeper_and_its_worker_hang() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let data = fill(&device, &text(MIB));
    let (keeper, region) = (device.figure("keeper_pid"), device.region());
    // The broken keeper lives for 200 seconds, which is longer than `status` waits.
    upgrade_to_a_broken_release(&sandbox, 200_000);
    let (_, mut worker) = add_a_starting_worker(&region);
    assert_eq!(worker.wait().unwrap().signal(), Some(9));
    assert_eq!(device.figure("keeper_pid"), keeper);
    assert_holds(&device, &data);
}
