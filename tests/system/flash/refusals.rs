//! Which backing stores are taken, and that the others stay as they were.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};

use crate::common::clients::tool;
use crate::common::{MIB, MountPoint, Sandbox, can_attach};
use crate::export;

#[track_caller]
fn refuse(sandbox: &Sandbox, backing: &str, more: &[&str], message: &str) {
    let create = ["create", "new", "--size", "8M", "--nbd", "new.sock"];
    let line = [&create[..], &["--backing", backing], more].concat();
    sandbox.refuse(&line, 1, message);
    assert!(
        !sandbox
            .leftovers()
            .iter()
            .any(|file| file.starts_with("new"))
    );
}

/// A sparse file of 16 MiB that anyone may read.
fn blank(path: &str) -> File {
    let file = File::create(path).unwrap();
    file.set_len(16 * MIB).unwrap();
    file.set_permissions(fs::Permissions::from_mode(0o644))
        .unwrap();
    file
}

#[test]
fn a_new_or_blank_file_becomes_private_and_allocated() {
    let sandbox = Sandbox::new();
    blank(&sandbox.path("blank"));
    for (name, more, bytes) in [
        ("new", &[][..], 64 * MIB),
        ("sized", &["--backing-size", "8M"], 8 * MIB),
        ("blank", &[], 16 * MIB),
        ("sized", &[], 8 * MIB),
    ] {
        let device = export(&sandbox, name, more);
        let facts = fs::metadata(sandbox.path(name)).unwrap();
        assert_eq!((facts.mode() & 0o7777, facts.len()), (0o600, bytes));
        assert!(facts.blocks() * 512 >= bytes);
        assert_eq!(device.figure("backing_size_bytes"), bytes);
        assert_eq!(device.status()["backing"], sandbox.path(name));
        device.run("remove", &[]);
    }
}

#[test]
fn foreign_contents_are_named_and_unchanged_unless_forced() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("flash");
    for (offset, bytes, found) in [
        (0x438, &b"\x53\xef"[..], "an ext2, ext3 or ext4 file system"),
        (0xff6, b"SWAPSPACE2", "a swap area"),
        (0, b"LUKS\xba\xbe", "a LUKS volume"),
        (0, b"Dear diary", "data that is not denseram's, from byte 0"),
        (
            16 * MIB - 1,
            b"!",
            "data that is not denseram's, from byte 16777215",
        ),
    ] {
        blank(&path).write_all_at(bytes, offset).unwrap();
        let state = || {
            (
                fs::read(&path).unwrap(),
                fs::metadata(&path).unwrap().mode(),
            )
        };
        let before = state();
        refuse(
            &sandbox,
            &path,
            &[],
            &format!("it holds {found}; pass --force"),
        );
        assert!(state() == before);

        export(&sandbox, &path, &["--force"]).run("remove", &[]);
        export(&sandbox, &path, &[]).run("remove", &[]);
    }
    fs::write(&path, "short").unwrap();
    refuse(&sandbox, &path, &[], "pass --force");
    assert_eq!(fs::read(&path).unwrap(), b"short");
}

#[test]
fn what_cannot_be_a_backing_store_is_refused() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("directory")).unwrap();
    refuse(
        &sandbox,
        "directory",
        &["--force"],
        "neither a plain file nor",
    );
    refuse(
        &sandbox,
        "absent/flash",
        &[],
        "its directory does not exist",
    );
    refuse(
        &sandbox,
        "flash",
        &["--backing-size", "1M"],
        "is from 8 MiB to",
    );
    assert!(!fs::exists(sandbox.path("flash")).unwrap());

    // A link to a disk that is not there yet.
    symlink("absent/flash", sandbox.path("link")).unwrap();
    refuse(
        &sandbox,
        "link",
        &[],
        "a link to something that is not there",
    );
    assert!(fs::read_link(sandbox.path("link")).is_ok());
}

#[test]
fn a_file_in_use_is_refused_even_with_force() {
    let sandbox = Sandbox::new();
    let _open = blank(&sandbox.path("open"));
    refuse(&sandbox, "open", &["--force"], "in use by process");

    let _device = export(&sandbox, "flash", &[]);
    symlink("flash", sandbox.path("soft")).unwrap();
    fs::hard_link(sandbox.path("flash"), sandbox.path("hard")).unwrap();
    for name in ["flash", "soft", "hard"] {
        refuse(&sandbox, name, &["--force"], "in use");
    }
}

#[test]
fn what_is_mounted_is_refused_even_with_force() {
    if !can_attach() {
        return;
    }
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
fn a_denseram_device_is_refused_even_with_force() {
    if !can_attach() {
        return;
    }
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
