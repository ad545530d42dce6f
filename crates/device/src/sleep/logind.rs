//! Shows logind the kernel's sleep states as they will be once our swap is paused.
//!
//! logind refuses to hibernate, before it starts any unit, unless `/sys/power/state` lists `disk`. It has no
//! setting for that, and the kernel hides the word while our keeper forbids hibernation. So we mount the
//! [earlier contents](power_files) over the files, in logind's own mount namespace. logind only reads them.
//! `systemd-sleep`, which writes them, and every other program see the real ones.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use denseram_linux::files::is_same_file;
use denseram_linux::{cgroup, namespace, programs};

use super::power_files::{self, COPIES, NAMES};

/// logind's directory in `/proc`. `None` if it is not running.
fn process() -> Option<PathBuf> {
    let unit = cgroup::root().ok()?;
    let unit = unit.join("system.slice/systemd-logind.service/cgroup.procs");
    let members = fs::read_to_string(unit).ok()?;
    let is_logind =
        |it: &PathBuf| fs::read(it.join("comm")).is_ok_and(|it| it == b"systemd-logind\n");
    let mut processes = members.lines().map(|pid| Path::new("/proc").join(pid));
    processes.find(is_logind)
}

fn sees_copies(process: &Path) -> bool {
    let seen = fs::metadata(process.join("root/sys/power/state"));
    let copy = fs::metadata(power_files::copy("state"));
    matches!((seen, copy), (Ok(seen), Ok(copy)) if is_same_file(&seen, &copy))
}

/// True if logind is running, and sees the kernel's refusal.
pub fn is_uninformed() -> bool {
    process().is_some_and(|process| !sees_copies(&process))
}

/// Mounts the copies, unless that is done or logind is not running. They stay until logind ends.
pub fn inform() -> anyhow::Result<()> {
    let turn = File::open(COPIES)?;
    turn.lock()?;
    let Some(process) = process().filter(|process| !sees_copies(process)) else {
        return Ok(());
    };
    let can_suspend = ask("CanSuspend")?;
    let inside = namespace::Mounts::of(&process)?;
    ensure!(
        !inside.is_that_of(Path::new("/proc/1"))?,
        "systemd-logind has no mount namespace of its own; give it ProtectSystem=strict"
    );
    for name in NAMES {
        (inside.bind(&power_files::copy(name), &power_files::original(name)))
            .with_context(|| format!("cannot cover /sys/power/{name} for systemd-logind"))?;
    }
    // A security module may deny logind the copies. That must not cost the machine its suspend.
    let is_harmless = ask("CanSuspend").is_ok_and(|answer| answer == can_suspend);
    if !is_harmless {
        for name in NAMES {
            inside.unmount(&power_files::original(name))?;
        }
    }
    ensure!(
        is_harmless,
        "systemd-logind cannot use the files in {COPIES}; let it read and write them in SELinux or AppArmor"
    );
    Ok(())
}

fn ask(method: &str) -> anyhow::Result<Vec<u8>> {
    let mut command = Command::new(programs::find("busctl").context("there is no busctl")?);
    command
        .args(["--timeout=10", "--auto-start=no", "call"])
        .args([
            "org.freedesktop.login1",
            "/org/freedesktop/login1",
            "org.freedesktop.login1.Manager",
            method,
        ]);
    Ok(programs::output("busctl", &mut command)?)
}
