//! What goes to flash, when, and within what budget.

use std::fs::{self, File};
use std::io::Read;
use std::process::Command;
use std::time::{Duration, SystemTime};

use super::assert_write_back_stops;
use crate::support::backing::export;
use crate::support::clients::{assert_holds, fill, libnbd, require_nbd_clients, text};
use crate::support::installed::mixed_image;
use crate::support::noise::noise;
use crate::support::sandbox::{MIB, Sandbox, eventually};

/// The longest run of printable characters in a file. In a gibibyte of noise it is about 20.
fn longest_text(path: &str) -> usize {
    let (mut file, zeros) = (File::open(path).unwrap(), vec![0; MIB as usize]);
    let (mut chunk, mut longest) = (zeros.clone(), 0);
    while file.read_exact(&mut chunk).is_ok() {
        if chunk != zeros {
            let runs = chunk.split(|byte| !(b' '..=b'~').contains(byte));
            longest = runs.map(<[u8]>::len).fold(longest, usize::max);
        }
    }
    longest
}

#[test]
fn the_mixed_image_goes_through_48_mib_of_ram() {
    require_nbd_clients();
    let image = mixed_image();
    let sandbox = Sandbox::new();
    let flags = "--size 1G --limit 48M --backing flash --backing-size 512M";
    let device = sandbox.export("disk", &flags.split(' ').collect::<Vec<_>>());
    let mut peak = 0;
    let compare = ["compare", "-q", "-f", "raw", "-F", "raw"];
    for (program, flags) in [("nbdcopy", &[][..]), ("qemu-img", &compare)] {
        let mut client = Command::new(program);
        client.args(flags).args([&image, &device.address]);
        let mut client = client.spawn().unwrap();
        while client.try_wait().unwrap().is_none() {
            peak = peak.max(device.kernel_bytes());
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(client.wait().unwrap().success(), "{program}");
    }
    let written = device.figure("backing_written_bytes") as f64;
    let share = written / fs::metadata(&image).unwrap().len() as f64;
    println!("measured: {peak} bytes of RAM at most; {share:.3} of the data written to flash");
    assert!((24 * MIB..=53 * MIB).contains(&peak));
    assert!(share > 0.0 && share <= 0.30);
    assert!(longest_text(&sandbox.path("flash")) < 40);
    // Ignore warnings about cgroups: whether the device can leave its creator's cgroup depends on the
    // machine.
    let mut warnings = device.status()["warnings"].as_array().unwrap().clone();
    warnings.retain(|warning| {
        !["its creator", "a container"]
            .iter()
            .any(|owner| warning.to_string().contains(owner))
    });
    assert!(warnings.is_empty(), "{warnings:?}");
}

#[test]
fn writeback_empties_ram_under_a_new_key_each_time() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    // These pages are stored uncompressed, so only encryption can hide the text at their start.
    let mut pages = noise(16 * MIB);
    for page in pages.chunks_mut(4096) {
        page[..44].copy_from_slice(b"The quick brown fox jumps over the lazy dog.");
    }
    let [first, second] = [(); 2].map(|()| {
        let device = export(&sandbox, "flash", &["--backing-size", "24M"]);
        assert_eq!(device.figure("data_bytes"), 0);
        let data = fill(&device, &pages);
        device.run("writeback", &[]);
        assert_eq!((device.pages("raw"), device.pages("flash")), (4096, 0));

        device.run("writeback", &["--all"]);
        assert_eq!((device.pages("raw"), device.pages("flash")), (0, 4096));
        assert!(device.run("status", &[]).contains(" 0.00 bytes of data"));
        eventually("the memory came back", || device.kernel_bytes() < 8 * MIB);
        assert_holds(&device, &data);
        assert!(longest_text(&sandbox.path("flash")) < 40);
        device.run("remove", &[]);
        fs::read(sandbox.path("flash")).unwrap()
    });
    let equal = first
        .iter()
        .zip(&second)
        .filter(|(a, b)| a == b && **a != 0);
    assert!(equal.count() < pages.len() / 100);
}

#[test]
fn writeback_takes_idle_pages_and_those_read_often_come_back() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = export(&sandbox, "flash", &[]);
    let data = fill(&device, &text(4 * MIB));
    eventually("the pages were idle", || {
        device.run("writeback", &["--idle", "1s"]);
        device.pages("flash") == 1024
    });
    libnbd(&device, "for _ in range(10): h.pread(4096, 8192)");
    assert_eq!((device.pages("hot"), device.pages("flash")), (1, 1023));
    assert_holds(&device, &data);
}

#[test]
fn a_lowered_limit_spills_what_no_longer_fits() {
    require_nbd_clients();
    let sandbox = Sandbox::new();
    let device = export(&sandbox, "flash", &[]);
    let data = fill(&device, &noise(32 * MIB));
    assert_eq!(device.figure("backing_written_bytes"), 0);
    device.run("set", &["--limit", "16M"]);
    eventually("it was within the limit", || {
        device.kernel_bytes() <= 16 * MIB
    });
    assert_holds(&device, &data);
}

#[test]
fn the_write_budget_outlives_the_device_and_is_exceeded_only_when_ram_is_full() {
    require_nbd_clients();
    // The budget starts anew at midnight, UTC.
    let left = 86_400 - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400;
    if left < 120 {
        std::thread::sleep(Duration::from_secs(left));
    }
    let sandbox = Sandbox::new();
    let device = export(&sandbox, "flash", &["--write-budget", "4M/day"]);
    let data = fill(&device, &noise(8 * MIB));
    assert_write_back_stops(&sandbox, "write budget is spent");
    assert!((3 * MIB..=4 * MIB).contains(&device.figure("backing_written_bytes")));
    assert_holds(&device, &data);
    let spent = device.figure("backing_written_today_bytes");
    device.run("remove", &[]);

    let device = export(&sandbox, "flash", &["--write-budget", "4M"]);
    assert!((spent..=4 * MIB).contains(&device.figure("backing_written_today_bytes")));
    fill(&device, &noise(8 * MIB));
    assert_write_back_stops(&sandbox, "write budget is spent");
    assert_eq!(device.figure("backing_written_bytes"), 0);
    device.run("set", &["--write-budget", "13M"]);
    device.run("writeback", &["--all"]);
    assert!(!device.warns("budget"));

    device.run("set", &["--limit", "16M"]);
    let data = fill(&device, &noise(32 * MIB));
    assert!(device.warns("write budget is exceeded"));
    assert_holds(&device, &data);
}
