//! Checks the system settings that affect swap.
//!
//! All files are read below a `root` directory, so that tests can supply their own.

use std::fs;
use std::path::Path;

use denseram_device::{DEFAULT_PRIORITY, Status};
use denseram_linux::swap::Area;
use denseram_size as size;

use super::finding::{Finding, Grade};
use crate::switch::room;

/// The lowest `vm.swappiness` that gets no warning. At 100 the kernel treats swapping as equal in cost to
/// rereading a file, and swapping to denseram is cheaper than that.
const MIN_SWAPPINESS: u32 = 100;
const ADVISED_SWAPPINESS: u32 = 150;

const ARMBIAN: &str = "etc/default/armbian-zram-config";
/// Advice for Armbian, whose zram service is also what turns zswap off at boot.
const ARMBIAN_ZSWAP: &str = "Without its zram, Armbian boots with zswap on: add zswap.enabled=0 to extraargs= in /boot/armbianEnv.txt.";

/// Runs all the checks. `ours` holds the status of each running denseram swap device.
pub fn examine(root: &Path, ours: &[&Status]) -> Vec<Finding> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let number = |knob: &str| {
        read(&format!("proc/sys/vm/{knob}"))
            .trim()
            .parse::<u32>()
            .ok()
    };
    let armbian = read(ARMBIAN);
    let mut findings = vec![zswap(
        &read("sys/module/zswap/parameters/enabled"),
        &armbian,
    )];
    findings.extend(earlyoom(root));
    findings.extend(competing_swap(root, ours));
    findings.extend(number("swappiness").map(|value| {
        let advice = (value < MIN_SWAPPINESS).then_some((
            ADVISED_SWAPPINESS,
            "cached files are dropped before idle memory is swapped",
        ));
        sysctl("swappiness", value, advice)
    }));
    findings.extend(number("page-cluster").map(|value| {
        let advice = (value > 0).then_some((0, "each fault also unpacks pages nobody asked for"));
        sysctl("page-cluster", value, advice)
    }));
    findings
}

fn zswap(enabled: &str, armbian: &str) -> Finding {
    if enabled.trim() != "Y" {
        return Finding::new("zswap", Grade::Good, "off");
    }
    let finding = Finding::new(
        "zswap",
        Grade::Warning,
        "on: it can take the last free pages, so creating swap turns it off",
    )
    .remedy("echo 0 > /sys/module/zswap/parameters/enabled");
    finding.remedy(match armbian {
        "" => "To keep it off, add zswap.enabled=0 to the kernel's command line.",
        _ => ARMBIAN_ZSWAP,
    })
}

/// Checks earlyoom's arguments. `None` if earlyoom is not running.
///
/// By default earlyoom acts only when free swap is low too, but denseram can run out of RAM long before its
/// swap area is full.
fn earlyoom(root: &Path) -> Option<Finding> {
    let processes = fs::read_dir(root.join("proc"))
        .ok()?
        .flatten()
        .map(|entry| entry.path());
    let mut running = processes
        .filter(|process| fs::read(process.join("comm")).is_ok_and(|name| name == b"earlyoom\n"));
    let arguments = fs::read_to_string(running.next()?.join("cmdline")).ok()?;
    Some(match arguments.replace('\0', "").contains("-s100,100") {
        true => Finding::new("earlyoom", Grade::Good, "does not wait for swap to fill"),
        false => Finding::new("earlyoom", Grade::Warning, "waits for swap to fill, which ours may never do")
            .remedy("Add -s 100,100 to EARLYOOM_ARGS in /etc/default/earlyoom, then: systemctl restart earlyoom"),
    })
}

/// Reports zram swap, and any other swap area whose priority is at least as high as denseram's.
fn competing_swap(root: &Path, ours: &[&Status]) -> Vec<Finding> {
    let is_ours = |swap: &Area| {
        ours.iter()
            .any(|status| swap.path == Path::new(&status.device))
    };
    let (own, others): (Vec<_>, Vec<_>) = denseram_linux::swap::areas_under(root)
        .into_iter()
        .partition(is_ours);
    let priority = own
        .iter()
        .map(|swap| swap.priority)
        .max()
        .unwrap_or(DEFAULT_PRIORITY.into());
    let (zrams, disks): (Vec<_>, Vec<_>) = others.into_iter().partition(|swap| swap.is_zram());
    let mut findings = vec![zram(root, &zrams, &own, priority)];
    for disk in disks.iter().filter(|disk| disk.priority >= priority) {
        let (path, theirs) = (disk.path.display(), disk.priority);
        let text = format!("{path} has priority {theirs}, so it is used ahead of or beside ours");
        let remedy = format!("Give it pri=0 in /etc/fstab, or our swap a priority above {theirs}.");
        findings.push(Finding::new("other swap", Grade::Warning, text).remedy(remedy));
    }
    findings
}

/// Advice on turning zram swap off. `Err` if denseram has no swap yet, so that zram must stay on.
///
/// `swapoff` is advised only if it cannot get a program killed.
fn swapoff_advice(
    root: &Path,
    paths: &str,
    zrams: &[Area],
    own: &[Area],
) -> Result<String, String> {
    if own.is_empty() {
        return Err("Leave it on until our swap runs. To move over: denseram switch".into());
    }
    let held: u64 = zrams.iter().map(|swap| swap.used_bytes).sum();
    Ok(if room::can_read_back(root, held, own) {
        format!("swapoff {paths}")
    } else {
        format!(
            "It holds {}, too much to read back safely. Leave it on until the next boot.",
            size::format(held)
        )
    })
}

fn zram(root: &Path, zrams: &[Area], own: &[Area], priority: i32) -> Finding {
    if zrams.is_empty() {
        return Finding::new("zram", Grade::Good, "holds no swap");
    }
    let paths = Vec::from_iter(zrams.iter().map(|swap| swap.path.to_string_lossy())).join(" ");
    let effect = if own.is_empty() {
        "is swap, and ours is not running"
    } else if zrams.iter().any(|swap| swap.priority >= priority) {
        "is swap ahead of or beside ours"
    } else {
        "is swap behind ours, and adds nothing"
    };
    let set_ups = [
        (
            "usr/lib/systemd/system-generators/zram-generator",
            "To keep it off, add systemd.zram=0 to the kernel's command line.",
        ),
        ("etc/default/zramswap", "systemctl disable zramswap"),
        (
            ARMBIAN,
            "echo SWAP=false >> /etc/default/armbian-zram-config",
        ),
        (ARMBIAN, ARMBIAN_ZSWAP),
        ("etc/ztab", "sed -i 's/^swap/#swap/' /etc/ztab"),
    ];
    let finding = Finding::new("zram", Grade::Warning, format!("{paths} {effect}"));
    let found = set_ups
        .into_iter()
        .filter(|(file, _)| root.join(file).exists());
    match swapoff_advice(root, &paths, zrams, own) {
        Ok(first) => found.fold(finding.remedy(first), |finding, (_, step)| {
            finding.remedy(step)
        }),
        Err(instead) => finding.remedy(instead),
    }
}

/// Reports on `vm.KNOB`. `advice` is the recommended value and the drawback of the current one, or `None` if
/// the current value is fine.
fn sysctl(knob: &str, value: u32, advice: Option<(u32, &str)>) -> Finding {
    let Some((advised, cost)) = advice else {
        return Finding::new(knob, Grade::Good, value.to_string());
    };
    Finding::new(knob, Grade::Warning, format!("{value}: {cost}"))
        .remedy(format!(
            "echo vm.{knob}={advised} >> /etc/sysctl.d/99-zz-denseram.conf"
        ))
        .remedy(format!("sysctl vm.{knob}={advised}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(files: &[(&str, &str)]) -> String {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let ours = Status {
            name: "swap".into(),
            device: "/dev/ublkb0".into(),
            ..Status::default()
        };
        examine(root.path(), &[&ours])
            .iter()
            .map(Finding::render)
            .collect()
    }

    #[test]
    fn each_fault_comes_with_its_remedy() {
        let report = report(&[
            ("sys/module/zswap/parameters/enabled", "Y\n"),
            ("proc/sys/vm/swappiness", "60\n"),
            ("proc/sys/vm/page-cluster", "3\n"),
            ("etc/default/zramswap", ""),
            (
                "proc/swaps",
                "Filename Type Size Used Priority\n/dev/ublkb0 partition 8 0 5\n\
                 /dev/zram0 partition 8 0 100\n/swapfile file 8 0 5\n/dev/sda2 partition 8 0 -2\n",
            ),
        ]);
        for expected in [
            "echo 0 > /sys/module/zswap/parameters/enabled",
            "swapoff /dev/zram0\n        systemctl disable zramswap\n",
            "/swapfile has priority 5",
            "sysctl vm.swappiness=150",
            "sysctl vm.page-cluster=0",
        ] {
            assert!(report.contains(expected), "{expected} is not in:\n{report}");
        }
        assert!(
            !report.contains("sda2") && !report.contains("ok "),
            "{report}"
        );
    }

    #[test]
    fn swapoff_is_advised_only_if_zram_data_fits_in_ram_and_our_swap() {
        let advises_swapoff = |ours: &str, available_kib: u32| {
            let report = report(&[
                (
                    "proc/swaps",
                    &format!("Filename\n{ours}/dev/zram0 partition 900000 400000 100\n"),
                ),
                (
                    "proc/meminfo",
                    &format!("MemAvailable: {available_kib} kB\n"),
                ),
                ("etc/default/zramswap", ""),
            ]);
            assert_eq!(
                report.contains("disable zramswap"),
                !ours.is_empty(),
                "{report}"
            );
            report.contains("swapoff")
        };
        let (roomy, full) = (
            "/dev/ublkb0 partition 900000 0 5\n",
            "/dev/ublkb0 partition 900000 800000 5\n",
        );
        assert!(!advises_swapoff("", 4_000_000));
        assert!(!advises_swapoff(roomy, 300_000));
        assert!(!advises_swapoff(full, 4_000_000));
        assert!(advises_swapoff(roomy, 4_000_000));
    }

    #[test]
    fn armbian_is_told_to_keep_zswap_off_along_with_its_zram() {
        let swaps = "Filename\n/dev/ublkb0 partition 8 0 100\n/dev/zram0 partition 8 0 5\n";
        let report = report(&[(ARMBIAN, "ENABLED=true\n"), ("proc/swaps", swaps)]);
        assert!(
            report.contains("SWAP=false") && report.contains("armbianEnv.txt"),
            "{report}"
        );
    }

    #[test]
    fn earlyoom_must_not_wait_for_swap() {
        let is_warned = |arguments| {
            report(&[("proc/7/comm", "earlyoom\n"), ("proc/7/cmdline", arguments)])
                .contains("warn  earlyoom")
        };
        assert!(is_warned("earlyoom\0-r\x003600\0") && is_warned("earlyoom\0-s\x00100\0"));
        assert!(!is_warned("earlyoom\0-s\x00100,100\0") && !is_warned("earlyoom\0-s100,100\0"));
    }

    #[test]
    fn a_tuned_machine_has_no_finding() {
        let report = report(&[
            ("proc/sys/vm/swappiness", "100\n"),
            ("proc/sys/vm/page-cluster", "0\n"),
        ]);
        assert_eq!(
            report
                .lines()
                .filter(|line| line.starts_with("ok "))
                .count(),
            4,
            "{report}"
        );
    }
}
