//! Creating and removing exports: their names, their limits, and `--foreground`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};
use rustix::io::{Errno, write};
use rustix::process::Signal;

use crate::support::sandbox::{Sandbox, assert_nothing_is_left, eventually, kill};

#[test]
fn unnamed_devices_take_the_first_free_names_even_all_at_once() {
    let sandbox = Sandbox::new();
    let start = |socket| {
        let mut create = sandbox.command(&["create", "--size", "1M", "--nbd", socket]);
        create.stdout(Stdio::null()).spawn().unwrap()
    };
    let names = || sandbox.run(&["list", "--noheadings", "--raw", "--output", "NAME"]);
    for mut create in ["a.sock", "b.sock", "c.sock"].map(start) {
        assert!(create.wait().unwrap().success());
    }
    assert_eq!(names(), "dense0\ndense1\ndense2");
    sandbox.run(&["remove", "dense1"]);
    assert!(start("d.sock").wait().unwrap().success());
    assert_eq!(names(), "dense0\ndense1\ndense2");
}

#[test]
fn in_the_foreground_a_signal_or_remove_ends_both_device_and_command() {
    let sandbox = Sandbox::new();
    let start = || -> Child {
        let flags = ["--size", "8M", "--nbd", "disk.sock", "--foreground"];
        let mut create = sandbox.command(&["create", "fore"]);
        let mut create = create.args(flags).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(create.stdout.take().unwrap()).lines();
        assert!(lines.next().unwrap().unwrap().starts_with("nbd+unix:"));
        sandbox.run(&["upgrade", "fore"]);
        assert_eq!(create.try_wait().unwrap(), None);
        create
    };
    for signal in [
        Some(Signal::INT),
        Some(Signal::TERM),
        Some(Signal::HUP),
        None,
    ] {
        let mut create = start();
        match signal {
            Some(signal) => kill(create.id().into(), signal),
            None => drop(sandbox.run(&["remove", "fore"])),
        }
        assert!(create.wait().unwrap().success());
        assert_nothing_is_left(&sandbox, "fore");
        assert!(!fs::exists(sandbox.path("disk.sock")).unwrap());
    }
}

#[test]
fn remove_ends_a_command_that_the_keeper_has_started() {
    let sandbox = Sandbox::new();
    let device = sandbox.export("stalled", &["--size", "8M"]);
    let keeper = device.figure("keeper_pid");
    // A new keeper starts `recover`. A FIFO in the record's place stalls that command before it takes a lock.
    let (record, saved) = (sandbox.path("run/stalled.json"), sandbox.path("saved.json"));
    fs::rename(&record, &saved).unwrap();
    mkfifoat(CWD, &record, Mode::RWXU).unwrap();
    kill(keeper, Signal::KILL);
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut fifo = None;
    eventually("`recover` reads the record", || {
        fifo = open(&record, flags, Mode::empty()).ok();
        fifo.is_some()
    });
    fs::rename(&saved, &record).unwrap();

    device.run("remove", &[]);
    eventually("`recover` has ended", || {
        write(fifo.as_ref().unwrap(), b" ") == Err(Errno::PIPE)
    });
    assert_nothing_is_left(&sandbox, "stalled");
}

#[test]
fn a_limit_in_percent_stays_a_percentage_after_a_restart() {
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M", "--limit", "25%"]);
    device.kill("worker_pid");
    assert_eq!(device.status()["limit_formula"], "25%");
    device.run("set", &["--limit", "64M"]);
    assert!(device.status()["limit_formula"].is_null());
    device.run("set", &["--limit", "10%"]);
    assert_eq!(device.status()["limit_formula"], "10%");
}

#[test]
fn create_prints_the_uri_of_an_export() {
    let sandbox = Sandbox::new();
    let uri = sandbox.export("disk", &["--size", "8M"]).address;
    assert!(
        uri.starts_with("nbd+unix:///") && uri.ends_with("disk.sock"),
        "{uri}"
    );
}
