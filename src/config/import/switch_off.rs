//! The commands that turn an old set-up off. They unmount nothing, and delete only a swap file.

use std::path::Path;

use super::Tool;
use super::tool::Starter;
use super::udev::RULES;
use crate::config::section::Section;
use crate::config::text::printable;

const GENERATORS: &str = "/etc/systemd/system-generators";
/// For a tool that takes whichever devices are free.
const ALL_ZRAM_SWAP: &str = "$(grep -o '^/dev/zram[0-9]*' /proc/swaps)";

#[derive(Default)]
pub struct SwitchOff {
    /// What keeps it from starting again.
    at_boot: Vec<String>,
    /// The zram devices that no service takes out of swap.
    swap_areas: Vec<String>,
    /// What is left to do once swap is off.
    afterwards: Vec<String>,
    stops_its_swap: bool,
    /// Whether it holds a mount point or a backing store until the next boot.
    needs_reboot: bool,
    /// What no command of ours can do.
    by_hand: Vec<String>,
}

/// One word for a shell, on one line.
fn quoted(text: &str) -> String {
    shlex::try_quote(&printable(text)).map_or_else(|_| "''".into(), String::from)
}

impl SwitchOff {
    /// Adds a tool, with the file that it was read from and the devices that came of that.
    pub fn add(&mut self, tool: Tool, file: &Path, sections: &[Section], has_other_rules: bool) {
        let sections = Vec::from_iter(sections.iter().filter(|it| it.get("enabled").is_none()));
        let has_mount = sections.iter().any(|it| it.get("mount").is_some());
        let backing = sections.iter().filter_map(|it| it.get("backing"));
        self.needs_reboot |=
            has_mount || tool != Tool::DphysSwapfile && backing.clone().next().is_some();
        // An old swap file holds another's data, so denseram would refuse it.
        for file in backing.filter(|it| !it.text.starts_with("/dev/")) {
            let file = quoted(&file.text);
            (self.afterwards).push(format!("swapoff {file} 2>/dev/null; rm -f {file}"));
        }
        if sections.is_empty() {
            return;
        }
        let mut stops_its_swap = false;
        match tool.starter() {
            // This service also keeps directories, which stay.
            _ if tool == Tool::Armbian => {
                // Other boards' systems ship the same script under their own names.
                let name = file.file_name().unwrap_or_default().to_string_lossy();
                let path = match name.ends_with("-zram-config") {
                    true => format!("/etc/default/{name}"),
                    false => format!("/{}", tool.files()[0]),
                };
                self.push(format!("echo SWAP=false >>{}", quoted(&path)));
                let zswap =
                    "Armbian then boots with zswap on; `denseram doctor` says how to keep it off.";
                self.by_hand.push(zswap.into());
            }
            // It writes its directories back when it stops, at the reboot.
            Starter::Service(name) if has_mount => {
                self.push(format!("systemctl disable {name}"));
                if tool == Tool::Log2ram {
                    self.push("systemctl disable log2ram-daily.timer".into());
                }
            }
            Starter::Service(name) => {
                self.push(format!("systemctl disable --now {name}"));
                stops_its_swap = true;
            }
            Starter::Generator(name) => {
                self.push(format!("mkdir -p {GENERATORS}"));
                self.push(format!("ln -sf /dev/null {GENERATORS}/{name}"));
                // rpi-swap would write its drop-in again, and delete or resize the file.
                if !self.afterwards.is_empty() {
                    self.push(format!("ln -sf /dev/null {GENERATORS}/rpi-swap-generator"));
                }
            }
            Starter::File => {
                let rules = Path::new("/")
                    .join(RULES)
                    .join(file.file_name().unwrap_or_default());
                let rules = quoted(&rules.to_string_lossy());
                match has_other_rules {
                    true => self
                        .by_hand
                        .push(format!("Take the rules for zram out of {rules}.")),
                    false => self.push(format!("mv {rules} {rules}.off")),
                }
                self.push(r"sed -i.zram -E 's,^\s*(/dev/|LABEL=)zram,#&,' /etc/fstab".into());
            }
        }
        self.stops_its_swap |= stops_its_swap;
        let swaps = sections
            .iter()
            .filter(|it| it.get("mount").is_none() && !stops_its_swap);
        for swap in swaps {
            let area = match swap.name.starts_with("zram") {
                true => format!("/dev/{}", swap.name),
                false => ALL_ZRAM_SWAP.into(),
            };
            if !self.swap_areas.contains(&area) {
                self.swap_areas.push(area);
            }
        }
    }

    fn push(&mut self, command: String) {
        if !self.at_boot.contains(&command) {
            self.at_boot.push(command);
        }
    }

    /// For a device that no known tool accounts for.
    pub fn unknown_starter(&mut self) {
        let advice =
            "What sets zram up at boot is not known; look for it with `grep -rl zram /etc`.";
        if !self.by_hand.iter().any(|it| it == advice) {
            self.by_hand.push(advice.into());
        }
    }

    /// Replaces the swap areas that the files suggest by those that are in use.
    pub fn set_running_swap(&mut self, areas: Vec<String>) {
        if !self.stops_its_swap {
            self.swap_areas = areas;
        }
    }

    pub fn commands(&self) -> Vec<String> {
        let swapoff = self.swap_areas.iter().map(|area| format!("swapoff {area}"));
        let commands = self.at_boot.iter().cloned().chain(swapoff);
        commands.chain(self.afterwards.iter().cloned()).collect()
    }

    /// The commands and what goes with them, as lines for people.
    pub fn instructions(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.commands().iter().map(|it| format!("  {it}")));
        if !lines.is_empty() {
            // Without other swap, swapoff has to bring every page back into RAM.
            let when = if self.needs_reboot {
                ""
            } else {
                " once denseram runs"
            };
            lines.insert(0, format!("To turn the old set-up off{when}, run as root:"));
        }
        lines.extend(self.by_hand.iter().cloned());
        if self.needs_reboot {
            let reboot = "Then run `systemctl enable denseram` and reboot: until then the old tool \
                          holds its mounts and backing stores.";
            lines.push(reboot.into());
        }
        lines
    }
}
