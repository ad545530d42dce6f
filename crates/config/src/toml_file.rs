//! Parses denseram's TOML format: a `version`, and one `[device.NAME]` table for each device.

use denseram_device::parse_name;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::section::{Section, keys};
use super::text::{FileLocation, Text, nearest};

/// The version of the format that this release reads and writes.
pub const VERSION: &str = "1";

/// Reads one file into `sections`. Its settings override those of earlier files.
pub fn read_into(sections: &mut Vec<Section>, text: &Text) -> anyhow::Result<()> {
    let root = DeTable::parse(&text.content).map_err(|error| syntax_error(&error, text))?;
    let root = root.get_ref();
    // Check the version first. Otherwise a newer format would be reported as having unknown keys.
    if let Some(version) = root.get("version")
        && scalar(version.get_ref()).as_deref() != Some(VERSION)
    {
        return Err(text.place(version.span().start).error(format!(
            "this release reads only version = {VERSION}; a later format needs a later denseram"
        )));
    }
    for (key, place, value) in entries(root, text) {
        match (key, value.as_table()) {
            ("version", _) => {}
            ("device", Some(devices)) => {
                for (name, place, value) in entries(devices, text) {
                    let Some(table) = value.as_table() else {
                        return Err(place.error(outside_a_device(name)));
                    };
                    parse_name(name).map_err(|problem| place.error(problem))?;
                    read_device(Section::find_or_add(sections, name, &place)?, table, text)?;
                }
            }
            (key, None) if keys().any(|known| known == key) => {
                return Err(place.error(outside_a_device(key)));
            }
            (key, None) if key != "device" => {
                return Err(place.error(unknown(key, keys().chain(["version"]))));
            }
            (key, _) => {
                return Err(place.error(format!(
                    "{key:?} is not understood here; each device is a table like [device.swap]. \
                     To convert one of zram's files, use `denseram import`"
                )));
            }
        }
    }
    Ok(())
}

fn read_device(section: &mut Section, table: &DeTable, text: &Text) -> anyhow::Result<()> {
    for (key, place, value) in entries(table, text) {
        let Some(key) = keys().find(|&known| known == key) else {
            return Err(place.error(unknown(key, keys())));
        };
        let Some(value) = scalar(value) else {
            let found = value.type_str();
            return Err(place.error(format!("{key} takes one plain value, not this {found}")));
        };
        section.set(key, value, &place);
    }
    Ok(())
}

/// A table's entries, in the order in which they appear in the file.
fn entries<'a, 'i>(
    table: &'a DeTable<'i>,
    text: &Text,
) -> impl Iterator<Item = (&'a str, FileLocation, &'a DeValue<'i>)> {
    let mut entries: Vec<(&Spanned<DeString>, _)> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries.into_iter().map(|(key, value)| {
        (
            key.get_ref().as_ref(),
            text.place(key.span().start),
            value.get_ref(),
        )
    })
}

/// A value as text, so that `100` and `"100"` mean the same. `None` for arrays, tables and dates.
fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.trim().into()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}

fn unknown(key: &str, known: impl Iterator<Item = &'static str>) -> String {
    format!(
        "unknown key {key:?}; the nearest valid key is {:?}",
        nearest(key, &Vec::from_iter(known))
    )
}

fn outside_a_device(key: &str) -> String {
    format!("{key:?} belongs to a device; put it below a line like [device.swap]")
}

fn syntax_error(error: &toml::de::Error, text: &Text) -> anyhow::Error {
    let offset = error.span().map_or(0, |span| span.start);
    let place = text.place(offset);
    let line = text.statements().find(|(found, _)| *found == place);
    let line = line.map_or("", |(_, line)| line);
    let hint = if line.contains(['“', '”', '‘', '’', '\u{a0}']) {
        "; retype its quotes and spaces as plain ones"
    } else if line.contains('=') && !line.contains(['"', '\'']) {
        "; text needs quotes, as in size = \"2G\""
    } else {
        ""
    };
    let excerpt: String = line.chars().take(60).collect();
    place.error(format!(
        "cannot read `{excerpt}`: {}{hint}",
        error.message()
    ))
}
