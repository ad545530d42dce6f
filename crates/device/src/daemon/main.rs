//! The entry point of a device's processes, which are this program under another name.

use std::io::Write;
use std::process::ExitCode;

use denseram_dirsync::thaw;
use denseram_linux::{log, memory, process};
use denseram_store::{TRAINING_HEAP_BYTES, train_dictionary};
use denseram_swap::stuck_cgroup;

use super::apart::{self, PROGRAM};
use super::keeper;
use super::record::SHUTDOWN_SIGNAL;

/// If this process was started as one of a device's processes, runs it and returns its exit code. `None`
/// for an ordinary command.
///
/// During an upgrade one release passes these arguments to another, so their meaning must never change.
pub fn run_if_started_as_one() -> Option<ExitCode> {
    std::env::args_os()
        .next()
        .filter(|program| program == PROGRAM)?;
    let _ = rustix::thread::set_name(c"denseram");
    // Exit on any panic. A worker with one dead thread would hang its device, but a dead worker is
    // replaced.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(101)
    }));
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["keep", _name, record, role @ ..] => keeper::run(record, role),
        ["thaw"] => {
            process::ignore_signals(&[SHUTDOWN_SIGNAL]);
            apart::rename(c"dense-thaw", "");
            thaw::watch()
        }
        ["train"] => train(false),
        ["train-urgently"] => train(true),
        ["relieve-cgroup", name] => {
            process::set_real_time(0);
            stuck_cgroup::relieve(name).or_else(|error| {
                log(
                    name,
                    format_args!("cannot relieve a stuck cgroup: {error:#}"),
                );
                Ok(())
            })
        }
        _ => Err(anyhow::anyhow!(
            "this denseram does not know the request {arguments:?}"
        )),
    };
    // The parent reads the reason for a failure from our standard output.
    let failed = outcome
        .inspect_err(|error| drop(write!(std::io::stdout(), "{error:#}")))
        .is_err();
    Some(ExitCode::from(u8::from(failed)))
}

/// Trains a dictionary from the sample on standard input. Training allocates, which a swap worker must not,
/// so it runs in this short-lived process, which the OOM killer may end.
///
/// `is_urgent` means that room is short, and a fast program could fill the store before training ends. Each
/// new page would then cost this process seconds in reclaim. So it raises its priority above other
/// programs, and allocates and locks all its memory at the start.
fn train(is_urgent: bool) -> anyhow::Result<()> {
    process::set_real_time(0);
    let _ = process::set_io_flusher(false);
    let _ = process::set_oom_score(0);
    if is_urgent {
        let _ = rustix::process::setpriority_process(None, -20);
        let _ = memory::lock_process(std::iter::empty());
        memory::fix_heap_size(TRAINING_HEAP_BYTES);
    }
    let mut out = std::io::stdout().lock();
    // A failure means that the worker has ended, so nobody is left to tell.
    let _ = train_dictionary(std::io::stdin().lock(), &mut out).and_then(|()| out.flush());
    Ok(())
}
