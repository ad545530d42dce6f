//! The real program's NBD export, with real clients.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use crate::support::clients::{assert_holds, libnbd, require_nbd_clients, tool};
use crate::support::installed::{PYTHON, mixed_image};
use crate::support::program::{PROGRAM, succeed};
use crate::support::root::{NOBODY, is_root};
use crate::support::sandbox::{Device, MIB, Sandbox, eventually};

/// A running `nbd_model.py` that has completed its first 1,000 requests.
struct Model(Child);

impl Model {
    fn start(device: &Device, seed: &str, replies: &str) -> Self {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/nbd_model.py");
        let mut command = Command::new(PYTHON);
        command.args([script, &device.address, seed, replies]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut model = Self(command.spawn().unwrap());
        let mut lines = BufReader::new(model.0.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().expect("the model failed").unwrap(), "ready");
        model
    }

    fn finish(mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

#[test]
fn the_mixed_image_goes_through_nbdcopy_and_qemu_img() {
    require_nbd_clients();
    let image = mixed_image();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "1G"]);
    let (uri, bytes) = (&device.address, fs::metadata(&image).unwrap().len());
    let empty = device.kernel_bytes();
    assert!(empty <= 5 * MIB, "an empty device costs {empty} bytes");

    tool("nbdcopy", &[&image, uri]);
    assert_holds(&device, &image);
    assert!(device.kernel_bytes() < bytes / 2);

    libnbd(&device, "h.trim(h.get_size(), 0)");
    assert_eq!(device.figure("data_bytes"), 0);
    eventually("the memory came back", || {
        device.kernel_bytes() < empty + 3 * MIB
    });

    let convert = ["convert", "-n", "-W", "-f", "raw", "-O", "raw"];
    tool("qemu-img", &[&convert[..], &[&image, uri]].concat());
    let copy = sandbox.path("copy.img");
    tool("nbdcopy", &[uri, &copy]);
    tool("cmp", &["-n", &bytes.to_string(), &image, &copy]);
}

#[test]
fn libnbd_agrees_with_a_byte_array_while_the_device_is_upgraded() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let unix = sandbox.export("unix", &["--size", "8M"]);
    let tcp = sandbox.create("tcp", &["--size", "8M", "--nbd", "127.0.0.1:0"]);
    for (device, seed, replies) in [(unix, "1", "structured"), (tcp, "2", "simple")] {
        let model = Model::start(&device, seed, replies);
        for _ in 0..5 {
            let worker = device.figure("worker_pid");
            device.run("upgrade", &[]);
            assert_ne!(device.figure("worker_pid"), worker);
        }
        sandbox.refuse(&["remove", &device.name], 1, "in use");
        model.finish();
    }
}

#[test]
fn a_deep_queue_of_large_writes_outlives_upgrades() {
    require_nbd_clients();
    let image = mixed_image();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "1G", "--algorithm", "lz4"]);
    let mut copy = Command::new("nbdcopy");
    copy.args(["--connections=4", "--threads=4", &image, &device.address]);
    let mut copy = copy.spawn().unwrap();
    eventually("the copy began", || device.figure("data_bytes") > 0);
    device.run("upgrade", &[]);
    while copy.try_wait().unwrap().is_none() {
        device.run("upgrade", &[]);
    }
    assert!(copy.wait().unwrap().success());
    assert_holds(&device, &image);
}

#[test]
fn libnbd_sees_every_feature_and_gets_errors_for_bad_requests() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "1M"]);
    let named = device.address.replace(":///", ":///disk");
    assert_eq!(tool("nbdinfo", &["--size", &named]), MIB.to_string());
    assert!(tool("nbdinfo", &["--list", &device.address]).contains("export=\"disk\""));
    for feature in ["trim", "zero", "fast-zero", "flush", "fua", "multi-conn"] {
        tool("nbdinfo", &["--can", feature, &device.address]);
    }
    let script = "
h.set_strict_mode(0)
end = h.get_size()
h.pwrite(b'kept', end - 4)
for request, *arguments in [
    (h.pread, 2, end - 1), (h.pwrite, b'spill', end - 4), (h.zero, 5, end - 4),
    (h.trim, 5, end - 4), (h.pread, 1, 0, 0x80), (h.cache, 1, 0),
]:
    try:
        request(*arguments)
    except nbd.Error as error:
        print(error.errno, end=' ')
print(h.pread(4, end - 4).decode())";
    let errors = "EINVAL ENOSPC ENOSPC EINVAL EINVAL EINVAL kept";
    assert_eq!(libnbd(&device, script), errors);
}

#[test]
fn an_export_has_exactly_the_size_asked_for() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "2000003"]);
    assert_eq!(tool("nbdinfo", &["--size", &device.address]), "2000003");
    libnbd(&device, "h.pwrite(b'the end', 2000003 - 7)");
    for verb in ["compact", "upgrade", "check"] {
        device.run(verb, &[]);
    }
    let script = "print(h.get_size(), h.pread(7, 2000003 - 7).decode())";
    assert_eq!(libnbd(&device, script), "2000003 the end");
}

#[test]
fn at_the_limit_writes_get_no_space_and_resume_after_a_trim() {
    require_nbd_clients();
    let image = mixed_image();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "1G", "--limit", "48M"]);
    libnbd(&device, "h.pwrite(b'old data' * 512, 1000 << 20)");
    let mut copy = Command::new("nbdcopy");
    copy.args(["--connections=4", "--threads=4", &image, &device.address]);
    let mut copy = copy.stderr(Stdio::piped()).spawn().unwrap();
    let mut peak = 0;
    while copy.try_wait().unwrap().is_none() {
        peak = peak.max(device.kernel_bytes());
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    let complaint = String::from_utf8(copy.wait_with_output().unwrap().stderr).unwrap();
    assert!(complaint.contains("No space left"), "{complaint}");
    assert!(
        (24 * MIB..=53 * MIB).contains(&peak),
        "it cost {peak} bytes"
    );
    let script = "
import os
h.trim(900 << 20, 0)
noise = os.urandom(16 << 20)
h.pwrite(noise, 0)
print(h.pread(len(noise), 0) == noise, h.pread(4096, 1000 << 20) == b'old data' * 512)";
    assert_eq!(libnbd(&device, script), "True True");
}

#[test]
fn reads_from_flash_reach_both_kinds_of_client() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let backing = [
        "--backing",
        &sandbox.path("flash"),
        "--backing-size",
        "128M",
    ];
    let sizes = ["--size", "40M", "--limit", "16M"];
    let device = sandbox.export("disk", &[sizes, backing].concat());
    let script = "
import os
noise = os.urandom(h.get_size())
h.pwrite(noise, 0)
simple = nbd.NBD()
simple.set_request_structured_replies(False)
simple.connect_uri(h.get_uri())
for client in h, simple:
    print(client.pread(len(noise) - 7, 7) == noise[7:], client.pread(9, 5) == noise[5:14])";
    assert_eq!(libnbd(&device, script), "True True\nTrue True");
    assert!(device.figure("backing_read_pages") > 0);
}

#[test]
fn a_client_reconnects_to_every_answered_write_after_a_kill() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "256M"]);
    for round in 0..3 {
        let worker = device.figure("worker_pid");
        let script = format!(
            "
import os, random, threading
uri, answered = h.get_uri(), {{}}
try:
    for count in range(10**9):
        if count == 100:
            threading.Timer(0.01 * {round}, os.kill, ({worker}, 9)).start()
        offset, data = count % 4000 * 60_000, random.randbytes(600) * 100
        answered.pop(offset, None)
        h.pwrite(data, offset)
        answered[offset] = data
except nbd.Error:
    h = nbd.NBD()
    h.connect_uri(uri)
for offset, data in answered.items():
    assert h.pread(len(data), offset) == data
print(len(answered) >= 100)"
        );
        assert_eq!(libnbd(&device, &script), "True");
        assert_ne!(device.figure("worker_pid"), worker);
    }
}

#[test]
fn an_export_needs_no_privileges_and_is_private_to_its_owner() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let (home, program) = (sandbox.path(""), sandbox.path("denseram"));
    // The user `nobody` may be unable to read the build directory.
    tool("cp", &[PROGRAM, &program]);
    let user = is_root().then_some(NOBODY);
    chown(&home, user, user).unwrap();
    let as_user = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&home);
        command.env("DENSERAM_RUNTIME_DIR", sandbox.path("run"));
        if let Some(user) = user {
            command.uid(user).gid(user);
        }
        succeed(&mut command)
    };
    let uri = as_user(
        &program,
        &["create", "disk", "--size", "8M", "--nbd", "disk.sock"],
    );
    let socket = sandbox.path("disk.sock");
    let facts = fs::metadata(&socket).unwrap();
    assert!(facts.uid() != 0 && facts.mode() & 0o777 == 0o600);
    let script = "h.pwrite(b'mine', 5); print(h.pread(4, 5).decode())";
    assert_eq!(
        as_user(PYTHON, &["-m", "nbd", "-u", &uri, "-c", script]),
        "mine"
    );
    as_user(&program, &["remove", "disk"]);
    assert!(!fs::exists(socket).unwrap());
}
