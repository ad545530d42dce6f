//! Replaces the imported algorithms and swap sizes with denseram's defaults.
//!
//! With zram's algorithm and size, a device would hold no more than zram did. But zram's size also bounded the
//! RAM that it could take, so a limit takes over that job.

use std::cmp::Reverse;

use denseram_device::{amount, default_swap_size, is_roomy_swap_limit};
use denseram_size::MIB;

use super::draft::{Draft, OldValues};
use crate::device::{DeviceConfig, DeviceRole};
use crate::host::Host;
use crate::section::{Section, Setting};

/// A section as it was imported, and the device that it describes.
type Imported<'a> = (Section, &'a DeviceConfig);

/// A size as it is written, and its value on this machine.
type Amount<'a> = (&'a Setting, u64);

/// Changes the draft. `devices` are its sections, validated, in the same order.
pub fn apply(draft: &mut Draft, devices: &[DeviceConfig], host: Host) {
    let imported = std::mem::take(&mut draft.sections).into_iter().zip(devices);
    for group in with_swaps_grouped(imported) {
        let (first, device) = &group[0];
        let mut section = first.clone();
        let mut old = OldValues {
            size_bytes: first
                .get("size")
                .map(|_| group.iter().map(|it| it.1.size).sum()),
            algorithm: first.get("algorithm").map(|it| it.text.clone()),
            size: None,
        };
        section.unset("algorithm");
        // A size of 0 turns a device off, so it stays.
        if device.is_swap() && device.size > 0 {
            old.size = resize_swap(&mut section, &group, draft, (host.has_probe)());
        }
        if let count @ 2.. = group.len() {
            let note = "swap devices become one, which serves every processor";
            draft.notes.add(&section.place, format!("{count} {note}"));
        }
        draft.old_values.insert(section.name.clone(), old);
        draft.sections.push(section);
    }
}

/// Groups the swap devices that become one device. Old kernels needed a zram device for each CPU, but one
/// denseram device uses all CPUs, and each further device costs RAM. Every other device gets a group of its own.
/// A group starts with the device whose other settings are kept.
fn with_swaps_grouped<'a>(imported: impl Iterator<Item = Imported<'a>>) -> Vec<Vec<Imported<'a>>> {
    let can_merge = |group: &[Imported], (_, device): &Imported| {
        let all = || group.iter().map(|it| it.1).chain([*device]);
        all().all(|it| it.is_swap() && it.skipped.is_none())
            && all().filter(|it| it.backing.is_some()).count() < 2
    };
    let mut groups: Vec<Vec<Imported>> = Vec::new();
    for one in imported {
        match groups.iter_mut().find(|group| can_merge(group, &one)) {
            Some(group) => group.push(one),
            None => groups.push(vec![one]),
        }
    }
    for group in &mut groups {
        group.sort_by_key(|(_, device)| match device.role {
            DeviceRole::Swap { priority, .. } => Reverse((device.backing.is_some(), priority)),
            _ => Reverse((false, 0)),
        });
    }
    groups
}

/// Sets the size and the limit of the swap device that replaces `group`. Returns the old size, if the default
/// has taken its place.
fn resize_swap(
    section: &mut Section,
    group: &[Imported],
    draft: &mut Draft,
    has_probe: bool,
) -> Option<String> {
    let (mut sizes, mut bounds, mut had_limit) = (Vec::new(), Vec::new(), false);
    for (section, device) in group {
        let size = (section.get("size")?, device.size);
        let limit = section
            .get("limit")
            .zip(device.limit)
            .filter(|limit| limit.1 <= size.1);
        had_limit |= limit.is_some();
        sizes.push(size);
        // A swap file took no RAM, whatever its size.
        if !draft.swap_files.contains(&section.name) {
            bounds.push(limit.unwrap_or(size));
        }
    }
    let ((size, size_bytes), place) = (sum(&sizes)?, &sizes[0].0.place);
    let bound = sum(&bounds).filter(|bound| bound.1 / MIB < draft.ram / MIB);
    let default = amount::parse(default_swap_size(has_probe), draft.ram).ok()?;
    let why_old_size = match &bound {
        _ if size_bytes > default => Some("it is larger than the default"),
        Some(_) if !has_probe => {
            Some("this kernel does not report freed swap pages, and they would fill a limit")
        }
        Some((_, bytes)) if !is_roomy_swap_limit(*bytes, default, draft.ram) => {
            Some("the default size's tables would take too much of so little RAM")
        }
        _ => None,
    };

    section.unset("limit");
    if let Some((limit, _)) = bound.filter(|_| had_limit || why_old_size.is_none()) {
        section.set("limit", limit, &bounds[0].0.place);
        if !had_limit {
            let note = "zram could take no more RAM than its size, so that size is now the limit; \
                        without the limit line, swap holds more";
            draft.notes.add(place, note);
        }
    }
    if let Some(reason) = why_old_size {
        draft
            .notes
            .add(place, format!("the old size stays: {reason}"));
        section.set("size", size, place);
        return None;
    }
    section.unset("size");
    Some(size)
}

/// The total as text and in bytes. `None` if there are no amounts. The text follows the machine's RAM only if
/// all amounts are written alike.
fn sum(amounts: &[Amount]) -> Option<(String, u64)> {
    let (first, bytes) = (
        &amounts.first()?.0.text,
        amounts.iter().map(|it| it.1).sum(),
    );
    let text = match amounts.len() {
        1 => first.clone(),
        count if amounts.iter().all(|it| it.0.text == *first) => amount::times(first, count as u64),
        _ => amount::write(bytes),
    };
    Some((text, bytes))
}
