//! `denseram switch`: shows the estimate and the plan, asks, and moves this machine to denseram or back.

use std::fs::File;
use std::io;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, bail, ensure};

use super::doctor::check_routes;
use super::selection::this_host;
use super::stop_signals::catch_stop_signals;
use crate::cli::output::{note, print, print_message};
use crate::switch::{
    Disk, Outcome, Plan, Record, Switch, Systemd, check_machine, describe_plan, describe_undo,
};

const LOCK: &str = "/run/denseram.switch-lock";
const SWITCHED: &str =
    "This machine has switched to denseram. `denseram doctor` has advice on tuning.";

#[derive(clap::Args)]
pub struct SwitchArgs {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Show the plan, but change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Go back to the set-up from before the switch
    #[arg(long)]
    undo: bool,
}

/// What the user is asked to agree to.
enum Work {
    Switch(Box<Plan>),
    /// The steps after the commit, which are safe to repeat.
    Finish(Record),
    Undo(Record),
}

pub fn run(args: &SwitchArgs) -> anyhow::Result<ExitCode> {
    check_machine()?;
    let _lock = (!args.dry_run).then(lock).transpose()?;
    let disk = &Disk { root: "/".into() };
    let system = &Systemd {
        host: this_host(),
        interrupted: Default::default(),
    };
    let switch = Switch { disk, system };
    let work = match Record::load(disk)? {
        Some(record) if args.undo => {
            print(&describe_undo(&record))?;
            Work::Undo(record)
        }
        None if args.undo => {
            print("There is no switch to undo.\n")?;
            return Ok(ExitCode::SUCCESS);
        }
        Some(record) if switch.is_committed() => {
            print(
                "This machine has switched already. The plan: start denseram, and turn off any old swap that is left.\n",
            )?;
            Work::Finish(record)
        }
        Some(_) => bail!(
            "an earlier switch was interrupted, or is not fully undone; the old set-up is in force. \
             Run `denseram switch --undo` to delete what is left, and then switch again"
        ),
        None => {
            let plan = Plan::make(disk, system, system.host)?;
            check_routes(plan.has_swap(), plan.directories().next().is_some())?;
            if plan.has_swap() {
                show_estimate()?;
            }
            print(&describe_plan(&plan, disk))?;
            Work::Switch(Box::new(plan))
        }
    };
    if args.dry_run {
        return Ok(ExitCode::SUCCESS);
    }
    if !args.yes {
        ask()?;
    }

    // Until now, Ctrl-C could simply end the process.
    let system = &Systemd {
        host: system.host,
        interrupted: catch_stop_signals()?,
    };
    let switch = Switch { disk, system };
    match work {
        Work::Switch(plan) => report(switch.forward(&plan)?, SWITCHED),
        Work::Finish(record) => report(switch.finish(&record)?, SWITCHED),
        Work::Undo(record) => {
            let outcome = switch.undo(&record);
            let again =
                "the undo is not complete; fix this, and run `denseram switch --undo` again";
            report(outcome.context(again)?, "This machine has switched back.")
        }
    }
}

fn lock() -> anyhow::Result<File> {
    let file = File::create(LOCK).with_context(|| format!("cannot write {LOCK}"))?;
    ensure!(
        file.try_lock().is_ok(),
        "another `denseram switch` is running; wait for it to end"
    );
    Ok(file)
}

/// The estimate is only advice, so the switch goes on without one. It has a process of its own, whose sample of
/// other programs' memory is gone before any pages move.
fn show_estimate() -> anyhow::Result<()> {
    let mut estimate = Command::new(std::env::current_exe()?);
    let status = estimate.arg("estimate").stdin(Stdio::null()).status();
    if !status.is_ok_and(|status| status.success()) {
        print_message("warning: there is no estimate");
    }
    print("\n")
}

fn ask() -> anyhow::Result<()> {
    note("Go ahead? [y/N] ");
    let mut answer = String::new();
    if io::stdin().read_line(&mut answer).unwrap_or(0) == 0 {
        note("\n");
        bail!("there was no answer, so nothing was changed; in a script, use --yes");
    }
    let is_yes = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
    ensure!(is_yes, "nothing was changed");
    Ok(())
}

fn report(outcome: Outcome, success: &str) -> anyhow::Result<ExitCode> {
    outcome.notes.iter().for_each(print_message);
    print(&format!("{success}\n"))?;
    if !outcome.until_reboot.is_empty() {
        print(&format!(
            "Reboot to finish. {}\n",
            outcome.until_reboot.join(" ")
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}
