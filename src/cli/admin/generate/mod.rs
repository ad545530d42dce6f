//! `denseram generate`: writes manual pages and completions for packages, and systemd drop-ins at each boot.

mod ordering;
mod sleep_units;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap_complete::Shell;

use super::selection::ConfigFile;

#[derive(clap::Subcommand)]
pub enum Files {
    /// Write a manual page for the command and for each verb
    Manuals { directory: PathBuf },
    /// Write completions for bash, fish and zsh
    Completions { directory: PathBuf },
    /// Write systemd drop-ins that start the services after the file systems that they need, and the units for sleep
    Ordering {
        directory: PathBuf,
        #[command(flatten)]
        file: ConfigFile,
    },
}

/// Writes `files`. `whole_command` builds the description of all of denseram's verbs and flags.
pub fn run(files: &Files, whole_command: fn() -> clap::Command) -> anyhow::Result<ExitCode> {
    let (Files::Manuals { directory }
    | Files::Completions { directory }
    | Files::Ordering { directory, .. }) = files;
    let unwritable = || format!("cannot write in {directory:?}");
    fs::create_dir_all(directory).with_context(unwritable)?;
    match files {
        Files::Manuals { .. } => {
            let mut command = whole_command().disable_help_subcommand(true);
            command.build();
            write_manuals(&command, directory)
        }
        Files::Completions { .. } => [Shell::Bash, Shell::Fish, Shell::Zsh]
            .into_iter()
            .try_for_each(|shell| {
                clap_complete::generate_to(shell, &mut whole_command(), "denseram", directory)
                    .map(drop)
            }),
        Files::Ordering { file, .. } => {
            // These come first, because a mistake in the configuration must not affect them.
            sleep_units::write(directory).with_context(unwritable)?;
            ordering::write(&file.load()?, directory)
        }
    }
    .with_context(unwritable)?;
    Ok(ExitCode::SUCCESS)
}

fn write_manuals(command: &clap::Command, directory: &Path) -> std::io::Result<()> {
    clap_mangen::Man::new(command.clone())
        .source(concat!("denseram ", env!("CARGO_PKG_VERSION")))
        .generate_to(directory)?;
    let mut verbs = command.get_subcommands().filter(|verb| !verb.is_hide_set());
    verbs.try_for_each(|verb| write_manuals(verb, directory))
}
