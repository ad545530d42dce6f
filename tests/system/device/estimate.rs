//! `denseram estimate`, beside what a device really takes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::clients::{require_nbd_clients, text, tool};
use crate::support::installed::{mixed_image, require_program};
use crate::support::noise::noise;
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{NOBODY, require_root};
use crate::support::sandbox::{MIB, Sandbox, eventually, fail};

fn estimate(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    serde_json::from_str(&sandbox.run(&[&["estimate", "--json"], arguments].concat())).unwrap()
}

fn memory(estimate: &Value, device: &str) -> u64 {
    estimate[device]["memory_bytes"].as_u64().unwrap()
}

#[test]
fn real_pages_cost_what_was_estimated() {
    require_nbd_clients();
    let image = mixed_image();
    let (sandbox, mut pages) = (Sandbox::new(), vec![0; 14 * MIB as usize]);
    File::open(image).unwrap().read_exact(&mut pages).unwrap();
    fs::write(sandbox.path("pages"), pages).unwrap();
    let estimated = estimate(&sandbox, &["pages", "--size", "64M"]);
    assert_eq!(estimated["data_bytes"], 14 * MIB);
    assert!(memory(&estimated, "zram_zstd") < memory(&estimated, "zram_lz4"));

    let device = sandbox.export("disk", &["--size", "64M"]);
    tool("nbdcopy", &[&sandbox.path("pages"), &device.address]);
    device.run("compact", &[]);
    // The device frees its buffers a moment after `compact` returns.
    eventually(&format!("it came within a tenth of {estimated}"), || {
        let ratio = memory(&estimated, "denseram") as f64 / device.figure("memory_bytes") as f64;
        (0.9..1.1).contains(&ratio)
    });
}

/// A process that holds a file's bytes in its heap until it is dropped.
struct Holder(Child);

impl Holder {
    fn of(file: &str) -> Self {
        let script =
            "import sys; held = open(sys.argv[1], 'rb').read(); print(flush=True); input()";
        let mut command = Command::new(require_program("python3"));
        command
            .args(["-c", script, file])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        BufReader::new(child.stdout.as_mut().unwrap())
            .lines()
            .next();
        Self(child)
    }

    fn anonymous_bytes(&self) -> u64 {
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.0.id())).unwrap();
        let mut words = rollup
            .split_whitespace()
            .skip_while(|&it| it != "Anonymous:");
        words.nth(1).unwrap().parse::<u64>().unwrap() << 10
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn estimate_reads_a_processs_memory_but_not_another_users_as_root() {
    require_root();
    let sandbox = Sandbox::new();
    fs::write(
        sandbox.path("held"),
        [noise(2 * MIB), text(4 * MIB)].concat(),
    )
    .unwrap();
    let holder = Holder::of(&sandbox.path("held"));
    let pid = holder.0.id().to_string();
    let estimated = estimate(&sandbox, &["--pid", &pid]);
    let (data, held) = (
        estimated["data_bytes"].as_u64().unwrap(),
        holder.anonymous_bytes(),
    );
    assert!(data.abs_diff(held) < MIB, "{data} of {held}");
    let stored =
        memory(&estimated, "denseram") - estimated["denseram"]["fixed_bytes"].as_u64().unwrap();
    assert!((2 * MIB..data * 2 / 3).contains(&stored), "{estimated}");

    // The holder is this process's child.
    let family = estimate(
        &sandbox,
        &["--pid", &std::process::id().to_string(), "--ram", "1G"],
    );
    assert!(family["sources"].as_u64() >= Some(2), "{family}");
    for device in ["denseram", "denseram_under_pressure", "zram_zstd"] {
        assert_eq!(family[device]["size_bytes"], 4096 * MIB);
    }

    let program = sandbox.path("denseram");
    succeed(Command::new("cp").args([PROGRAM, &program]));
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = sandbox.program(&program, &["estimate", "--pid", &pid]);
    fail(
        command.uid(NOBODY),
        1,
        "in 1 process that only root may read",
    );
}
