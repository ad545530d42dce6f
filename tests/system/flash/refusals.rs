//! The refusals of backing stores that need root or blkid to test. A refused backing store must stay
//! unchanged.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};

use crate::support::backing::{blank, export, refuse};
use crate::support::clients::tool;
use crate::support::installed::require_program;
use crate::support::root::{MountPoint, require_root_fuse_and_loop};
use crate::support::sandbox::{MIB, Sandbox};

#[test]
fn a_mounted_backing_store_is_refused_even_with_force_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let (image, directory) = (sandbox.path("image"), sandbox.path("mnt"));
    blank(&image);
    fs::create_dir(&directory).unwrap();
    tool("mkfs.ext4", &["-q", &image]);
    tool("mount", &["-o", "loop", &image, &directory]);
    let _mounted = MountPoint(directory.clone());
    let disk = tool("findmnt", &["--noheadings", "--output=SOURCE", &directory]);
    fs::hard_link(&image, sandbox.path("hard")).unwrap();

    refuse(
        &sandbox,
        &disk,
        &["--force"],
        &format!("mounted on {directory}"),
    );
    for name in ["image", "hard"] {
        refuse(&sandbox, name, &["--force"], &format!("in use by {disk}"));
    }
    refuse(
        &sandbox,
        "mnt/flash",
        &["--backing-size", "64M"],
        "there is no room",
    );
    assert!(!fs::exists(sandbox.path("mnt/flash")).unwrap());
}

#[test]
fn a_denseram_device_is_refused_even_with_force_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("mnt")).unwrap();
    symlink("mnt", sandbox.path("link")).unwrap();
    for (directory, backing) in [
        ("mnt", "mnt/flash"),
        ("link", "mnt/flash"),
        ("mnt", "link/flash"),
    ] {
        let create = ["create", "--size", "8M", "--force", "--mount", directory];
        let line = [&create[..], &["--backing", backing]].concat();
        sandbox.refuse(&line, 1, "on the device itself");
    }
    let other = sandbox.create("other", &["--size", "32M", "--mount", "mnt"]);
    for backing in ["mnt/flash", &other.address] {
        refuse(
            &sandbox,
            backing,
            &["--force"],
            "on the denseram device other",
        );
    }
    assert_eq!(fs::read_dir(sandbox.path("mnt")).unwrap().count(), 0);
}

#[test]
fn a_foreign_signature_counts_for_more_than_our_old_header() {
    require_program("blkid");
    require_program("wipefs");
    let sandbox = Sandbox::new();
    let path = sandbox.path("flash");
    // Linux RAID with metadata 0.90, which is near the end, and a format that nobody knows.
    let raid = 0xa92b_4efc_u32
        .to_le_bytes()
        .into_iter()
        .chain([0, 0, 0, 0, 90, 0, 0, 0]);
    let mut superblock = Vec::from_iter(raid);
    superblock.resize(32, 0);
    superblock.extend(1024_u32.to_le_bytes());
    for (offset, bytes, found) in [
        (
            16 * MIB - (64 << 10),
            &superblock[..],
            "data of type linux_raid_member",
        ),
        (
            32 << 10,
            b"a superblock",
            "data that is not denseram's, from byte 32768",
        ),
    ] {
        let file = blank(&path);
        drop(file);
        export(&sandbox, &path, &[]).run("remove", &[]);
        File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .write_all_at(bytes, offset)
            .unwrap();
        let before = fs::read(&path).unwrap();
        refuse(
            &sandbox,
            &path,
            &[],
            &format!("it holds {found}; pass --force"),
        );
        assert!(fs::read(&path).unwrap() == before);
        export(&sandbox, &path, &["--force"]).run("remove", &[]);
        export(&sandbox, &path, &[]).run("remove", &[]);
    }
}
