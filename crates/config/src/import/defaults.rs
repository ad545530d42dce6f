//! Imports three files of shell variables: `zramswap` (zram-tools), `armbian-zram-config` and `pop-zram`.

use std::path::Path;

use denseram_device::amount;
use denseram_size::{GIB, MIB};

use super::draft::Draft;
use super::notes::ImportNotes;
use super::shell::ShellVariables;
use super::tool::Tool;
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
        let (size, whose) = match installed_default_size(&text.path) {
            Some(size) => (size, "the installed zram-tools"),
            None => (512, "zram-tools 0.3.7 (256 MiB in 0.3.3)"),
        };
        swap.set("size", amount::write(u64::from(size) * MIB), &file);
        notes.add(
            &file,
            format!("no size is set, so it was {size} MiB, the default of {whose}"),
        );
    }
    swap_settings(&mut swap, &mut variables, ["ALGO", "PRIORITY"], notes)?;
    variables.note_the_rest(notes, why_unused);
    draft.add(swap)
}

/// The default size in the zram-tools script of the system that holds `file`, in MiB. It differs between
/// releases. `None` if the script is not found.
fn installed_default_size(file: &Path) -> Option<u32> {
    let script = Text::read(&Tool::ZramTools.root_of(file)?.join("usr/sbin/zramswap")).ok()?;
    let (_, rest) = script.content.split_once("${SIZE:=")?;
    rest.split_once('}')?.0.parse().ok()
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

/// Imports pop-zram. `text` is the file at `path`, or `None` if that is missing and the script's defaults apply.
pub fn read_pop(draft: &mut Draft, path: &Path, text: Option<Text>) -> anyhow::Result<()> {
    let (notes, mut variables) = (&mut draft.notes, ShellVariables::default());
    if let Some(text) = &text {
        variables.read_more(text, notes)?;
    }
    let shipped = Tool::PopZram
        .root_of(path)
        .map(|root| root.join(Tool::PopZram.files()[1]));
    if let Some(shipped) = shipped.filter(|it| it.exists()) {
        let note = "this file has no effect: pop-zram reads only /etc/pop-zram, and uses its own \
                    defaults without that";
        notes.add(&FileLocation::whole(&shipped), note);
    }
    let file = FileLocation::whole(path);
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
