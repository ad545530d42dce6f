//! The verbs that read the configuration file, where they need no root: exports, dry runs and mistakes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::support::site::{ONE_MOUNT, Site};

impl Site {
    fn names(&self) -> Vec<String> {
        self.ok("list -n --raw -o name")
            .out
            .lines()
            .map(Into::into)
            .collect()
    }
}

#[test]
fn an_export_starts_from_the_file_and_stops_with_the_mounts() {
    let export = "[device.vm]\nsize = '8M'\nnbd = 'DIR/new/vm.sock'\nmode = '660'\n";
    let site = Site::new(export);
    assert!(site.ok("start").out.starts_with("vm: started on nbd+unix:"));
    let socket = site.path("new/vm.sock");
    assert_eq!(socket.metadata().unwrap().mode() & 0o777, 0o660);
    assert_eq!(site.status("vm")["usage"], "nbd");

    site.write("denseram.toml", &format!("{export}algorithm = 'lz4'"));
    assert!(site.ok("start").out.ends_with("; changed algorithm\n"));
    site.write("denseram.toml", &export.replace("new", "other"));
    site.fails("start", "is running, but not as 8 MiB exported on");
    assert!(site.ok("stop").out.contains("vm: left running"));

    site.write("denseram.toml", export);
    assert_eq!(site.ok("stop --only swap").out, "");
    assert_eq!(site.ok("stop --only mounts").out, "vm: stopped\n");
    assert!(!socket.exists());
}

#[test]
fn a_dry_run_says_that_a_directory_is_kept() {
    let disk = "[device.a]\nsize = '1G'\nmount = '/var/log'\n";
    let site = Site::new(&format!(
        "{disk}persist = true\nsync-interval = 'never'\nsector-size = 512"
    ));
    assert!(
        site.ok("start --dry-run")
            .out
            .contains("1 GiB keeping /var/log")
    );
}

#[test]
fn a_dry_run_warns_of_what_a_mount_would_hide() {
    let site = Site::new(ONE_MOUNT);
    let warning = || site.ok("start --dry-run").err;
    fs::create_dir(site.path("a b")).unwrap();
    assert_eq!(warning(), "");
    site.write("a b/segment", "shared");
    assert!(warning().contains("would hide the files"), "{}", warning());

    let _open = fs::File::open(site.path("a b/segment")).unwrap();
    assert!(warning().contains("has a file open in"), "{}", warning());
    site.write("denseram.toml", &format!("{ONE_MOUNT}persist = true"));
    assert!(warning().contains("cannot be kept now"), "{}", warning());
    assert!(!warning().contains("does not fit"), "{}", warning());
    site.write("a b/large", &"x".repeat(33 << 20));
    assert!(
        warning().contains("holds 33 MiB, which does not fit"),
        "{}",
        warning()
    );
    site.write("denseram.toml", &ONE_MOUNT.replace("a b", "fstab"));
    assert!(warning().contains("is not a directory"), "{}", warning());
}

#[test]
fn status_with_no_name_shows_the_only_device_or_all() {
    let site = Site::new("");
    site.fails("status", "you have no device");
    let shown = || serde_json::from_str::<Value>(&site.ok("status --json").out).unwrap();
    site.ok("create b --size 8M --nbd b.sock");
    assert_eq!(shown()["name"], "b");
    site.ok("create a --size 9M --nbd a.sock");
    assert_eq!([&shown()[0]["name"], &shown()[1]["name"]], ["a", "b"]);
    let text = site.ok("status").out;
    assert!(text.contains("a.sock") && text.contains("b.sock"), "{text}");
}

#[test]
fn a_mistake_anywhere_starts_nothing() {
    let second = "[device.b]\nsize = '16M'\nmount = 'DIR/b'\n";
    for (mistake, message) in [
        (
            "limmit = '1G'",
            "toml:7: unknown key \"limmit\"; the nearest valid key is \"limit\"",
        ),
        ("owner = 'no-such-user'", "toml:7: owner: there is no user"),
    ] {
        let site = Site::new(&format!("{ONE_MOUNT}{second}{mistake}"));
        site.fails("start", message);
        assert!(site.names().is_empty() && !site.path("a b").exists());
    }
    let site = Site::new(ONE_MOUNT);
    site.fails("start b", "has no device b (it has: a)");
    site.fails("start --config absent.toml", "absent.toml does not exist");
    assert_eq!(site.run("start a --only swap").code, 2);
}

#[test]
fn the_services_wait_only_for_what_the_boot_waits_for() {
    let site = Site::new(
        "[device.swap]\nbacking = '/var/my-flash/f'
        [device.late]\nbacking = '/var/card/f'
        [device.a]\nsize = '1G'\nmount = '/tmp/a'\nbacking = '/dev/mmcblk0p3'
        [device.b]\nsize = '1G'\nmount = '/net/b'",
    );
    site.write(
        "fstab",
        "UUID=1 / ext4 defaults\n# /dev/x /net ext4\n/dev/sda2 /var/ ext4 defaults\n\
         LABEL=f /var/my\\055flash f2fs rw\nLABEL=c /var/card ext4 rw,nofail\nnas:/x /net nfs rw",
    );
    site.ok("generate ordering units");
    let waits = |service: &str| {
        let text =
            fs::read_to_string(site.path(&format!("units/{service}/ordering.conf"))).unwrap();
        Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("After="))).join(" ")
    };
    assert_eq!(
        waits("denseram-swap.service.d"),
        r"var.mount var-card-f.mount var-my\x2dflash.mount var-my\x2dflash-f.mount"
    );
    assert_eq!(
        waits("denseram.service.d"),
        "net-b.mount tmp.mount tmp-a.mount zfs-mount.service systemd-udev-trigger.service"
    );

    std::os::unix::fs::symlink("/data/../flash", site.path("link")).unwrap();
    let through_link = site.path("link/log");
    site.write(
        "denseram.toml",
        &format!("[device.log]\nsize = '1G'\nmount = {through_link:?}"),
    );
    site.write("fstab", "ubi0:data /flash ubifs defaults");
    site.ok("generate ordering units");
    assert_eq!(
        waits("denseram.service.d"),
        "flash.mount flash-log.mount zfs-mount.service"
    );
}

#[test]
fn a_mistake_in_the_configuration_leaves_the_units_for_sleep() {
    let site = Site::new("[device.swap]\nsise = '1G'");
    assert_eq!(site.run("generate ordering units").code, 1);
    for (sleep, on_failure) in [
        ("hibernate", ""),
        ("hybrid-sleep", "-"),
        ("suspend-then-hibernate", "-"),
    ] {
        let drop_in = site.path(&format!("units/systemd-{sleep}.service.d/denseram.conf"));
        let text = fs::read_to_string(drop_in).unwrap();
        let program = fs::canonicalize(env!("CARGO_BIN_EXE_denseram")).unwrap();
        let steps = format!(
            "ExecStartPre={on_failure}{program:?} sleep pause-swap\nExecStopPost={program:?} sleep resume-swap\n"
        );
        assert!(text.ends_with(&steps), "{text}");
    }
}
