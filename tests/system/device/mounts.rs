//! What administrators expect of a disk: options, a stable name, and a line of fstab.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, symlink};

use crate::support::clients::tool;
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{MountPoint, NOBODY, require_root_fuse_and_loop};
use crate::support::sandbox::{MIB, Sandbox, assert_nothing_is_left, eventually, fail};

fn options_of(directory: &str) -> String {
    tool("findmnt", &["--noheadings", "--output=OPTIONS", directory])
}

#[test]
fn options_reach_mount_and_mkfs_and_a_wrong_one_is_named_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let create = ["create", "opted", "--size=64M", "--mount=mnt"];
    for (flag, status, words) in [
        ("--mount-options=nodiscard", 2, "would give no RAM back"),
        ("--mount-options=nosuch=1", 1, "\"nosuch=1\""),
        ("--mkfs-options=-O bigalloc", 2, "blocks of 4 KiB"),
        ("--mkfs-options=-O nosuch", 1, "mkfs.ext4 failed"),
        ("--sector-size=500", 2, "512"),
        ("--sync-interval=1h", 2, "--persist"),
    ] {
        sandbox.refuse(&[&create[..], &[flag]].concat(), status, words);
        assert_nothing_is_left(&sandbox, "opted");
    }
    sandbox.run(&create);
    assert!(options_of(&sandbox.path("mnt")).starts_with("rw,nosuid,nodev,noatime"));
    sandbox.run(&["remove", "opted"]);

    let mkfs = "-N 3200 -L 'my disk' -E stride=8";
    let flags = [
        "--mount-options=dev,suid,noexec,relatime,errors=remount-ro",
        "--mkfs-options",
        mkfs,
    ];
    let device = sandbox.create("opted", &[&create[2..], &flags].concat());
    let options = options_of(&sandbox.path("mnt"));
    assert!(
        options.starts_with("rw,noexec,relatime") && options.contains("remount-ro"),
        "{options}"
    );
    assert_eq!(
        rustix::fs::statvfs(sandbox.path("mnt")).unwrap().f_files,
        3200
    );
    assert_eq!(tool("e2label", &[&device.address]), "my disk");
    // The -E options that denseram itself passes to mkfs still apply.
    assert!(device.figure("data_bytes") < MIB / 2);
}

#[test]
fn small_sectors_work_under_a_stable_name_as_root() {
    require_root_fuse_and_loop();
    let (sandbox, link) = (Sandbox::new(), "/dev/disk/by-id/denseram-sectors");
    let device = sandbox.create("sectors", &["--size=8M", "--sector-size=512"]);
    assert_eq!(
        fs::canonicalize(link).unwrap().to_str(),
        Some(&*device.address)
    );
    assert_eq!(tool("blockdev", &["--getss", link]), "512");
    #[repr(align(4096))]
    struct Aligned([u8; 1536]);
    let mut direct = File::options();
    let disk = direct.read(true).write(true).custom_flags(libc::O_DIRECT);
    let (disk, mut buffer) = (disk.open(link).unwrap(), Aligned([7; 1536]));
    disk.write_all_at(&buffer.0[..512], 4096).unwrap();
    disk.read_exact_at(&mut buffer.0, 4096 - 512).unwrap();
    assert_eq!(buffer.0[..], [[0; 512], [7; 512], [0; 512]].concat());
    drop(disk);
    device.run("remove", &[]);
    assert!(fs::symlink_metadata(link).is_err());
}

#[test]
fn a_disk_may_cover_a_tmpfs_but_not_the_runtime_directory_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let tmp = MountPoint(sandbox.path("tmp"));
    tool(
        "mount",
        &["--mkdir", "-t", "tmpfs", "-o", "mode=1777", "none", &tmp.0],
    );
    fs::write(sandbox.path("tmp/old"), "").unwrap();
    let device = sandbox.create("covering", &["--size=8M", "--mount=tmp"]);
    assert_eq!(fs::metadata(&tmp.0).unwrap().mode() & 0o7777, 0o1777);
    assert_eq!(fs::read_dir(&tmp.0).unwrap().count(), 0);
    device.run("remove", &[]);
    assert!(fs::exists(sandbox.path("tmp/old")).unwrap());
    sandbox.refuse(&["create", "--size=8M", "--mount=."], 1, "would hide");
}

#[test]
fn the_mount_helper_makes_a_disk_that_ends_when_it_is_unmounted_as_root() {
    require_root_fuse_and_loop();
    let sandbox = Sandbox::new();
    let (helper, directory) = (sandbox.path("mount.denseram"), sandbox.path("mnt"));
    symlink(PROGRAM, &helper).unwrap();
    fs::create_dir(&directory).unwrap();
    let mount = |options| sandbox.program(&helper, &["helped", &directory, "-o", options]);
    fail(&mut mount("rw,size=lots"), 32, "size: ");
    let options = "rw,size=32M,limit=16M,mode=1770,uid=65534,nodev,nofail,x-some=thing,persist";
    for expected in [None, Some("kept")] {
        succeed(&mut mount(options));
        succeed(&mut mount(options));
        assert_eq!(sandbox.device("helped").figure("limit_bytes"), 16 * MIB);
        assert!(options_of(&directory).starts_with("rw,nodev,noatime"));
        let top = fs::metadata(&directory).unwrap();
        assert_eq!((top.uid(), top.mode() & 0o7777), (NOBODY, 0o1770));
        assert_eq!(
            fs::read_to_string(sandbox.path("mnt/file")).ok().as_deref(),
            expected
        );
        fs::write(sandbox.path("mnt/file"), "kept").unwrap();
        tool("umount", &[&directory]);
    }
    eventually("the device has ended", || sandbox.leftovers().is_empty());
    assert_eq!(fs::read(sandbox.path("mnt/file")).unwrap(), b"kept");
}
