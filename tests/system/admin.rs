//! `start` and `stop` with real mounts, and the verbs that watch them. Swap is for tools/test-boot.

mod common;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{PROGRAM, Sandbox, cannot_run, eventually, succeed};
use serde_json::Value;

/// A sandbox with a configuration and an fstab. `DIR/` in a text stands for its directory.
struct Site(Sandbox);

struct Outcome {
    code: i32,
    out: String,
    err: String,
}

impl Site {
    fn new(config: &str) -> Self {
        let site = Self(Sandbox::new());
        site.write("fstab", "");
        site.write("denseram.toml", config);
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path(name).into()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text.replace("DIR/", &self.0.path(""))).unwrap();
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.path(""))
            .env("DENSERAM_RUNTIME_DIR", self.path("run"))
            .env("DENSERAM_CONFIG", self.path("denseram.toml"))
            .env("SYSTEMD_FSTAB", self.path("fstab"));
        command
    }

    fn run(&self, words: &str) -> Outcome {
        let output = self
            .command(PROGRAM)
            .args(words.split(' '))
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome {
            code: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    #[track_caller]
    fn ok(&self, words: &str) -> Outcome {
        let outcome = self.run(words);
        assert_eq!(outcome.code, 0, "{words}: {}", outcome.err);
        outcome
    }

    #[track_caller]
    fn fails(&self, words: &str, message: &str) {
        let Outcome { code, err, .. } = self.run(words);
        assert!(code == 1 && err.contains(message), "{words}: {code}: {err}");
    }

    fn names(&self) -> Vec<String> {
        self.ok("list -n --raw -o name")
            .out
            .lines()
            .map(Into::into)
            .collect()
    }

    fn status(&self, name: &str) -> Value {
        serde_json::from_str::<Value>(&self.ok(&format!("list --json {name}")).out).unwrap()["devices"][0].take()
    }
}

/// Whether this machine can mount a device and has these programs. If not, it says so.
fn can_mount_with(programs: &[&str]) -> bool {
    let missing = programs
        .iter()
        .find(|name| Command::new(name).arg("-h").output().is_err());
    let can_mount = common::is_root() && Path::new("/dev/fuse").exists();
    match missing {
        Some(program) => cannot_run(&format!("{program} is not installed")),
        None if !can_mount => cannot_run("mounting needs root and /dev/fuse"),
        None => return true,
    }
    false
}

const ONE_MOUNT: &str = "[device.a]\nsize = '32M'\nmount = 'DIR/a b'\n";

#[test]
fn start_and_stop_can_be_repeated() {
    if !can_mount_with(&[]) {
        return;
    }
    // The inner mount comes first in the file, and must still be mounted second.
    let site = Site::new(&format!(
        "[device.b]\nsize = '16M'\nmount = 'DIR/a b/in'\n{ONE_MOUNT}owner = '12:34'\nmode = 2750"
    ));
    assert!(site.ok("start").out.starts_with("a: started on /dev/"));
    let [top, outer, inner] = ["", "a b", "a b/in"].map(|name| site.path(name).metadata().unwrap());
    assert!(top.dev() != outer.dev() && outer.dev() != inner.dev());
    assert_eq!(
        (outer.uid(), outer.gid(), outer.mode() & 0o7777),
        (12, 34, 0o2750)
    );

    site.write("a b/in/file", "kept");
    assert_eq!(site.ok("start").out.matches("already running").count(), 2);
    let open = File::open(site.path("a b/in/file")).unwrap();
    site.fails("stop b --wait 300ms", "denseram: b: ");
    assert_eq!(fs::read(site.path("a b/in/file")).unwrap(), b"kept");
    drop(open);

    assert_eq!(site.ok("stop --only swap").out, "");
    assert_eq!(site.ok("stop").out, "b: stopped\na: stopped\n");
    assert_eq!(site.ok("stop").out, "b: not running\na: not running\n");

    site.ok("create a --size 16M");
    assert!(site.ok("stop").out.contains("a: left running"));
    assert_eq!(site.ok("stop a").out, "a: stopped\n");
    assert_eq!(site.ok("list").out, "");
}

#[test]
fn a_changed_file_is_applied_without_losing_data() {
    if !can_mount_with(&[]) {
        return;
    }
    let site = Site::new(ONE_MOUNT);
    site.ok("start");
    site.write("a b/file", "kept");
    let larger = ONE_MOUNT.replace("32M", "640M");
    site.write(
        "denseram.toml",
        &format!("{larger}limit = '40M'\nalgorithm = 'lz4'"),
    );
    let Outcome { out, err, .. } = site.ok("start a");
    assert!(out.ends_with("; changed limit, algorithm\n") && err.contains("in its size"));
    let status = site.status("a");
    assert!(
        status["limit_bytes"] == 40 << 20 && status["algorithm"] == "lz4",
        "{status}"
    );

    site.write("denseram.toml", &ONE_MOUNT.replace("a b", "elsewhere"));
    site.fails("start", "is running, but not as");
    assert_eq!(fs::read(site.path("a b/file")).unwrap(), b"kept");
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
fn an_unusable_backing_store_gives_a_warning_and_ram_only() {
    if !can_mount_with(&[]) {
        return;
    }
    for (backing, reason) in [
        ("DIR/absent/flash", "there is no directory"),
        (
            "/dev/disk/by-label/denseram-absent",
            "there is no such device",
        ),
        ("DIR/card/flash", "card is not mounted"),
        ("DIR/precious", "precious"),
    ] {
        let site = Site::new(&format!(
            "{ONE_MOUNT}backing = '{backing}'\nbacking-size = '64M'"
        ));
        fs::create_dir(site.path("card")).unwrap();
        site.write("fstab", "LABEL=card DIR/card ext4 nofail 0 0");
        site.write("precious", "someone's data");
        let warning = site.ok("start").err;
        assert!(
            warning.contains("a runs in RAM only") && warning.contains(reason),
            "{warning}"
        );
        assert_eq!(site.status("a")["backing"], Value::Null);
        assert_eq!(fs::read(site.path("precious")).unwrap(), b"someone's data");
        assert!(!site.path("card/flash").exists());
    }
}

#[test]
fn list_takes_zramctls_flags() {
    if !can_mount_with(&[]) {
        return;
    }
    let site = Site::new(ONE_MOUNT);
    site.ok("start");
    let table = site.ok("list").out;
    let [headings, row] = Vec::from_iter(table.lines())[..] else {
        panic!("{table}")
    };
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    assert_eq!(
        words(headings),
        "NAME ALGORITHM DISKSIZE DATA COMPR TOTAL STREAMS MOUNTPOINT"
    );
    assert!(words(row).starts_with("a auto 32M "), "{row}");
    assert_eq!(headings.find("MOUNTPOINT"), row.find('/'));

    let path = site.ok("list -no DEVICE").out;
    let raw = site
        .ok(&format!(
            "list {} -bn --raw -o disksize,MEM-LIMIT,mountpoint",
            path.trim()
        ))
        .out;
    assert_eq!(
        raw,
        format!("33554432 0 {}\n", site.path(r"a\x20b").display())
    );
    assert!(
        site.ok("list --raw -o +comp-ratio")
            .out
            .contains(" MOUNTPOINT COMP-RATIO\n")
    );
    assert!(
        site.ok("list --raw --output-all")
            .out
            .starts_with("NAME DISKSIZE DATA COMPR ALGORITHM")
    );
    assert_eq!(site.run("list -o COLOUR").code, 2);
    site.fails("list b", "there is no device \"b\"");
}

#[test]
fn promtool_accepts_the_metrics() {
    if !can_mount_with(&["promtool"]) {
        return;
    }
    let flash = "limit = '40M'\nbacking = 'DIR/flash'\nbacking-size = '64M'\nwrite-budget = '1G'";
    let site = Site::new(&format!(
        "{ONE_MOUNT}{flash}\n[device.b]\nsize = '16M'\nmount = 'DIR/b'"
    ));
    site.ok("start");
    let metrics = site.ok("metrics").out;
    assert!(
        metrics.contains("\ndenseram_size_bytes{device=\"b\"} 16777216\n"),
        "{metrics}"
    );
    assert!(metrics.contains("\ndenseram_write_budget_bytes{device=\"a\"} 1073741824\n"));
    assert_cmd::Command::new("promtool")
        .args(["check", "metrics"])
        .write_stdin(metrics)
        .assert()
        .success();
}

#[test]
fn top_draws_in_a_terminal_and_gives_it_back() {
    if !can_mount_with(&["tmux"]) {
        return;
    }
    let site = Site::new(ONE_MOUNT);
    site.ok("start");
    site.fails("top", "top needs a terminal");
    let tmux = |words: &[&str]| {
        succeed(
            site.command("tmux")
                .args(["-f/dev/null", "-Stmux"])
                .args(words),
        )
    };
    let screen = || tmux(&["capture-pane", "-p"]);
    // The time limit ends the session, and tmux with it, should the test fail.
    let session = format!("timeout --foreground 60 '{PROGRAM}' top; echo status $?; sleep 20");
    tmux(&["new-session", "-d", "-x80", "-y24", &session]);
    eventually("top drew its last panel", || {
        screen().contains("no backing store")
    });
    assert!(screen().contains("32 MiB mount"), "{}", screen());
    tmux(&["send-keys", "q"]);
    eventually("the screen was restored", || screen() == "status 0");
    tmux(&["kill-server"]);
}

#[test]
fn doctor_fails_only_for_what_the_configuration_needs() {
    if !common::is_root() {
        return cannot_run("doctor checks the kernel only for root");
    }
    let report = Site::new("").ok("doctor").out;
    for topic in [
        "io_uring",
        "ublk",
        "FUSE",
        "free-slot probe",
        "zswap",
        "zram",
        "hibernation",
    ] {
        assert!(
            report.lines().any(|line| line[6..].starts_with(topic)),
            "{topic}: {report}"
        );
    }
    let Outcome { code, out, .. } = Site::new("[device.a]\nsise = '1G'").run("doctor");
    assert!(
        code == 1 && out.starts_with("FAIL  configuration") && out.contains("toml:2"),
        "{out}"
    );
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
fn every_public_verb_has_a_manual_page_and_completions() {
    let site = Site::new("");
    site.ok("generate manuals .");
    site.ok("generate completions .");
    assert!(
        fs::read_to_string(site.path("denseram-start.1"))
            .unwrap()
            .contains(r"dry\-run")
    );
    assert!(site.path("denseram.1").exists() && !site.path("denseram-generate.1").exists());
    let script = "source denseram.bash; COMP_WORDS=(denseram doc) COMP_CWORD=1
        _denseram denseram doc denseram; echo $COMPREPLY";
    assert_eq!(
        site.command("bash")
            .args(["-c", script])
            .output()
            .unwrap()
            .stdout,
        b"doctor\n"
    );
}
