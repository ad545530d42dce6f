//! Tests ublk and swap on a real kernel. Each test runs a script from this directory in a throwaway QEMU guest,
//! which has 256 MiB of RAM unless the test says otherwise.
//!
//! `tools/test` runs them with `cargo test --profile quick --test guest`. `tools/test --all` adds the ignored ones.

// Only the helper files that this program uses in full, so that the compiler reports unused helpers.
#[path = "../support"]
mod support {
    pub mod installed;
    pub mod program;
}

mod compare;

use std::process::Command;

use crate::support::installed::{PYTHON, mixed_image, require_program};
use crate::support::program::{PROGRAM, succeed};

const WITH_EXT4: [&str; 10] = [
    "--with",
    "ipcrm",
    "--flash",
    "fast",
    "--with",
    "mkfs.ext4",
    "--with",
    "e2fsck",
    "--file",
    "/etc/mke2fs.conf",
];

const BOTH_ROUTES: [&str; 2] = ["WITHOUT=ublk", "WITHOUT=-"];

const TWO_FLASHES: [&str; 4] = ["--flash", "fast", "--flash", "fast"];

/// 768 MiB is about the least RAM at which the per-processor lists of free pages reach their full size. Huge
/// pages are off, because they would raise the watermarks far above the size of those lists.
const LARGE_PAGE_LISTS: [&str; 4] = [
    "--memory",
    "768",
    "--boot-arg",
    "transparent_hugepage=never",
];

/// Three memory zones, of which the highest has most of the RAM. The IOMMU is off, because its bounce buffers
/// would take 64 MiB.
const THREE_ZONES: [&str; 8] = [
    "--memory",
    "384",
    "--qemu-arg",
    "-machine",
    "--qemu-arg",
    "max-ram-below-4g=128M",
    "--boot-arg",
    "iommu=off",
];

fn run(script: &str, processors: &str, options: &[&str]) {
    require_program("qemu-system-x86_64");
    mixed_image();
    assert!(
        !PROGRAM.ends_with("/debug/denseram"),
        "a debug build is too slow for the emulated guest; pass --profile quick"
    );
    assert_eq!(
        std::env::consts::ARCH,
        "x86_64",
        "the guest runs this build of denseram; run these tests on an x86-64 machine"
    );
    let mut guest = Command::new("tools/vm/guest");
    guest
        .args([
            "--denseram",
            PROGRAM,
            "--cpus",
            processors,
            "--timeout",
            "600",
        ])
        .args(options);
    println!("{}", succeed(guest.arg(format!("tests/guest/{script}.sh"))));
}

fn run_on_both_routes(script: &str, processors: &str, options: &[&str]) {
    for without in BOTH_ROUTES {
        run(script, processors, &[options, &["--set", without]].concat());
    }
}

/// Defines two tests for each script: on one processor and on two. Emulation is slow, so at least one of the
/// two is ignored unless `tools/test --all` runs it.
macro_rules! in_the_guest {
    ($($name:ident: $script:literal $options:expr, $(#[$one:meta])? 1, $(#[$two:meta])? 2;)*) => {$(
        mod $name {
            #[test]
            $(#[$one])?
            fn on_one_processor() {
                super::run($script, "1", &$options);
            }

            #[test]
            $(#[$two])?
            fn on_two_processors() {
                super::run($script, "2", &$options);
            }
        }
    )*};
}

in_the_guest! {
    below_the_floor: "below-the-floor" [], 1, #[ignore = "slow"] 2;
    by_hand: "by-hand" super::WITH_EXT4, 1, #[ignore = "slow"] 2;
    by_hand_without_ublk: "by-hand" [&super::WITH_EXT4[..], &["--set", "WITHOUT=ublk,btf"]].concat(), #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    cgroups: "cgroups" [], 1, #[ignore = "slow"] 2;
    crashes: "crashes" [], 1, #[ignore = "slow"] 2;
    dead_slots: "dead-slots" ["--flash", "fast", "--with", "/sbin/swapon"], 1, #[ignore = "slow"] 2;
    disk: "disk" super::WITH_EXT4, #[ignore = "slow"] 1, 2;
    disk_swap: "disk-swap" ["--flash", "fast"], 1, #[ignore = "slow"] 2;
    disk_swap_without_btf: "disk-swap" ["--flash", "fast", "--set", "WITHOUT=ublk,btf"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    flash: "flash" ["--flash", "emmc"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    flash_file: "flash-file" ["--flash", "fast", "--with", "mkfs.ext4", "--file", "/etc/mke2fs.conf"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    hibernation: "hibernation" ["--flash", "fast"], 1, #[ignore = "slow"] 2;
    hibernation_without_ublk: "hibernation" ["--flash", "fast", "--set", "WITHOUT=ublk,btf"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    hung_flash: "hung-flash" [], 1, #[ignore = "slow"] 2;
    killed: "killed" super::WITH_EXT4, 1, #[ignore = "slow"] 2;
    killed_without_ublk: "killed" [&super::WITH_EXT4[..], &["--set", "WITHOUT=ublk"]].concat(), #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    memory_plan: "memory-plan" ["--flash", "fast"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    mounts: "mounts" super::WITH_EXT4, 1, #[ignore = "slow"] 2;
    mounts_without_ublk: "mounts" [&super::WITH_EXT4[..], &["--set", "WITHOUT=ublk"]].concat(), #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    nbd_device: "nbd-device" super::WITH_EXT4, 1, #[ignore = "slow"] 2;
    neighbours: "neighbours" ["--with", "setpriv"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    no_probe: "no-probe" [], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    overwrite: "overwrite" super::WITH_EXT4, 1, #[ignore = "slow"] 2;
    overwrite_without_ublk: "overwrite" [&super::WITH_EXT4[..], &["--set", "WITHOUT=ublk"]].concat(), #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    running_out: "running-out" ["--memory", "192"], 1, #[ignore = "slow"] 2;
    running_out_slowly: "running-out" ["--memory", "192", "--set", "SLOW=yes"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    spent_ballast: "spent-ballast" [], 1, #[ignore = "slow"] 2;
    spent_ballast_without_ublk: "spent-ballast" ["--set", "WITHOUT=ublk"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    starved_restarts: "starved-restarts" ["--flash", "fast"], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    suspend: "suspend" [], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    swap: "swap" [], 1, #[ignore = "slow"] 2;
    swapoff: "swapoff" [], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
    swapoff_without_ublk: "swapoff" ["--set", "WITHOUT=ublk"], 1, #[ignore = "slow"] 2;
    zswap_and_huge_pages: "zswap-and-huge-pages" [], #[ignore = "slow"] 1, #[ignore = "slow"] 2;
}

#[test]
#[ignore = "slow"]
fn kept_directories_on_f2fs() {
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/kept_model.py");
    let library = succeed(
        Command::new(PYTHON).args(["-c", "import os; print(os.path.dirname(os.__file__))"]),
    );
    let setting = format!("MODEL={model}");
    let mut options = vec![
        "--memory", "1024", "--set", &setting, "--file", model, "--file", &library,
    ];
    for program in [PYTHON, "mkfs.f2fs", "chattr", "mount", "umount", "strace"] {
        options.extend(["--with", program]);
    }
    run("kept-f2fs", "1", &[&options[..], &WITH_EXT4].concat());
}

#[test]
fn hotplug() {
    run("hotplug", "2", &LARGE_PAGE_LISTS);
}

#[test]
#[ignore = "slow"]
fn page_lists_on_four_processors() {
    run_on_both_routes("page-lists", "4", &LARGE_PAGE_LISTS);
}

#[test]
#[ignore = "slow"]
fn moving_from_zram() {
    run_on_both_routes("from-zram", "1", &["--with", "/sbin/swapon"]);
}

#[test]
fn a_drained_zone() {
    run("zones", "2", &THREE_ZONES);
}

#[test]
#[ignore = "slow"]
fn faults_beside_a_drained_zone() {
    let options = [&THREE_ZONES[..], &["--set", "FAULTS=yes"]];
    run_on_both_routes("zones", "2", &options.concat());
}

/// `tools/tests/kernels` runs the same script on many more kernels.
#[test]
fn a_kernel_that_is_too_old_for_ublk() {
    run("kernels", "1", &["--kernel", "6.1"]);
}

#[test]
#[ignore = "slow"]
fn a_kernel_without_ublk_or_btf() {
    run("kernels", "1", &["--set", "WITHOUT=ublk,btf"]);
}

#[test]
#[ignore = "slow, and fetches another kernel"]
fn neighbours_on_the_newest_kernel() {
    run(
        "neighbours",
        "1",
        &["--kernel", "newest", "--with", "setpriv"],
    );
}

#[test]
#[ignore = "slow, and fetches another kernel"]
fn no_probe_on_the_newest_kernel() {
    run("no-probe", "1", &["--kernel", "newest"]);
}

/// Debian's older kernels for x86-64 have no CMA.
#[test]
#[ignore = "slow, and fetches another kernel"]
fn much_cma_on_the_newest_kernel() {
    let kernel = ["--kernel", "newest", "--boot-arg", "cma=96M@100M nokaslr"];
    run_on_both_routes("cma", "2", &kernel);
    run_on_both_routes("cma-upgrade", "2", &[kernel, TWO_FLASHES].concat());
}

/// Runs with pages of 16 KiB, where each of the kernel's allocations takes the most memory. The name of a
/// test that calls this must contain `on_arm64`, so that `tools/test --all` can leave the test out.
fn run_on_arm64(script: &str, processors: &str, without: &str) {
    let program = "target/aarch64-unknown-linux-gnu/release/denseram";
    assert!(
        std::path::Path::new(program).exists(),
        "this test needs {program}; CONTRIBUTING.md says how to build it and install its emulator"
    );
    let machine = ["--denseram", program, "--arch", "arm64-16k"];
    let options = [&machine[..], &TWO_FLASHES, &["--set", without]];
    run(script, processors, &options.concat());
}

#[test]
#[ignore = "slow, and needs the arm64 program and its emulator"]
fn nbd_replies_with_cma_on_arm64() {
    run_on_arm64("cma-replies", "2", "WITHOUT=ublk");
}

#[test]
#[ignore = "slow, and needs the arm64 program and its emulator"]
fn zswap_on_arm64() {
    for without in BOTH_ROUTES {
        run_on_arm64("zswap", "1", without);
    }
}
