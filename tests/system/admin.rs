//! `start` and `stop` with real mounts, and the verbs that show them. `tools/tests/boot` covers swap.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use serde_json::Value;

use crate::support::installed::require_program;
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{require_root, require_root_fuse_and_loop};
use crate::support::sandbox::eventually;
use crate::support::site::{ONE_MOUNT, Outcome, Site};

#[test]
fn start_and_stop_can_be_repeated_as_root() {
    require_root_fuse_and_loop();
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
fn a_changed_file_is_applied_without_losing_data_as_root() {
    require_root_fuse_and_loop();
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
fn an_unusable_backing_store_gives_a_warning_and_ram_only_as_root() {
    require_root_fuse_and_loop();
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
fn list_takes_zramctls_flags_as_root() {
    require_root_fuse_and_loop();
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
fn promtool_accepts_the_metrics_as_root() {
    require_root_fuse_and_loop();
    let promtool = require_program("promtool");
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
    assert_cmd::Command::new(promtool)
        .args(["check", "metrics"])
        .write_stdin(metrics)
        .assert()
        .success();
}

#[test]
fn top_draws_in_a_terminal_and_restores_the_screen_as_root() {
    require_root_fuse_and_loop();
    require_program("tmux");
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
    // If the test fails, the time limit ends the session and tmux.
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
fn doctor_fails_only_for_what_the_configuration_needs_as_root() {
    require_root();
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
fn every_public_verb_has_a_manual_page_and_completions() {
    require_program("bash");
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
