//! The real program's block device through FUSE and loop, on this machine's kernel, as root.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use crate::support::installed::{mixed_image, require_program};
use crate::support::program::succeed;
use crate::support::root::{MountPoint, require_root_fuse_and_loop};
use crate::support::sandbox::{Device, MIB, Sandbox, eventually};

fn create<'a>(sandbox: &'a Sandbox, size: &str, more: &[&str]) -> Device<'a> {
    sandbox.create(
        "disk",
        &[&["--attach", "fuse", "--size", size], more].concat(),
    )
}

/// A script that runs in the sandbox, with the device in `$disk`.
fn shell(sandbox: &Sandbox, device: &Device, script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]);
    command
        .env("disk", &device.address)
        .current_dir(sandbox.path(""));
    command
}

fn backing_file(device: &Device) -> String {
    let name = device.address.trim_start_matches("/dev/");
    fs::read_to_string(format!("/sys/block/{name}/loop/backing_file")).unwrap_or_default()
}

#[test]
fn ext4_over_old_data_stays_clean_and_trimming_gives_the_memory_back_as_root() {
    let image = mixed_image();
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = create(&sandbox, "1G", &[]);
    let _mounted = MountPoint(sandbox.path("mnt"));
    let run = |script| succeed(shell(&sandbox, &device, script).env("image", &image));
    assert_eq!(device.status()["attach"], "fuse");
    let empty = device.kernel_bytes();

    run("dd if=$image of=$disk bs=1M count=200 oflag=direct
        mkfs.ext4 -q -F $disk");
    assert!(
        device.figure("data_bytes") < 16 * MIB,
        "the old data stayed"
    );
    run("mkdir mnt; mount $disk mnt
        cp $image mnt/image
        umount mnt; e2fsck -fn $disk; mount $disk mnt
        cmp $image mnt/image");
    assert!(device.kernel_bytes() < fs::metadata(&image).unwrap().len() / 2);
    sandbox.refuse(&["remove", "disk"], 1, "mounted");

    run("rm mnt/image; sync -f mnt; fstrim mnt
        umount mnt; e2fsck -fn $disk");
    eventually("the memory came back", || {
        device.kernel_bytes() < empty + 4 * MIB
    });
    device.run("remove", &[]);
}

/// Keeps a deep queue of checked writes and reads going while `disturb` runs again and again.
fn under_load(disturb: impl Fn(&Device)) {
    require_program("fio");
    let sandbox = Sandbox::new();
    let device = create(&sandbox, "64M", &[]);
    let script = "until [ -e enough ]; do
        fio --name=load --filename=$disk --direct=1 --ioengine=libaio --iodepth=32 --rw=randwrite \
            --bsrange=4k-256k --verify=crc32c --verify_fatal=1 --randseed=$RANDOM --output=log ||
            { cat log; exit 1; }
        done";
    let mut load = shell(&sandbox, &device, script).spawn().unwrap();
    let mut running = || load.try_wait().unwrap().is_none();
    for _ in 0..12 {
        // Each new worker counts its requests from zero.
        let busy = || device.status()["writes"]["requests"].as_u64().unwrap() > 0;
        eventually("the load reached this worker", || busy() || !running());
        disturb(&device);
    }
    fs::write(sandbox.path("enough"), "").unwrap();
    assert!(load.wait().unwrap().success());
}

#[test]
fn upgrades_under_load_cause_no_error_as_root() {
    require_root_fuse_and_loop();
    under_load(|device| {
        let worker = device.figure("worker_pid");
        device.run("upgrade", &[]);
        assert_ne!(device.figure("worker_pid"), worker);
    });
}

#[test]
fn kills_under_load_cause_no_error_as_root() {
    require_root_fuse_and_loop();
    under_load(|device| device.kill("worker_pid"));
}

#[test]
fn at_the_limit_writes_fail_and_resume_after_a_discard_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = create(&sandbox, "128M", &["--limit", "24M"]);
    let script = "head -c 4M /dev/urandom >noise
        dd if=noise of=$disk bs=1M oflag=direct
        dd if=/dev/urandom of=$disk bs=1M seek=4 count=60 oflag=direct && exit 1
        blkdiscard --offset 4M $disk
        dd if=noise of=$disk bs=1M seek=4 oflag=direct
        cat noise noise | cmp -n 8M - $disk";
    succeed(&mut shell(&sandbox, &device, script));
}

#[test]
fn with_all_processes_dead_requests_fail_and_remove_frees_the_loop_device_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = create(&sandbox, "8M", &[]);
    let label = backing_file(&device);
    device.kill_all();
    let script = "dd if=$disk of=/dev/null bs=4k count=1 iflag=direct || echo failed";
    assert_eq!(succeed(&mut shell(&sandbox, &device, script)), "failed");
    device.run("remove", &[]);
    assert_ne!(backing_file(&device), label);
}

#[test]
fn creating_and_removing_a_hundred_devices_leaves_nothing_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let mut file_systems = HashSet::new();
    for _ in 0..100 {
        let device = create(&sandbox, "64M", &[]);
        let (label, status) = (backing_file(&device), device.status());
        let script = "dd if=/dev/urandom of=$disk bs=64k count=1 oflag=direct
            losetup --noheadings --output BACK-MAJ:MIN $disk";
        file_systems.insert(succeed(&mut shell(&sandbox, &device, script)));
        device.run("remove", &[]);

        assert!(label.contains("denseram") && backing_file(&device) != label);
        assert_eq!(sandbox.leftovers(), [""; 0]);
        for process in ["worker_pid", "keeper_pid"] {
            // A process that has let go of its memory, and so of the region, has no maps.
            let maps = || fs::read(format!("/proc/{}/maps", status[process])).unwrap_or_default();
            eventually("its processes ended", || maps().is_empty());
        }
    }
    // The kernel reuses a FUSE file system's device number only after the file system has ended. So many
    // different numbers would show a leak.
    assert!(file_systems.len() < 50, "{file_systems:?}");
}
