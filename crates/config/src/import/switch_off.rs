//! Decides how to turn an old set-up off.

use std::path::Path;

use super::step::{Step, quoted};
use super::tool::{Starter, Tool, UDEV_RULES};
use crate::section::Section;

const ASD_LINKS: &str = "If anything-sync-daemon has replaced a directory by a link, as it does before version 6, first \
                         end the programs that use it and run `systemctl stop asd`. Only that puts the directory back.";
/// The file that rpi-swap makes, and names in the configuration of zram-generator.
const RPI_SWAP_FILE: &str = "/var/swap";

/// How to turn the old tools off.
#[derive(Default)]
pub struct SwitchOff {
    /// The steps that keep the old tools from starting at boot.
    at_boot: Vec<Step>,
    /// The steps for zram devices that stopping a service does not turn off.
    swap_areas: Vec<Step>,
    /// The steps for after swap is off.
    afterwards: Vec<Step>,
    stops_its_swap: bool,
    needs_reboot: bool,
    has_unknown_starter: bool,
    by_hand: Vec<String>,
}

fn push_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

impl SwitchOff {
    /// All steps, in the order in which to take them.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.at_boot
            .iter()
            .chain(&self.swap_areas)
            .chain(&self.afterwards)
    }

    /// True if an old tool holds a mount point or a backing store until the next boot. The steps then come
    /// first, and denseram starts at that boot. Otherwise denseram starts first, to take the swapped pages.
    pub fn needs_reboot(&self) -> bool {
        self.needs_reboot
    }

    /// True if a zram device is in use that no known tool has set up. No step keeps it from coming back.
    pub fn has_unknown_starter(&self) -> bool {
        self.has_unknown_starter
    }

    /// What no step can do, as sentences for the user.
    pub fn by_hand(&self) -> &[String] {
        &self.by_hand
    }

    /// The steps as shell commands.
    pub fn commands(&self) -> Vec<String> {
        let mut commands = Vec::new();
        let steps = self.steps().filter_map(|step| match self.needs_reboot {
            true => step.before_a_reboot(),
            false => Some(step.clone()),
        });
        for command in steps.flat_map(|step| step.commands()) {
            push_once(&mut commands, command);
        }
        commands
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
            let enable = match self
                .steps()
                .any(|it| matches!(it, Step::DisableInitScript(_)))
            {
                true => "have an init script run `denseram start`, and reboot",
                // Once denseram is enabled, starting any service would start denseram too.
                false => "run `systemctl enable denseram && systemctl reboot`",
            };
            lines.push(format!(
                "Then {enable}. Until the reboot, the old tool holds its mounts and backing stores."
            ));
        } else if !self.afterwards.is_empty() {
            lines.push(
                "denseram uses the old swap file's place as its backing store from the next boot."
                    .into(),
            );
        }
        lines
    }

    /// Adds the steps for `tool`. `sections` are the devices that were imported from its `file`.
    pub(super) fn add(
        &mut self,
        tool: Tool,
        file: &Path,
        sections: &[Section],
        has_other_rules: bool,
    ) {
        let sections = Vec::from_iter(sections.iter().filter(|it| it.get("enabled").is_none()));
        let has_mount = sections.iter().any(|it| it.get("mount").is_some());
        let backing = sections.iter().filter_map(|it| it.get("backing"));
        self.needs_reboot |=
            has_mount || tool != Tool::DphysSwapfile && backing.clone().next().is_some();
        // Any other file may be the user's own. denseram then refuses it as a backing store, and says why.
        let makes_swap_files = matches!(tool, Tool::RpiSwap | Tool::DphysSwapfile);
        let swap_files = backing.filter(|it| {
            it.text == RPI_SWAP_FILE || makes_swap_files && !it.text.starts_with("/dev/")
        });
        (self.afterwards).extend(swap_files.map(|file| Step::DeleteSwapFile((&file.text).into())));
        if sections.is_empty() {
            return;
        }
        let mut stops_its_swap = false;
        match tool.starter() {
            // Armbian's service also keeps directories on zram, so turn off only its swap.
            _ if tool == Tool::Armbian => {
                // Distributions for other boards ship the same script under their own names.
                let name = file.file_name().unwrap_or_default().to_string_lossy();
                let file = match name.ends_with("-zram-config") {
                    true => Path::new("/etc/default").join(&*name),
                    false => Path::new("/").join(tool.files()[0]),
                };
                self.push(Step::AppendLine {
                    file,
                    line: "SWAP=false",
                });
                let zswap =
                    "Armbian then boots with zswap on; `denseram doctor` says how to keep it off.";
                self.by_hand.push(zswap.into());
            }
            Starter::Service(name) => {
                // A service with directories is not stopped now. It writes them back to disk when it stops at
                // the reboot. Stopping systemd-swap would also turn its swap files off.
                stops_its_swap = !has_mount && tool != Tool::SystemdSwap;
                if tool == Tool::AnythingSyncDaemon {
                    self.by_hand.push(ASD_LINKS.into());
                }
                for &name in [name].iter().chain(tool.companion_units()) {
                    self.push(Step::DisableUnit {
                        name,
                        stops: stops_its_swap,
                    });
                }
            }
            Starter::InitScript(name) => self.push(Step::DisableInitScript(name)),
            Starter::Generator(name) => {
                self.push(Step::MaskGenerator(name));
                // Otherwise rpi-swap would write its drop-in again, and delete or resize the backing file.
                if !self.afterwards.is_empty() {
                    self.push(Step::MaskGenerator("rpi-swap-generator"));
                }
            }
            Starter::File => {
                let rules = Path::new("/")
                    .join(UDEV_RULES)
                    .join(file.file_name().unwrap_or_default());
                match has_other_rules {
                    true => self.by_hand.push(format!(
                        "Take the rules for zram out of {}.",
                        quoted(&rules)
                    )),
                    false => self.push(Step::SetAside(rules)),
                }
                self.push(Step::CommentOutFstab);
            }
        }
        self.stops_its_swap |= stops_its_swap;
        let swaps = sections
            .iter()
            .filter(|it| it.get("mount").is_none() && !stops_its_swap);
        for swap in swaps {
            let step = match swap.name.starts_with("zram") {
                true => Step::SwapOff(Path::new("/dev").join(&swap.name)),
                false => Step::SwapOffAllZram,
            };
            push_once(&mut self.swap_areas, step);
        }
    }

    /// Adds a step that keeps an old tool from starting at boot.
    pub(super) fn push(&mut self, step: Step) {
        push_once(&mut self.at_boot, step);
    }

    /// Adds advice for a running zram device that no known tool has set up.
    pub(super) fn unknown_starter(&mut self) {
        self.has_unknown_starter = true;
        let advice =
            "What sets zram up at boot is not known; look for it with `grep -rl zram /etc`.";
        push_once(&mut self.by_hand, advice.into());
    }

    /// Replaces the swap areas guessed from the files with those that are actually in use.
    pub(super) fn set_running_swap(&mut self, areas: Vec<String>) {
        if !self.stops_its_swap {
            self.swap_areas =
                Vec::from_iter(areas.into_iter().map(|area| Step::SwapOff(area.into())));
        }
    }
}
