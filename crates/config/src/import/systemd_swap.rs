//! Imports the zram settings of systemd-swap's `swap.conf` and its drop-ins.

use std::path::Path;

use denseram_device::amount;
use denseram_size::{self as size, GIB, KIB, MIB};

use super::defaults::swap_settings;
use super::draft::Draft;
use super::layers::SYSTEMD_SWAP;
use super::shell::ShellVariables;
use super::values::{self, is_true, kernel_size, set_limit};
use crate::section::{Section, Setting};
use crate::text::{FileLocation, Text};

pub fn read(draft: &mut Draft, path: &Path, main: Option<Text>) -> anyhow::Result<()> {
    let (notes, mut variables) = (&mut draft.notes, ShellVariables::default());
    SYSTEMD_SWAP.read_each(path, main, notes, |text, notes| {
        variables.read_more(text, notes)
    })?;
    let file = FileLocation::whole(path);
    let mut swap = Section::new("swap", file.clone());
    if !(variables.take("zram_enabled")?).is_some_and(|flag| is_true(&flag)) {
        swap.set("enabled", false, &file);
        notes.add(
            &file,
            "zram_enabled is off; to get swap anyway, delete enabled = false",
        );
    }
    match variables
        .take_as_written("zram_size")
        .filter(|it| !it.text.is_empty())
    {
        Some(setting) => swap.set("size", size(&setting)?, &setting.place),
        None => swap.set("size", "25%", &file),
    }
    if let Some(Setting { text, place }) = variables.take("zram_mem_limit")? {
        set_limit(&mut swap, &text, &place)?;
    }
    swap.set("priority", i16::MAX, &file);
    swap_settings(&mut swap, &mut variables, ["zram_alg", "zram_prio"], notes)?;
    variables.note_the_rest(notes, |name| match name {
        "zram_count" | "zram_streams" => Some(values::ONE_DEVICE_IS_ENOUGH),
        _ if name.starts_with("zswap_") => Some("is left out: zswap is better off beside denseram"),
        _ if name.starts_with("swapf") => Some("is left out; for a file to spill to, set backing"),
        _ => None,
    });
    draft.add(swap)
}

/// Translates `zram_size`, the total size of all devices. It is a number of bytes with an optional unit, or
/// shell arithmetic on `RAM_SIZE`.
fn size(Setting { text, place }: &Setting) -> anyhow::Result<String> {
    if !text.contains(['$', '`']) {
        return kernel_size(text, place);
    }
    let sum = || {
        let (sum, unit) = match text.strip_prefix("$((") {
            Some(rest) => rest.rsplit_once("))")?,
            None => text.split_at(text.rfind('}').map_or(text.len(), |end| end + 1)),
        };
        let unit = size::parse(&format!("1{unit}")).ok()?;
        // RAM_SIZE is in bytes, except in the releases whose files end the size with K, where it is in KiB.
        let ram = format!("(ram * {})", if unit == KIB { KIB } else { MIB });
        let sum = sum
            .to_lowercase()
            .replace(['$', '{', '}'], "")
            .replace("ram_size", &ram);
        let expression = format!("({sum}) / {}", MIB as f64 / unit as f64);
        let at = |ram| amount::evaluate(&expression, ram).ok();
        let (one, two) = (at(GIB)?, at(2 * GIB)?);
        let is_share = two == 2.0 * one;
        Some(match is_share {
            true => format!("{}%", one * 100.0 / (GIB / MIB) as f64),
            false => expression,
        })
    };
    sum().ok_or_else(|| {
        place.error(format!(
            "only a shell can work out zram_size={text}, and nothing in the file is run; import a \
             copy with the value written out"
        ))
    })
}
