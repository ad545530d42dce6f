//! A mounted disk at its limit returns ENOSPC as tmpfs does, and loses nothing.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};

use crate::support::clients::tool;
use crate::support::installed::mixed_image;
use crate::support::noise::noise;
use crate::support::root::require_root_fuse_and_loop;
use crate::support::sandbox::{Device, MIB, Sandbox};

fn free_bytes(sandbox: &Sandbox) -> u64 {
    let facts = rustix::fs::statvfs(sandbox.path("mnt")).unwrap();
    facts.f_bavail * facts.f_frsize
}

/// Writes `data` until the disk is full. Checks that all accepted bytes read back, and returns their number.
#[track_caller]
fn fill(sandbox: &Sandbox, data: &[u8]) -> u64 {
    let mut file = File::create(sandbox.path("mnt/file")).unwrap();
    if let Err(error) = file.write_all(data) {
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }
    assert_stored(sandbox, &file, data)
}

#[track_caller]
fn assert_stored(sandbox: &Sandbox, file: &File, data: &[u8]) -> u64 {
    file.sync_all().unwrap();
    fadvise(file, 0, None, Advice::DontNeed).unwrap();
    let stored = fs::read(sandbox.path("mnt/file")).unwrap();
    assert!(data.starts_with(&stored));
    stored.len() as u64
}

#[track_caller]
fn assert_clean(sandbox: &Sandbox, device: &Device) {
    assert!(!device.warns("refused"));
    tool("umount", &[&sandbox.path("mnt")]);
    tool("e2fsck", &["-fn", &device.address]);
}

#[test]
fn writers_get_enospc_at_the_limit_and_compressible_data_goes_further_as_root() {
    require_root_fuse_and_loop();
    let image = mixed_image();
    let sandbox = Sandbox::new();
    let device = sandbox.create("full", &["--size=512M", "--limit=64M", "--mount=mnt"]);
    let (empty, random) = (free_bytes(&sandbox), noise(100 * MIB));
    assert!(empty > 512 * MIB * 9 / 10, "{empty}");
    let taken = fill(&sandbox, &random);
    assert!((48 * MIB..64 * MIB).contains(&taken), "{taken}");
    assert!(free_bytes(&sandbox) < 2 * MIB);
    fs::remove_file(sandbox.path("mnt/file")).unwrap();
    assert!(free_bytes(&sandbox).abs_diff(empty) < 4 * MIB);

    device.kill("worker_pid");
    let mut real = vec![0; 160 << 20];
    File::open(image).unwrap().read_exact(&mut real).unwrap();
    assert_eq!(fill(&sandbox, &real), 160 * MIB);
    // Replacing the compressible file frees far more blocks than RAM.
    assert!(fill(&sandbox, &random) < 64 * MIB);
    assert!(device.figure("peak_memory_bytes") <= 64 * MIB);

    device.run("set", &["--limit", "128M"]);
    device.status();
    assert!(free_bytes(&sandbox) > 56 * MIB);
    assert_clean(&sandbox, &device);
}

#[test]
fn an_overwrite_that_compresses_worse_passes_the_limit_and_is_not_lost_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = sandbox.create("overwritten", &["--size=64M", "--limit=16M", "--mount=mnt"]);
    let (file, random) = (
        File::create(sandbox.path("mnt/file")).unwrap(),
        noise(24 * MIB),
    );
    file.write_all_at(&vec![1; random.len()], 0).unwrap();
    file.sync_all().unwrap();
    file.write_all_at(&random, 0).unwrap();
    assert_eq!(assert_stored(&sandbox, &file, &random), 24 * MIB);
    device.kill("worker_pid");
    file.write_all_at(&random, 0).unwrap();
    assert_eq!(assert_stored(&sandbox, &file, &random), 24 * MIB);
    assert!(device.warns("past its limit"));
    assert_eq!(free_bytes(&sandbox), 0);
    drop(file);
    assert!(fill(&sandbox, &random) < 16 * MIB);
    assert_clean(&sandbox, &device);
}

#[test]
fn flash_counts_as_room_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let flags = "--size=128M --limit=20M --mount=mnt --backing=flash --backing-size=32M";
    let device = sandbox.create("spilling", &Vec::from_iter(flags.split(' ')));
    let taken = fill(&sandbox, &noise(64 * MIB));
    assert!((32 * MIB..52 * MIB).contains(&taken), "{taken}");
    assert!(device.figure("peak_memory_bytes") <= 20 * MIB);
    assert_clean(&sandbox, &device);
}

#[test]
fn a_small_disk_takes_a_hundred_thousand_files_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let device = sandbox.create("crowded", &["--size=512M", "--limit=32M", "--mount=mnt"]);
    assert!(device.figure("data_bytes") < MIB);
    for number in 0..100_000 {
        fs::write(sandbox.path(&format!("mnt/{number}")), number.to_string()).unwrap();
    }
    tool("sync", &["-f", &sandbox.path("mnt")]);
    // The inodes' blocks take RAM too. They must count neither as file data nor as free space.
    let left = 32 * MIB - device.figure("memory_bytes");
    let taken = fill(&sandbox, &noise(32 * MIB));
    assert!((MIB..left).contains(&taken), "{taken} of {left}");
    assert_clean(&sandbox, &device);
}
