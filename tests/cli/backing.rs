//! Which files are accepted as a backing store. A refused file must stay unchanged.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};

use crate::support::backing::{blank, export, refuse};
use crate::support::sandbox::{MIB, Sandbox};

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
