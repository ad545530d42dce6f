//! A backing store that is full, damaged, failing, stalled or gone.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use rustix::process::Signal;

use super::assert_write_back_stops;
use crate::support::backing::export;
use crate::support::clients::{assert_holds, fill, libnbd, require_nbd_clients};
use crate::support::noise::noise;
use crate::support::root::require_root_fuse_and_loop;
use crate::support::sandbox::{Device, MIB, Sandbox, eventually, kill};

/// Returns the numbers of the pages whose reads fail with EIO. All other pages must match the file `data`.
#[track_caller]
fn unreadable_pages(device: &Device, data: &str) -> Vec<u64> {
    let script = format!(
        "
data = open('{data}', 'rb').read()
for offset in range(0, len(data), 4096):
    try:
        assert h.pread(4096, offset) == data[offset:offset + 4096], offset
    except nbd.Error as error:
        assert error.errno == 'EIO', error
        print(offset // 4096)"
    );
    let pages = libnbd(device, &script);
    pages.lines().map(|page| page.parse().unwrap()).collect()
}

/// Writes 4 MiB, with the first 2 MiB on flash and the rest in RAM. Returns the path of a file with the same
/// data.
fn half_on_flash(device: &Device) -> String {
    let data = fill(device, &noise(4 * MIB));
    device.run("writeback", &["--all"]);
    libnbd(device, "h.pwrite(h.pread(2 << 20, 2 << 20), 2 << 20)");
    assert_eq!(device.pages("flash"), 512);
    data
}

/// A denseram block device that plays a flash card. It counts its requests, and can be made to fail or stall.
/// It needs a separate sandbox, because denseram refuses a backing store that is one of its own devices.
fn card<'a>(slot: &'a Sandbox, more: &[&str]) -> Device<'a> {
    let flags = ["--size", "64M", "--attach", "fuse", "--algorithm", "lz4"];
    slot.create("card", &[&flags, more].concat())
}

/// Until a `Stall` is dropped, the card answers no request.
struct Stall {
    worker: u64,
    in_flight: String,
}

impl Stall {
    fn new(card: &Device) -> Self {
        let worker = card.figure("worker_pid");
        kill(worker, Signal::STOP);
        let in_flight = card.address.replace("/dev/", "/sys/block/") + "/inflight";
        Self { worker, in_flight }
    }

    fn holds_a_request(&self) -> bool {
        let counts = fs::read_to_string(&self.in_flight).unwrap();
        counts.split_whitespace().any(|count| count != "0")
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        kill(self.worker, Signal::CONT);
    }
}

#[test]
fn with_flash_and_ram_full_writes_get_no_space_and_resume_after_a_trim() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = export(
        &sandbox,
        "flash",
        &["--backing-size", "8M", "--limit", "16M"],
    );
    let data = fill(&device, &noise(8 * MIB));
    assert_write_back_stops(&sandbox, "the backing store is full");
    let overflow = "
import os
try:
    h.pwrite(os.urandom(16 << 20), 8 << 20)
except nbd.Error as error:
    print(error.errno)";
    assert_eq!(libnbd(&device, overflow), "ENOSPC");
    assert!(device.warns("the backing store could take no more"));
    assert_eq!(unreadable_pages(&device, &data), [0; 0]);

    libnbd(&device, "h.trim(h.get_size(), 0)");
    assert_holds(&device, &fill(&device, &noise(9 * MIB)));
}

#[test]
fn flipped_bits_and_truncation_fail_only_their_pages() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = export(&sandbox, "flash", &[]);
    let data = half_on_flash(&device);
    let flash = File::options()
        .read(true)
        .write(true)
        .open(sandbox.path("flash"));
    let flash = flash.unwrap();
    for offset in [MIB + 100, 2 * MIB + 100] {
        let mut byte = [0];
        flash.read_exact_at(&mut byte, offset).unwrap();
        flash.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    }
    flash.sync_all().unwrap();
    let damaged = unreadable_pages(&device, &data);
    assert_eq!(damaged.len(), 2);
    assert!(device.figure("damaged_reads") >= 2 && device.warns("damaged page"));

    flash.set_len(2 * MIB).unwrap();
    let lost = unreadable_pages(&device, &data);
    assert!((200..400).contains(&lost.len()) && lost.iter().all(|&page| page < 512));
    assert!(device.figure("backing_errors") > 0 && device.warns("is failing"));
    assert_holds(&device, &fill(&device, &noise(4 * MIB)));
}

#[test]
fn a_deleted_file_goes_on_working() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = export(&sandbox, "flash", &[]);
    let data = half_on_flash(&device);
    fs::remove_file(sandbox.path("flash")).unwrap();
    device.kill("worker_pid");
    device.run("writeback", &["--all"]);
    assert!(device.warns("path is gone"));
    assert_holds(&device, &data);
}

#[test]
fn pages_stay_in_ram_until_a_failing_backing_store_recovers_as_root() {
    require_root_fuse_and_loop();
    require_nbd_clients();
    let (slot, sandbox) = (Sandbox::new(), Sandbox::new());
    let card = card(&slot, &["--limit", "12M"]);
    let device = export(&sandbox, &card.address, &[]);
    let data = fill(&device, &noise(16 * MIB));
    assert_write_back_stops(&sandbox, "the backing store gives errors");
    assert!(device.figure("backing_errors") > 0 && device.warns("is failing"));
    assert!(device.pages("flash") > 0 && device.pages("raw") > 0);
    assert_holds(&device, &data);

    card.run("set", &["--limit", "none"]);
    eventually("write-back worked again", || {
        let write_back = sandbox.command(&["writeback", "disk", "--all"]).output();
        write_back.unwrap().status.success()
    });
    assert!(device.pages("flash") == 4096 && !device.warns("is failing"));
    assert_holds(&device, &data);
}

#[test]
fn a_disk_gets_large_writes_and_discards_as_root() {
    require_root_fuse_and_loop();
    require_nbd_clients();
    let (slot, sandbox) = (Sandbox::new(), Sandbox::new());
    let card = card(&slot, &[]);
    let device = export(&sandbox, &card.address, &[]);
    fill(&device, &noise(16 * MIB));
    device.run("writeback", &["--all"]);
    let seen = |field| card.status()["writes"][field].as_u64().unwrap();
    assert!(seen("bytes") / seen("requests") >= 64 << 10);
    // The first 8,192 bytes of the header are written before the device starts to count.
    assert_eq!(seen("bytes") - 8192, device.figure("backing_written_bytes"));

    libnbd(&device, "h.trim(h.get_size(), 0)");
    eventually("the disk was told", || card.figure("data_bytes") < MIB);
}

#[test]
fn ram_is_served_while_a_disk_stalls_and_after_it_has_gone_as_root() {
    require_root_fuse_and_loop();
    require_nbd_clients();
    let (slot, sandbox) = (Sandbox::new(), Sandbox::new());
    let card = card(&slot, &[]);
    let device = export(&sandbox, &card.address, &[]);
    let data = half_on_flash(&device);
    let others = ["standby_pid", "keeper_pid"].map(|process| card.figure(process));
    let stall = Stall::new(&card);
    let script = format!(
        "
import os, signal
signal.alarm(60)
slow = [h.aio_pread(nbd.Buffer(4096), page << 16) for page in range(32)]
while open('{}').read().split()[0] == '0':
    h.poll(1)
in_ram = open('{data}', 'rb').read()[2 << 20:]
h.pwrite(in_ram, 2 << 20)
print(h.pread(2 << 20, 2 << 20) == in_ram, any(map(h.aio_command_completed, slow)), flush=True)
os._exit(0)",
        stall.in_flight
    );
    assert_eq!(libnbd(&device, &script), "True False");

    others.iter().for_each(|&pid| kill(pid, Signal::STOP));
    others.iter().for_each(|&pid| kill(pid, Signal::KILL));
    kill(stall.worker, Signal::KILL);
    std::mem::forget(stall);
    assert_eq!(unreadable_pages(&device, &data), Vec::from_iter(0..512));
    assert!(device.warns("is failing"));
    assert_eq!(device.figure("restarts"), 0);
}

#[test]
fn kills_in_mid_write_back_lose_nothing_as_root() {
    require_root_fuse_and_loop();
    require_nbd_clients();
    let (slot, sandbox) = (Sandbox::new(), Sandbox::new());
    let card = card(&slot, &[]);
    let device = export(&sandbox, &card.address, &[]);
    let data = fill(&device, &noise(48 * MIB));
    let mut stall = Stall::new(&card);
    let mut write_back = sandbox.command(&["writeback", "disk", "--all"]);
    let mut write_back = write_back.stderr(Stdio::null()).spawn().unwrap();
    let mut has_ended = || write_back.try_wait().unwrap().is_some();
    for _ in 0..8 {
        eventually("a write was under way", || {
            stall.holds_a_request() || has_ended()
        });
        let (worker, before) = (device.figure("worker_pid"), device.pages("flash"));
        kill(worker, Signal::KILL);
        drop(stall);
        eventually("the next worker went on", || {
            device.figure("worker_pid") != worker && (device.pages("flash") > before || has_ended())
        });
        stall = Stall::new(&card);
    }
    drop(stall);
    assert!(write_back.wait().unwrap().success());
    assert_eq!(device.pages("flash"), 48 * 256);
    assert_holds(&device, &data);
}

#[test]
fn check_reads_every_page_and_names_the_first_that_is_damaged() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let backing = sandbox.path("flash");
    let device = sandbox.export(
        "d",
        &[
            "--size",
            "16M",
            "--backing",
            &backing,
            "--backing-size",
            "16M",
        ],
    );
    let data = half_on_flash(&device);
    assert!(
        device
            .run("check", &[])
            .contains("all 1024 pages read back")
    );
    assert_eq!(device.pages("flash"), 512, "checking moved pages");

    let file = File::options().write(true).open(&backing).unwrap();
    file.write_all_at(&[0x55; 8192], MIB + 100_000).unwrap();
    file.sync_all().unwrap();
    let output = sandbox.command(&["check", "d", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let unreadable = unreadable_pages(&device, &data);
    let expected = serde_json::json!({
        "violation": null,
        "pages": 1024,
        "unreadable_pages": unreadable.len(),
        "first_unreadable_offset": unreadable[0] * 4096,
    });
    assert_eq!(report, expected);

    libnbd(&device, "h.trim(2 << 20, 0)");
    assert!(device.run("check", &[]).contains("all 512 pages read back"));
}
