//! Checks whether the machine can hibernate beside denseram's swap.

use std::fs;
use std::path::Path;

use denseram_device::sleep::ban::ban_file;
use denseram_device::sleep::offer::Obstacle;

use super::finding::{Finding, Grade};

const TOPIC: &str = "hibernation";

/// `ours` has the name of each running swap device, and what keeps that device from hibernation.
pub fn examine(root: &Path, ours: &[(&str, Option<Obstacle>)]) -> Finding {
    let read = |name| fs::read_to_string(root.join("sys/power").join(name)).unwrap_or_default();
    let is_possible = read("state").split_whitespace().any(|it| it == "disk");
    let is_set_up = !matches!(read("resume").trim(), "" | "0:0");
    let hindered = Vec::from_iter(ours.iter().filter_map(|&(name, it)| Some((name, it?))));
    let is_unguarded = |(name, _): &&(&str, _)| is_possible && !ban_file(root, name).exists();
    if let Some((name, _)) = hindered.iter().find(is_unguarded) {
        let text = format!("systemd may hibernate into {name} and lose it all");
        return Finding::new(TOPIC, Grade::Failure, text)
            .remedy("systemctl mask --runtime hibernate.target hybrid-sleep.target")
            .remedy("systemctl mask --runtime suspend-then-hibernate.target")
            .remedy("`denseram upgrade` gives swap of an earlier release the same guard.");
    }
    let good = |text: &str| Finding::new(TOPIC, Grade::Good, text);
    let Some(&(name, obstacle)) = hindered.first() else {
        return good(match (ours.is_empty(), is_possible) {
            (true, false) => "off",
            (true, true) => "not affected, since our swap is not running",
            (false, _) => "allowed; our swap's pages move to the disk first",
        });
    };
    let (cause, remedy) = explain(name, obstacle);
    match is_set_up || obstacle == Obstacle::LogindIsUninformed {
        true => Finding::new(TOPIC, Grade::Warning, format!("off: {cause}")).remedy(remedy),
        false => good(&format!("off: {cause}")),
    }
}

fn explain(name: &str, obstacle: Obstacle) -> (String, &'static str) {
    match obstacle {
        Obstacle::NotOurs => (
            format!("{name} was turned on by hand, or with DENSERAM_RUNTIME_DIR"),
            "Turn that swap off before you hibernate, or use `denseram create --swap`.",
        ),
        Obstacle::KernelCannotRefuse => (
            "without memfd_secret, nothing would stop a hibernation that skips our units".into(),
            "On Linux 5.14 to 6.4, add secretmem.enable=1 to the kernel's command line. \
             Otherwise: denseram stop --only swap && systemctl hibernate",
        ),
        Obstacle::EarlierRelease => (
            format!("{name} was started by an earlier release"),
            "Reboot, or: denseram stop --only swap && denseram start --only swap",
        ),
        Obstacle::KernelCannotHibernate => (
            "the kernel refused it before our swap started".into(),
            "Look for Secure Boot, or for nohibernate on the kernel's command line.",
        ),
        Obstacle::NoUnits => (
            "systemd does not have our units for sleep".into(),
            "Install denseram-generator, then: systemctl daemon-reload && denseram start. \
             Without systemd, run `denseram sleep pause-swap` first and `resume-swap` afterwards.",
        ),
        Obstacle::NoDiskSwap => (
            "no disk has swap to hold the image".into(),
            "Turn on the swap partition or swap file that resume= names.",
        ),
        Obstacle::LogindIsUninformed => (
            "systemd-logind does not offer it".into(),
            "denseram sleep inform-logind",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(state: &str, resume: &str, is_banned: bool, obstacle: Option<Obstacle>) -> String {
        let root = tempfile::tempdir().unwrap();
        let power = root.path().join("sys/power");
        let ban = is_banned.then(|| (ban_file(root.path(), "swap"), ""));
        let files = [(power.join("state"), state), (power.join("resume"), resume)];
        for (file, text) in files.into_iter().chain(ban) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        examine(root.path(), &[("swap", obstacle)]).render()
    }

    #[test]
    fn swap_that_nothing_guards_is_a_failure() {
        let old = Some(Obstacle::EarlierRelease);
        assert!(report("mem disk\n", "0:0\n", false, old).starts_with("FAIL"));
        assert!(report("mem disk\n", "0:0\n", true, old).starts_with("ok"));
        assert!(report("mem\n", "0:0\n", false, old).starts_with("ok"));
    }

    #[test]
    fn a_machine_that_is_set_up_to_hibernate_is_told_what_prevents_it() {
        let said = report(
            "mem disk\n",
            "8:2\n",
            true,
            Some(Obstacle::KernelCannotRefuse),
        );
        assert!(
            said.starts_with("warn") && said.contains("secretmem.enable=1"),
            "{said}"
        );
        let said = report("mem\n", "8:2\n", false, None);
        assert!(said.starts_with("ok") && said.contains("allowed"), "{said}");
    }
}
