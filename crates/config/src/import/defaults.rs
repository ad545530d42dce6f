//! Imports three files in `/etc/default`: `zramswap` (zram-tools), `armbian-zram-config` and `pop-zram`.

use denseram_device::amount;
use denseram_size::{GIB, MIB};

use super::draft::Draft;
use super::notes::ImportNotes;
use super::shell::ShellVariables;
use super::values::{
    self, mebibytes, note_sysctl, set_algorithm, set_backing, set_priority, share,
};
use crate::section::{Section, Setting};
use crate::text::{FileLocation, Text};

pub fn read_zramswap(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let notes = &mut draft.notes;
    let mut variables = ShellVariables::read(text, notes)?;
    let file = FileLocation::whole(&text.path);
    let mut swap = Section::new("swap", file.clone());
    for name in ["PERCENT", "SIZE", "PERCENTAGE", "ALLOCATION"] {
        let Some(setting) = variables.take(name)? else {
            continue;
        };
        let size = if name.starts_with("PERCENT") {
            share(&setting)?
        } else {
            amount::write(mebibytes(&setting)?)
        };
        swap.set("size", size, &setting.place);
        break;
    }
    if swap.get("size").is_none() {
        swap.set("size", "256M", &file);
        notes.add(
            &file,
            "no size is set, so it is zram-tools' 256 MiB; without a size line, ours is larger",
        );
    }
    swap_settings(&mut swap, &mut variables, ["ALGO", "PRIORITY"], notes)?;
    variables.note_the_rest(notes, why_unused);
    draft.add(swap)
}

pub fn read_armbian(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let notes = &mut draft.notes;
    let mut variables = ShellVariables::read(text, notes)?;
    let file = FileLocation::whole(&text.path);
    let mut swap = Section::new("swap", file.clone());
    if let Some(size) = variables.take("SIZE")? {
        return Err(size.place.error(
            "ENABLED with SIZE looks like armbian-ramlog, which has no equivalent; import \
             armbian-zram-config instead",
        ));
    }
    for name in ["ENABLED", "SWAP"] {
        if let Some(flag) = variables.take(name)?
            && !values::is_true(&flag)
        {
            swap.set("enabled", false, &flag.place);
        }
    }
    for (name, key) in [
        ("ZRAM_PERCENTAGE", "size"),
        ("MEM_LIMIT_PERCENTAGE", "limit"),
    ] {
        match variables.take(name)? {
            Some(setting) => swap.set(key, share(&setting)?, &setting.place),
            None => {
                swap.set(key, "50%", &file);
                notes.add(
                    &file,
                    format!("{name} is not set, so the {key} is Armbian's 50%"),
                );
            }
        }
    }
    if swap.get("limit").is_some_and(|limit| limit.text == "0%") {
        swap.unset("limit");
    }
    swap.set("priority", 5, &file);
    swap_settings(
        &mut swap,
        &mut variables,
        ["SWAP_ALGORITHM", "SWAP_PRIORITY"],
        notes,
    )?;
    if let Some(device) = variables.take("ZRAM_BACKING_DEV")? {
        set_backing(&mut swap, &device, notes);
    }
    variables.note_the_rest(notes, why_unused);
    notes.add(
        &file,
        "only swap is imported: Armbian's service also sets up zram for /var/log and /tmp, and \
         keeps doing so with SWAP=false",
    );
    draft.leaves_mounts = true;
    draft.add(swap)
}

pub fn read_pop(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let notes = &mut draft.notes;
    let mut variables = ShellVariables::read(text, notes)?;
    let file = FileLocation::whole(&text.path);
    let mut swap = Section::new("swap", file.clone());
    let mut percent = 100.0;
    if let Some(portion) = variables.take("PORTION")? {
        let given = values::percentage(&portion)?;
        percent = given.clamp(1.0, 200.0);
        if percent != given {
            let note = format!("pop-zram keeps PORTION from 1 to 200, so it is {percent}");
            notes.add(&portion.place, note);
        }
    }
    let most = variables.take("MAX_SIZE")?;
    let most = most.as_ref().map_or(Ok(16 * GIB), mebibytes)? / MIB;
    swap.set(
        "size",
        format!("min(ram * {}, {most})", percent / 100.0),
        &file,
    );
    swap.set("priority", 1000, &file);
    match variables.take("ALGO")? {
        Some(Setting { text, place }) => set_algorithm(&mut swap, &text, &place, notes),
        None => swap.set("algorithm", "zstd", &file),
    }
    match variables.take("SWAPPINESS")? {
        Some(Setting { text, place }) => note_sysctl("swappiness", &text, &place, notes),
        None => note_sysctl("swappiness", "180", &file, notes),
    }
    if let Some(Setting { text, place }) = variables.take("PAGE_CLUSTERS")? {
        note_sysctl("page-cluster", &text, &place, notes);
    }
    variables.note_the_rest(notes, |_| None);
    draft.add(swap)
}

/// Sets the algorithm and the priority from the two variables with the given names.
pub fn swap_settings(
    swap: &mut Section,
    variables: &mut ShellVariables,
    [algorithm, priority]: [&str; 2],
    notes: &mut ImportNotes,
) -> anyhow::Result<()> {
    if let Some(Setting { text, place }) = variables.take(algorithm)? {
        set_algorithm(swap, &text, &place, notes);
    }
    match variables.take(priority)? {
        Some(Setting { text, place }) => set_priority(swap, &text, &place),
        None => Ok(()),
    }
}

/// Why a leftover variable was not imported. `None` if there is no specific reason.
fn why_unused(name: &str) -> Option<&'static str> {
    match name {
        "SIZE" | "PERCENTAGE" | "ALLOCATION" => Some("is overridden by another size in the file"),
        "CORES" | "ZRAM_MAX_DEVICES" => Some(values::ONE_DEVICE_IS_ENOUGH),
        _ => None,
    }
}
