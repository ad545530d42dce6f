//! The two files in /etc/default: zram-tools' `zramswap` and `armbian-zram-config`.

use super::shell::{self, Variables};
use super::{Draft, Notes, set_algorithm, set_priority};
use crate::amount;
use crate::config::section::{Section, Setting};
use crate::config::text::{Place, Text};
use crate::size::{self, MIB};

/// The variables by which a file is known as zram-tools'. The last three are its old ones.
pub const ZRAMSWAP_KEYS: [&str; 7] = [
    "ALGO",
    "PERCENT",
    "SIZE",
    "PRIORITY",
    "PERCENTAGE",
    "ALLOCATION",
    "CORES",
];
/// The variables by which a file is known as Armbian's.
pub const ARMBIAN_KEYS: [&str; 7] = [
    "ENABLED",
    "ZRAM_PERCENTAGE",
    "MEM_LIMIT_PERCENTAGE",
    "SWAP_ALGORITHM",
    "SWAP_PRIORITY",
    "ZRAM_BACKING_DEV",
    "ZRAM_MAX_DEVICES",
];

pub fn read_zramswap(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let notes = &mut draft.notes;
    let mut variables = Variables::read(text, notes)?;
    let file = Place::whole(&text.path);
    let mut swap = Section::new("swap", file.clone());
    for name in ["PERCENT", "SIZE", "PERCENTAGE", "ALLOCATION"] {
        let Some(setting) = variables.take(name)? else {
            continue;
        };
        let size = if name.starts_with("PERCENT") {
            share(&setting)?
        } else {
            mebibytes(&setting)?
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
    note_the_rest(variables, notes);
    draft.sections.push(swap);
    Ok(())
}

pub fn read_armbian(draft: &mut Draft, text: &Text) -> anyhow::Result<()> {
    let notes = &mut draft.notes;
    let mut variables = Variables::read(text, notes)?;
    let file = Place::whole(&text.path);
    let mut swap = Section::new("swap", file.clone());
    if let Some(size) = variables.take("SIZE")? {
        return Err(size.place.error(
            "ENABLED with SIZE looks like armbian-ramlog, which has no equivalent; import \
             armbian-zram-config instead",
        ));
    }
    for name in ["ENABLED", "SWAP"] {
        if let Some(flag) = variables.take(name)?
            && !["true", "yes", "1"].contains(&flag.text.to_ascii_lowercase().as_str())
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
    if let Some(Setting { text, place }) = variables.take("ZRAM_BACKING_DEV")? {
        swap.set("backing", text, &place);
    }
    note_the_rest(variables, notes);
    notes.add(
        &file,
        "only swap is imported: Armbian's service also sets up zram for /var/log and /tmp, and \
         keeps doing so with SWAP=false",
    );
    draft.sections.push(swap);
    Ok(())
}

fn swap_settings(
    swap: &mut Section,
    variables: &mut Variables,
    [algorithm, priority]: [&str; 2],
    notes: &mut Notes,
) -> anyhow::Result<()> {
    if let Some(Setting { text, place }) = variables.take(algorithm)? {
        set_algorithm(swap, &text, &place, notes);
    }
    match variables.take(priority)? {
        Some(Setting { text, place }) => set_priority(swap, &text, &place),
        None => Ok(()),
    }
}

fn note_the_rest(variables: Variables, notes: &mut Notes) {
    for (name, Setting { place, .. }) in variables.rest() {
        let reason = match name.as_str() {
            "SIZE" | "PERCENTAGE" | "ALLOCATION" => "is overridden by another size in the file",
            "CORES" | "ZRAM_MAX_DEVICES" => "is not needed: one device serves every processor",
            _ => "has no equivalent",
        };
        notes.add(&place, format!("{name} {reason}"));
    }
}

fn share(Setting { text, place }: &Setting) -> anyhow::Result<String> {
    match text.trim_end_matches('%').parse::<f64>() {
        Ok(percent) if percent.is_finite() && percent >= 0.0 => Ok(format!("{percent}%")),
        _ => Err(place.error(format!("{text:?} is not a percentage like 50"))),
    }
}

/// The script multiplies the value out, so `2*1024` works there. A unit says what was meant.
fn mebibytes(Setting { text, place }: &Setting) -> anyhow::Result<String> {
    let bytes = match shell::whole_number(text) {
        Some(count) => Ok(count.saturating_mul(MIB)),
        None => size::parse(text),
    };
    let unreadable = |_| place.error(format!("{text:?} is not a number of MiB like 1024"));
    bytes.map(amount::write).map_err(unreadable)
}
