//! zram-init, of Gentoo and Alpine.

use serde_json::json;

use super::{
    MIB, assert_noted, assert_old_sizes, column, import, import_text, link, sample, toml_of, tree,
};

#[test]
fn swap_gets_zram_inits_priority() {
    let imported = import(&sample("zram-init")).unwrap();
    assert_old_sizes(&imported, &[3072]);
    assert_eq!(column(&imported, "priority"), json!([16383]));
    assert_eq!(
        imported["commands"],
        json!(["rc-update --all delete zram-init", "swapoff /dev/zram0"])
    );
}

#[test]
fn each_devices_variables_carry_over() {
    let text = "load_on_start=yes\nnum_devices=4\n\
        type0=swap\nflag0=- # any\nsize0=2048\nmlim0=600\nback0=/dev/sda3\nicmp0= # no\nwlim0=9\n\
        algo0=zstd\npara0='algo=zstd level=7'\n\
        type1=/scratch\nflag1=xfs\nsize1=300\nopts1=\"noatime,nosuid\"\nmode1=1777\nowgr1=0:0\ninod1=5000\n\
        type2=-\nsize2=10\ntype3=swap\nsize3=0\ntype4=swap\nsize4=$(date)\nlabl4=x";
    let imported = import_text(text).unwrap();
    assert_old_sizes(&imported, &[2048, 300]);
    let found = ["priority", "limit_bytes", "backing", "imported_algorithm"]
        .map(|key| &imported["devices"][0][key]);
    assert_eq!(json!(found), json!([-1, 600 * MIB, "/dev/sda3", "zstd:7"]));
    assert_noted(
        &imported,
        &[
            "wlim0 has no",
            "xfs becomes ext4",
            "zram2 is left out",
            "zram3 is left out",
            "zram4 is left out",
        ],
    );
    let notes = imported["notes"].to_string();
    assert!(
        ["icmp0", "labl4", "load_on"]
            .iter()
            .all(|it| !notes.contains(it)),
        "{notes}"
    );
    let toml = toml_of(&tree(&[("copy", text)]).path().join("copy"));
    let mount = "mount = \"/scratch\"\nmount-options = \"defaults,noatime,nosuid\"\n\
                 mkfs-options = \"-N 5000\"\nowner = \"0:0\"\nmode = \"1777\"\n";
    assert!(
        toml.contains(mount) && toml.contains("have an init script"),
        "{toml}"
    );
}

#[test]
fn a_share_of_ram_is_read_without_running_its_command() {
    let with_size = |size| import_text(&format!("num_devices=1\ntype0=swap\nsize0={size}"));
    for (size, mebibytes) in [
        ("`LC_ALL=C free -m | awk '/^Mem:/{print int($2/4)}'`", 2048),
        (
            "\"$(free -m | awk '/^Mem:/ { print int($2 * 1.5) }')\"",
            12288,
        ),
    ] {
        assert_old_sizes(&with_size(size).unwrap(), &[mebibytes]);
    }
    assert!(
        with_size("`nproc`")
            .unwrap_err()
            .contains("copy:3: only a shell")
    );
}

#[test]
fn it_is_imported_only_from_a_runlevel() {
    let root = tree(&[
        ("etc/runlevels/boot/.keep", ""),
        (
            "etc/conf.d/zram-init",
            "num_devices=1\ntype0=swap\nsize0=512",
        ),
    ]);
    assert_noted(
        &import(root.path()).unwrap(),
        &["zram-init is in no runlevel"],
    );
    link(
        &root,
        "etc/runlevels/boot/zram-init",
        "/etc/init.d/zram-init",
    );
    assert_old_sizes(&import(root.path()).unwrap(), &[512]);
}
