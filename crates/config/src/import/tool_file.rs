//! Imports one tool's file, by handing the file to the importer for that tool.

use std::fs;
use std::path::Path;

use anyhow::{Context, bail};

use super::draft::Draft;
use super::tool::Tool;
use super::{
    asd, defaults, folder2ram, generator, log2ram, recognise, swap_files, systemd_swap, udev,
    zram_init, ztab,
};
use crate::text::{self, FileLocation, Text};

/// Imports the file at `path`. If `path` is a drop-in, `main` is its main file, and otherwise `main`
/// equals `path`. A main file need not exist if it has drop-ins. If `tool` is `None`, the tool is detected.
pub fn detect_and_read(
    draft: &mut Draft,
    path: &Path,
    main: &Path,
    tool: Option<Tool>,
) -> anyhow::Result<()> {
    if main != path {
        fs::metadata(path).with_context(|| format!("cannot read {path:?}"))?;
        let note = "drop-ins count only together, so all are imported with their main file";
        draft.notes.add(&FileLocation::whole(path), note);
    }
    if !text::is_present(main) {
        let by_contents = || recognise::recognise(&Text::read(path).ok()?).ok();
        let tool = tool
            .or_else(|| recognise::by_name(main))
            .or_else(by_contents);
        if let Some((tool, layers)) = tool.and_then(|tool| Some((tool, tool.layers()?)))
            && (layers.has_files(main)? || generator::is_asked_for(main))
        {
            return read(draft, tool, main, None);
        }
    }
    let text = Text::read(main)?;
    let tool = tool.map_or_else(|| recognise::recognise(&text), Ok)?;
    read(draft, tool, main, Some(text))
}

/// Runs the importer for `tool`. `text` is the file at `path`; it may be `None` only for a tool that works
/// without that file.
pub fn read(draft: &mut Draft, tool: Tool, path: &Path, text: Option<Text>) -> anyhow::Result<()> {
    let (before, mut has_other_rules) = (draft.sections.len(), false);
    match (tool, text) {
        (Tool::ZramGenerator, text) => generator::read(draft, path, text)?,
        (Tool::RpiSwap, text) => swap_files::read_rpi_swap(draft, path, text)?,
        (Tool::SystemdSwap, text) => systemd_swap::read(draft, path, text)?,
        (Tool::PopZram, text) => defaults::read_pop(draft, path, text)?,
        (_, None) => bail!("{path:?} does not exist"),
        (Tool::ZramTools, Some(text)) => defaults::read_zramswap(draft, &text)?,
        (Tool::Armbian, Some(text)) => defaults::read_armbian(draft, &text)?,
        (Tool::ZramConfig, Some(text)) => ztab::read(draft, &text)?,
        (Tool::Udev, Some(text)) => has_other_rules = udev::read(draft, &text)?,
        (Tool::Log2ram, Some(text)) => log2ram::read(draft, &text)?,
        (Tool::ZramInit, Some(text)) => zram_init::read(draft, &text)?,
        (Tool::Folder2ram, Some(text)) => folder2ram::read(draft, &text)?,
        (Tool::AnythingSyncDaemon, Some(text)) => asd::read(draft, &text)?,
        (Tool::DphysSwapfile, Some(text)) => swap_files::read_dphys_swapfile(draft, &text)?,
    }
    draft
        .switch_off
        .add(tool, path, &draft.sections[before..], has_other_rules);
    if !draft.tools.contains(&tool) {
        draft.tools.push(tool);
    }
    Ok(())
}
