//! Builds the shell commands that turn an old set-up off. They unmount nothing, and delete only swap files.

use std::path::Path;

use super::tool::{Starter, Tool, UDEV_RULES};
use crate::section::Section;
use crate::text::printable;

const GENERATORS: &str = "/etc/systemd/system-generators";
/// A shell expression for all active zram swap devices. It is for tools whose device numbers are not fixed.
const ALL_ZRAM_SWAP: &str = "$(grep -o '^/dev/zram[0-9]*' /proc/swaps)";

#[derive(Default)]
pub struct SwitchOff {
    /// Commands that stop the old tool from starting at boot.
    at_boot: Vec<String>,
    /// The zram devices that need an explicit `swapoff`, because stopping a service does not turn them off.
    swap_areas: Vec<String>,
    /// Commands to run after swap is off.
    afterwards: Vec<String>,
    stops_its_swap: bool,
    /// True if the old tool holds a mount point or a backing store until the next boot.
    needs_reboot: bool,
    /// Instructions for steps that the user must do manually.
    by_hand: Vec<String>,
}

/// Quotes `text` as one shell word on one line.
fn quoted(text: &str) -> String {
    shlex::try_quote(&printable(text)).map_or_else(|_| "''".into(), String::from)
}

impl SwitchOff {
    /// Adds the commands for `tool`. `sections` are the devices that were imported from its `file`.
    pub fn add(&mut self, tool: Tool, file: &Path, sections: &[Section], has_other_rules: bool) {
        let sections = Vec::from_iter(sections.iter().filter(|it| it.get("enabled").is_none()));
        let has_mount = sections.iter().any(|it| it.get("mount").is_some());
        let backing = sections.iter().filter_map(|it| it.get("backing"));
        self.needs_reboot |=
            has_mount || tool != Tool::DphysSwapfile && backing.clone().next().is_some();
        // Delete the old swap file: denseram refuses a backing store that holds other data.
        for file in backing.filter(|it| !it.text.starts_with("/dev/")) {
            let file = quoted(&file.text);
            (self.afterwards).push(format!("swapoff {file} 2>/dev/null; rm -f {file}"));
        }
        if sections.is_empty() {
            return;
        }
        let mut stops_its_swap = false;
        match tool.starter() {
            // Armbian's service also keeps directories on zram, so turn off only its swap.
            _ if tool == Tool::Armbian => {
                // Distributions for other boards ship the same script under their own names.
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
            // Do not stop the service now. It writes its directories back to disk when it stops at the
            // reboot.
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
                // Otherwise rpi-swap would write its drop-in again, and delete or resize the backing file.
                if !self.afterwards.is_empty() {
                    self.push(format!("ln -sf /dev/null {GENERATORS}/rpi-swap-generator"));
                }
            }
            Starter::File => {
                let rules = Path::new("/")
                    .join(UDEV_RULES)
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

    /// Adds advice for a running zram device that no known tool has set up.
    pub fn unknown_starter(&mut self) {
        let advice =
            "What sets zram up at boot is not known; look for it with `grep -rl zram /etc`.";
        if !self.by_hand.iter().any(|it| it == advice) {
            self.by_hand.push(advice.into());
        }
    }

    /// Replaces the swap areas guessed from the files with those that are actually in use.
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

    /// The commands with their explanations, as lines to show to the user.
    pub fn instructions(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.commands().iter().map(|it| format!("  {it}")));
        if !lines.is_empty() {
            // Start denseram first if possible: without other swap, swapoff must fit every page in RAM.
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
