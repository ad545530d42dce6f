//! Checks systemd-oomd's rules against the size of denseram's swap.

use std::path::Path;
use std::process::Command;

use denseram_linux::{programs, swap};

use super::finding::{Finding, Grade};

const TOPIC: &str = "systemd-oomd";
/// Asking oomd would start it, so its cgroup tells whether it runs.
const CGROUP: &str = "/sys/fs/cgroup/system.slice/systemd-oomd.service";

/// `None` if systemd-oomd is not running. `devices` has the path of each of our swap devices.
pub fn examine(devices: &[&str]) -> Option<Finding> {
    let oomctl = programs::find("oomctl").filter(|_| Path::new(CGROUP).exists())?;
    let dump = match programs::output("oomctl", Command::new(oomctl).args(["--no-pager", "dump"])) {
        Ok(dump) => dump,
        Err(error) => {
            let text = format!("its rules cannot be checked: {error}");
            let remedy = "systemctl reload dbus && systemctl restart systemd-oomd";
            return Some(Finding::new(TOPIC, Grade::Warning, text).remedy(remedy));
        }
    };
    let mut areas = swap::areas().ok()?;
    areas.retain(|area| devices.iter().any(|device| area.path == Path::new(device)));
    let ours: u64 = areas.iter().map(|area| area.size_bytes).sum();
    let may_never_fill = ours > denseram_size::total_ram();
    Some(judge(&String::from_utf8_lossy(&dump), may_never_fill))
}

/// oomd's swap rule waits until 90% of all swap is used, but our swap runs out of RAM long before that.
fn judge(dump: &str, may_never_fill: bool) -> Finding {
    // A pressure rule never acts on the root cgroup, because oomd does not read its reclaim counters. So the
    // users' programs stand in for the whole machine.
    let is_root = |cgroup: &Path| cgroup == Path::new("/");
    let mut by_pressure = watched(dump, "Memory Pressure Monitored CGroups:");
    by_pressure.retain(|cgroup| !is_root(cgroup));
    let unwatched = watched(dump, "Swap Monitored CGroups:")
        .into_iter()
        .map(|cgroup| {
            if is_root(cgroup) {
                Path::new("/user.slice")
            } else {
                cgroup
            }
        })
        .find(|cgroup| !by_pressure.iter().any(|it| cgroup.starts_with(it)));
    let Some(unit) = unwatched
        .filter(|_| may_never_fill)
        .and_then(Path::file_name)
    else {
        return Finding::new(TOPIC, Grade::Good, "does not depend on our swap filling");
    };
    let text = "waits for swap to fill, which ours may never do; the kernel then picks the victim";
    Finding::new(TOPIC, Grade::Warning, text)
        .remedy("To have systemd-oomd pick it, add a rule for memory pressure:")
        .remedy(format!(
            "systemctl set-property {} ManagedOOMMemoryPressure=kill",
            unit.display()
        ))
}

/// The cgroups that `oomctl dump` lists under `heading`.
fn watched<'a>(dump: &'a str, heading: &str) -> Vec<&'a Path> {
    let below = dump.lines().skip_while(|&line| line != heading).skip(1);
    let section = below.take_while(|line| line.starts_with('\t'));
    let paths = section.filter_map(|line| line.strip_prefix("\tPath: "));
    paths.map(Path::new).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(by_swap: &str, by_pressure: &str, may_never_fill: bool) -> String {
        let dump = format!(
            "Dry Run: no\nSwap Monitored CGroups:\n\tPath: {by_swap}\n\t\tSwap Usage: 0B\n\
             Memory Pressure Monitored CGroups:\n\tPath: {by_pressure}\n\t\tCurrent Memory Usage: 1M\n"
        );
        judge(&dump, may_never_fill).render()
    }

    #[test]
    fn a_swap_rule_that_may_never_act_needs_a_pressure_rule_above_it() {
        let said = report("/", "/", true);
        assert!(
            said.starts_with("warn") && said.contains("property user.slice Managed"),
            "{said}"
        );
        assert!(report("/", "/", false).starts_with("ok"));
        assert!(report("/", "/user.slice", true).starts_with("ok"));
        assert!(report("/system.slice", "/user.slice", true).starts_with("warn"));
        assert!(report("/user.slice/user-1.slice", "/user.slice", true).starts_with("ok"));
    }
}
