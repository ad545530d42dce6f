//! Whole systems: files that override each other, services, and devices that are running.

use serde_json::json;

use super::{MIB, assert_noted, assert_old_sizes, column, import, link, tree};

#[test]
fn drop_ins_apply_by_name_from_every_directory() {
    let root = tree(&[
        (
            "usr/lib/systemd/zram-generator.conf",
            "[zram0]\nzram-size = 1\nswap-priority = 9",
        ),
        (
            "usr/lib/systemd/zram-generator.conf.d/30-masked.conf",
            "[zram7]",
        ),
        (
            "usr/lib/systemd/zram-generator.conf.d/20-late.conf",
            "[zram0]\nzram-size = 20",
        ),
        (
            "etc/systemd/zram-generator.conf.d/10-early.conf",
            "[zram0]\nzram-size = 10",
        ),
    ]);
    let at = |path| root.path().join(path);
    std::os::unix::fs::symlink(
        "/dev/null",
        at("etc/systemd/zram-generator.conf.d/30-masked.conf"),
    )
    .unwrap();
    // The file in /etc does not exist, so zram-generator reads the vendor's.
    for main in [
        "usr/lib/systemd/zram-generator.conf",
        "etc/systemd/zram-generator.conf",
    ] {
        let imported = import(&at(main)).unwrap();
        assert_eq!(column(&imported, "imported_size_bytes"), json!([20 * MIB]));
        assert_eq!(column(&imported, "priority"), json!([9]));
    }
}

#[test]
fn the_kernels_command_line_turns_the_generator_on_and_off() {
    let on = tree(&[("proc/cmdline", "systemd.zram=0 quiet systemd.zram")]);
    assert_old_sizes(&import(on.path()).unwrap(), &[4096]);
    let off = tree(&[
        ("proc/cmdline", "systemd.zram=0"),
        ("etc/systemd/zram-generator.conf", "[zram0]"),
    ]);
    assert_old_sizes(&import(off.path()).unwrap(), &[]);
}

const RUNNING_SWAP: [(&str, &str); 4] = [
    (
        "proc/swaps",
        "Filename Type Size Used Priority\n/dev/zram3 partition 716796 0 42\n",
    ),
    ("sys/block/zram3/disksize", "734003200\n"),
    ("sys/block/zram3/comp_algorithm", "lzo [zstd] lz4\n"),
    (
        "sys/block/zram3/mm_stat",
        "4096 74 12288 209715200 12288 0 0 0 0\n",
    ),
];

#[test]
fn a_running_device_that_no_file_describes_is_imported_as_it_runs() {
    let root = tree(&[&RUNNING_SWAP[..], &[("sys/block/zram0/disksize", "0\n")]].concat());
    let imported = import(root.path()).unwrap();
    let expected = json!([{
        "name": "zram3", "usage": "swap", "size_bytes": 32768 * MIB, "limit_bytes": 200 * MIB,
        "imported_size_bytes": 700 * MIB, "imported_algorithm": "zstd",
        "algorithm": "auto", "priority": 42, "mount_point": null, "backing": null,
        "persist": false,
    }]);
    assert_eq!(imported["devices"], expected);
    assert_eq!(imported["commands"], json!(["swapoff /dev/zram3"]));
}

#[test]
fn of_a_systems_tools_only_those_that_start_are_imported() {
    let files = [
        ("run/systemd/system/.keep", ""),
        ("etc/default/zramswap", "PERCENT=25"),
        ("etc/default/pop-zram", "PORTION=100"),
        ("etc/systemd/zram-generator.conf", "[zram0]"),
        ("etc/log2ram.conf", "SIZE=40M"),
    ];
    let root = tree(&[&RUNNING_SWAP[..], &files].concat());
    for service in ["zramswap", "log2ram"] {
        let name = format!("etc/systemd/system/multi-user.target.wants/{service}.service");
        link(&root, &name, "/usr/lib/systemd/system/some.service");
    }
    let imported = import(root.path()).unwrap();
    assert_old_sizes(&imported, &[2048, 50]);
    assert_eq!(imported["commands"][0], "systemctl disable zramswap");
    // A reboot follows, and until then no other swap could take the pages.
    assert!(!imported["commands"].to_string().contains("swapoff"));
    let notes = ["pop-zram is not enabled", "zram-generator is not installed"];
    assert_noted(&imported, &notes);
}

#[test]
fn rpi_swap_and_the_generator_that_it_drives_are_one_device() {
    let root = tree(&[
        ("etc/rpi/swap.conf", "[Main]\n#Mechanism=auto"),
        (
            "etc/rpi/swap.conf.d/90-mine.conf",
            "[File]\nPath=/var/my swap;x\n[Zram]\nFixedSizeMiB=900",
        ),
        (
            "run/systemd/zram-generator.conf.d/20-rpi.conf",
            "[zram0]\nzram-size=900",
        ),
    ]);
    let imported = import(root.path()).unwrap();
    assert_old_sizes(&imported, &[900]);
    let commands = imported["commands"].to_string();
    assert!(
        commands.contains("rpi-swap-generator") && commands.contains("rm -f '/var/my swap;x'"),
        "{commands}"
    );
}

#[test]
fn a_udev_rule_is_read_with_its_line_of_fstab() {
    let root = tree(&[
        (
            "etc/udev/rules.d/99-zram.rules",
            "KERNEL==\"zram0\", ATTR{disksize}=\"1G\", \\\n RUN=\"/sbin/mkswap /dev/%k\"\n\
             KERNEL==\"zram1\", ATTR{disksize}=\"2G\", RUN+=\"/sbin/mkfs.ext4 /dev/%k\"",
        ),
        (
            "etc/fstab",
            "/dev/zram0 none swap defaults,pri=7 0 0\n/dev/zram1 /srv/a\\040b ext4 noatime 0 0",
        ),
    ]);
    let imported = import(root.path()).unwrap();
    assert_old_sizes(&imported, &[1024, 2048]);
    assert_eq!(column(&imported, "priority"), json!([7, null]));
    assert_eq!(column(&imported, "mount_point"), json!([null, "/srv/a b"]));
}

#[test]
fn rpi_swap_obeys_the_users_settings_for_zram0() {
    let drop_in = |name| format!("etc/systemd/zram-generator.conf.d/{name}.conf");
    let (early, late) = (drop_in("10-mine"), drop_in("90-mine"));
    let mine = "[zram0]\nzram-size = 3000\ncompression-algorithm = zstd\n\
                zram-resident-limit = 700\nswap-priority = 7";
    // rpi-swap's own drop-in overrides the size in the files before it.
    for (file, size) in [
        ("etc/systemd/zram-generator.conf", 2048),
        (&early, 2048),
        (&late, 3000),
    ] {
        let root = tree(&[
            ("etc/rpi/swap.conf", "[Main]\nMechanism=auto"),
            (
                "usr/lib/systemd/zram-generator.conf.d/20-rpi-swap-zram0-ctrl.conf",
                "[zram0]\nhost-memory-limit=0\nfs-type=none",
            ),
            (file, mine),
        ]);
        for path in ["", "etc/rpi/swap.conf"] {
            let imported = import(&root.path().join(path)).unwrap();
            assert_old_sizes(&imported, &[size]);
            let found = ["imported_algorithm", "limit_bytes", "priority", "backing"]
                .map(|key| &imported["devices"][0][key]);
            assert_eq!(
                json!(found),
                json!(["zstd", 700 * MIB, 7, "/var/swap"]),
                "{file}"
            );
        }
    }
}

#[test]
fn pop_zram_reads_only_the_file_in_etc() {
    let shipped = ("etc/default/pop-zram", "PORTION=50");
    for (files, size) in [
        (&[shipped][..], 8192),
        (&[shipped, ("etc/pop-zram", "PORTION=25")], 2048),
    ] {
        let imported = import(tree(files).path()).unwrap();
        assert_old_sizes(&imported, &[size]);
        assert_noted(
            &imported,
            &["etc/default/pop-zram: this file has no effect"],
        );
    }
}

#[test]
fn zram_tools_default_size_is_that_of_the_installed_release() {
    let file = ("etc/default/zramswap", "#ALGO=lz4\n#PERCENT=50");
    assert_old_sizes(&import(tree(&[file]).path()).unwrap(), &[512]);
    let root = tree(&[file, ("usr/sbin/zramswap", "echo \"${SIZE:=256}\"")]);
    assert_old_sizes(&import(root.path()).unwrap(), &[256]);
}
