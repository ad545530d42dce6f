//! Shows on standard error which phase is running.

use std::cell::RefCell;
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};

use super::plan::{BenchPlan, BonnieVersion};
use crate::phase::Phase;

pub struct BenchProgress {
    style: Style,
    /// The text shown before each progress bar.
    label: String,
    running: RefCell<Option<ProgressBar>>,
}

#[derive(PartialEq)]
enum Style {
    Silent,
    /// The same progress lines as bonnie++ prints, which scripts may wait for.
    Lines,
    Bars,
}

impl BenchProgress {
    /// Shows bars on a terminal, and otherwise bonnie++'s progress lines.
    pub fn like_bonnie(quiet: bool) -> Self {
        match quiet {
            true => Self::new(Style::Silent, ""),
            false => Self::bars_or(Style::Lines, ""),
        }
    }

    /// Shows bars on a terminal, and otherwise one line for the whole run.
    pub fn labelled(label: &str) -> Self {
        let progress = Self::bars_or(Style::Silent, &format!("{label}: "));
        if progress.style == Style::Silent {
            say(&format!("Measuring {label}\n"));
        }
        progress
    }

    fn bars_or(fallback: Style, label: &str) -> Self {
        let can_draw = io::stderr().is_terminal() && !ProgressBar::new(0).is_hidden();
        Self::new(if can_draw { Style::Bars } else { fallback }, label)
    }

    fn new(style: Style, label: &str) -> Self {
        Self {
            style,
            label: label.into(),
            running: RefCell::default(),
        }
    }

    pub(super) fn begin(&self, phase: Phase, steps: u64, plan: &BenchPlan) -> ProgressBar {
        let bar = match self.style {
            Style::Bars => self.bar(phase.title(), steps),
            Style::Lines | Style::Silent => ProgressBar::hidden(),
        };
        if self.style == Style::Lines {
            say(announcement(phase, plan.method));
        }
        self.running.replace(Some(bar.clone()));
        bar
    }

    /// Starts a spinner for the repeated create and delete passes. It is shown only on a terminal: bonnie++
    /// does not repeat phases, so it has no progress line for them.
    pub(super) fn begin_repeats(&self) -> ProgressBar {
        if self.style != Style::Bars {
            return ProgressBar::hidden();
        }
        let bar = ProgressBar::new_spinner()
            .with_message(format!("{}Repeating the short phases", self.label));
        bar.tick();
        bar
    }

    fn bar(&self, title: &str, steps: u64) -> ProgressBar {
        let style = ProgressStyle::with_template("{msg} [{wide_bar}] {percent:>3}% {elapsed:>3}")
            .expect("the template is a constant");
        let bar = ProgressBar::new(steps)
            .with_style(style.progress_chars("=> "))
            .with_message(format!("{}{title:11}", self.label));
        bar.tick();
        bar
    }

    pub(super) fn finish(&self, phase: Phase, plan: &BenchPlan) {
        let seekers = plan.large_file.map_or(0, |file| file.seekers);
        self.end_with(&match phase {
            Phase::Seeks => "done...".repeat(seekers as usize),
            _ if phase.moves_bytes() => "done".into(),
            _ => "done.".into(),
        });
    }

    /// Ends the progress line or bar of an unfinished phase, if there is one.
    pub(super) fn abandon(&self) {
        self.end_with("");
    }

    fn end_with(&self, words: &str) {
        if let Some(bar) = self.running.take() {
            bar.finish_and_clear();
            if self.style == Style::Lines {
                say(&format!("{words}\n"));
            }
        }
    }
}

/// Writes to standard error. Errors are ignored, so that a run continues after its terminal closes.
fn say(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

fn announcement(phase: Phase, method: BonnieVersion) -> &'static str {
    match (phase, method) {
        (Phase::Putc, BonnieVersion::V1) => "Writing with putc()...",
        (Phase::Putc, BonnieVersion::V2) => "Writing a byte at a time...",
        (Phase::PutBlock, _) => "Writing intelligently...",
        (Phase::Rewrite, _) => "Rewriting...",
        (Phase::Getc, BonnieVersion::V1) => "Reading with getc()...",
        (Phase::Getc, BonnieVersion::V2) => "Reading a byte at a time...",
        (Phase::GetBlock, _) => "Reading intelligently...",
        (Phase::Seeks, _) => "start 'em...",
        (Phase::SeqCreate, _) => "Create files in sequential order...",
        (Phase::SeqStat, _) => "Stat files in sequential order...",
        (Phase::SeqDel, _) => "Delete files in sequential order...",
        (Phase::RanCreate, _) => "Create files in random order...",
        (Phase::RanStat, _) => "Stat files in random order...",
        (Phase::RanDel, _) => "Delete files in random order...",
    }
}
