//! `denseram compare`. These tests run it without root, so it creates no device. `tests/guest/compare.rs` has the rest.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::support::bench::{Outcome, assert_empty, command, report, run};
use crate::support::program::PROGRAM;
use crate::support::root::{NOBODY, is_root};

fn names(rows: &Value) -> Vec<&str> {
    let rows = rows.as_array().into_iter().flatten();
    rows.map(|row| row["name"].as_str().unwrap()).collect()
}

/// A command that runs denseram as an ordinary user. For root, it runs a copy of the program as `nobody`.
fn unprivileged(home: &Path, arguments: &str) -> std::process::Command {
    let (program, disk) = (home.join("denseram"), home.join("disk"));
    std::os::unix::fs::symlink(PROGRAM, &program).unwrap();
    std::fs::create_dir(&disk).unwrap();
    let mut command = command(&program, &disk, arguments);
    command.env("TMPDIR", &disk);
    if is_root() {
        std::fs::remove_file(&program).unwrap();
        // Copy with `cp`. If this process opened the file for writing, another test's fork could inherit the
        // descriptor, and running the copy would fail with ETXTBSY.
        let mut copy = std::process::Command::new("cp");
        assert!(copy.arg(PROGRAM).arg(&program).status().unwrap().success());
        for path in [home, &disk] {
            std::os::unix::fs::chown(path, Some(NOBODY), None).unwrap();
        }
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

#[test]
fn rows_that_cannot_run_are_skipped_with_the_reason() {
    let home = tempfile::tempdir().unwrap();
    let arguments = "compare . /proc -s 4::100 -n 1 -x 2 --min-time 0 --format json";
    let outcome = run(unprivileged(home.path(), arguments), "").succeeded();
    let results = outcome.json();
    assert_eq!(names(&results["runs"]), [".", "tmpfs"]);
    assert_eq!(names(&results["skipped"]), ["/proc", "denseram"]);
    let tmpfs = &results["runs"][1];
    assert_eq!(tmpfs["phases"].as_object().unwrap().len(), 12);
    assert_eq!(
        tmpfs["phases"]["seeks"]["repeat_rates"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_empty(&home.path().join("disk"));

    let table = report(&outcome.stdout, "text").succeeded().stdout;
    for expected in [
        "  ratio",
        "  spread",
        "RAM held",
        "Char write†",
        "denseram was skipped: making",
        "denseram was not measured, and would gain less than that.",
    ] {
        assert!(table.contains(expected), "{expected} is not in {table}");
    }
}

#[test]
fn an_interrupted_comparison_reports_and_fails() {
    let home = tempfile::tempdir().unwrap();
    let mut command = unprivileged(home.path(), "compare -s 1 -n 0 -f -x 1000 --min-time 0");
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut progress = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap() == "Measuring disk (2 of 1000)"));
    rustix::process::kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let outcome = Outcome::from(child.wait_with_output().unwrap()).failed(1, "interrupted");
    assert!(outcome.stdout.contains("\ntmpfs "), "{}", outcome.stdout);
    assert_empty(&home.path().join("disk"));
}
