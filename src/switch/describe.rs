//! Puts a plan into words, for the user to agree to.

use std::path::{Path, PathBuf};

use denseram_config::{DEFAULT_PATH, printable};
use denseram_size as size;

use super::change::Content;
use super::disk::Disk;
use super::plan::Plan;
use super::record::Record;

pub fn describe_plan(plan: &Plan, disk: &Disk) -> String {
    let record = &plan.record;
    let mut lines = vec!["The plan:".to_string(), format!("- Write {DEFAULT_PATH}:")];
    lines.extend(plan.imported.toml.lines().map(|line| format!("    {line}")));
    if !plan.installs.is_empty() {
        lines.push("- Install what no package has:".into());
        lines.extend((plan.installs.iter()).map(|path| format!("    {}", path.display())));
    }
    if plan.has_swap() {
        lines.push("- Start denseram's swap, now and at every boot.".into());
    }
    if !record.swap_areas.is_empty() {
        let mut areas = disk.swap_areas();
        areas.retain(|area| record.swap_areas.contains(&area.path));
        lines.push(format!(
            "- Turn {} off, which moves {} of swapped pages. If RAM is too short for that, it stays on until a reboot.",
            listed(&record.swap_areas),
            size::format(areas.iter().map(|area| area.used_bytes).sum())
        ));
    }
    if !record.tools.is_empty() {
        let tools = record.tools.join(" and ");
        lines.push(format!(
            "- Keep {tools} from starting. Nothing of the old set-up is deleted."
        ));
    }
    lines.push(String::new());
    if plan.directories().next().is_some() {
        let directories = listed(plan.directories());
        lines.push(format!(
            "A reboot is needed: the old set-up keeps {directories} until then."
        ));
    }
    if plan.has_swap() {
        let limits = plan
            .devices()
            .filter(|it| it.is_swap())
            .filter_map(|it| it.limit);
        lines.extend(limits.map(|limit| {
            format!(
                "As before, swap takes at most {} of RAM. It then holds that times the estimate's density. To hold more, \
                 delete `limit` afterwards.",
                size::format(limit)
            )
        }));
        lines.extend(beside_disk_swap(plan, disk));
    }
    lines.extend(plan.imported.switch_off.by_hand().iter().cloned());
    lines.push("`denseram switch --undo` puts everything back.".into());
    to_text(&lines)
}

/// What swap on a disk costs. `switch` leaves such swap alone: the machine may hibernate to it, and a larger size
/// for ours could get a program killed while the disk has room.
fn beside_disk_swap(plan: &Plan, disk: &Disk) -> Vec<String> {
    let on_disks = disk.swap_areas().into_iter().filter(|area| !area.is_zram());
    let (moved, staying): (Vec<PathBuf>, _) = on_disks
        .map(|area| area.path)
        .partition(|path| plan.record.swap_areas.contains(path));
    let has_default_size = (plan.devices()).any(|it| it.is_swap() && it.spec().has_default_size);
    let mut lines = Vec::new();
    if !staying.is_empty() {
        let staying = listed(&staying);
        lines.push(match has_default_size {
            true => format!(
                "Swap on a disk stays on: {staying}. Beside it, denseram offers only as much swap as would fit \
                 uncompressed, which cancels most of the gain."
            ),
            false => format!(
                "Swap on a disk stays on: {staying}. The kernel uses it only once denseram's swap is full, so \
                 RAM may run out first."
            ),
        });
        lines.push(format!(
            "For the whole gain, take that swap out of /etc/fstab (on WSL2, set swap=0 in .wslconfig), give its \
             space to `backing` in {DEFAULT_PATH}, and reboot. Do not do that if you hibernate to it."
        ));
    } else if !moved.is_empty() && has_default_size {
        lines.push("denseram's swap gets its full size at the next boot.".into());
    }
    lines
}

pub fn describe_undo(record: &Record) -> String {
    let mut lines = vec!["The plan:".to_string()];
    if !record.tools.is_empty() {
        lines.push(format!("- Let {} start again.", record.tools.join(" and ")));
    }
    lines.push(
        "- Stop denseram's swap, if its pages fit elsewhere. Its directories stay until a reboot."
            .into(),
    );
    lines.push("- Put these files back as they were, unless you have changed them:".into());
    for change in &record.changes {
        let verb = match change.content {
            Content::File { old: Some(_), .. } | Content::Appended { .. } => "restore",
            _ => "delete",
        };
        lines.push(format!("    {verb} {}", change.path.display()));
    }
    lines
        .extend((record.backing_files.iter()).map(|file| format!("    delete {}", file.display())));
    to_text(&lines)
}

fn listed(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> String {
    Vec::from_iter(
        paths
            .into_iter()
            .map(|it| it.as_ref().display().to_string()),
    )
    .join(", ")
}

fn to_text(lines: &[String]) -> String {
    String::from_iter(lines.iter().map(|line| printable(line.trim_end()) + "\n"))
}
