//! Parses the command line and runs the chosen verb (subcommand). Each verb has a file of its own.

mod admin;
mod device;
mod measure;
mod output;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A compressed RAM block device: swap or a scratch disk that holds more than zram
#[derive(Parser)]
#[command(name = "denseram", version)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    #[command(flatten)]
    Device(device::DeviceVerb),
    #[command(flatten)]
    Admin(admin::AdminVerb),
    #[command(flatten)]
    Measure(measure::MeasureVerb),
}

/// Parses the arguments, or exits with a usage error. Very long arguments are shortened in the error message.
fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|error| {
        let message = error.to_string();
        let shortened = denseram_config::shortened(&message);
        if !error.use_stderr() || shortened == message {
            error.exit();
        }
        output::note(&shortened);
        std::process::exit(error.exit_code())
    })
}

/// Runs the `denseram` command with this process's arguments.
pub fn main() -> ExitCode {
    if let Some(status) = denseram_device::daemon::run_if_started_as_one() {
        return status;
    }
    denseram_linux::process::expect_children();
    let outcome = measure::run_as_alias()
        .or_else(admin::run_as_mount_helper)
        .or_else(admin::run_as_umount_helper)
        .unwrap_or_else(|| match parse().verb {
            Verb::Admin(verb) => verb.run(Cli::command),
            Verb::Device(verb) => verb.run(),
            Verb::Measure(verb) => verb.run(),
        });
    outcome.unwrap_or_else(|error| {
        output::print_message(error);
        ExitCode::FAILURE
    })
}
