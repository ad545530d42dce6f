//! The processes that run a device, and the formats through which commands talk to them.
//!
//! The *keeper* holds the device's shared memory (the region) and file descriptors. It forks the *worker*,
//! which serves I/O. The *standby* takes over if the keeper dies. On swap, the *supplier* frees memory for
//! a restart. See `docs/internals/design.md`.

mod apart;
mod ballast;
mod boost;
mod commands;
mod keeper;
pub mod memory_plan;
pub mod probe;
pub mod protocol;
pub mod record;
pub mod registry;
pub mod shared_state;
pub mod startup;
pub mod status;
mod stuck_cgroup;
pub mod thaw;
mod worker;

use std::io::Write;
use std::process::ExitCode;

pub use self::apart::{CGROUP_PREFIX, leave_own_cgroup};
use self::record::Record;
use self::shared_state::{SharedState, StateField};
pub use self::worker::may_use_real_time;
use crate::store::{TRAINING_HEAP_BYTES, train_dictionary};
use crate::sys::{memory, process};

/// The `argv[0]` of a device's processes. At shutdown, systemd spares processes whose name starts with `@`.
pub const PROGRAM: &str = "@denseram";

/// True if a process whose `argv[0]` is `program` belongs to a device.
pub fn is_daemon(program: &str) -> bool {
    program.starts_with("@dense")
}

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
        ["thaw"] => thaw::watch(),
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

/// False for a bare device that has a swap header but is not yet in `/proc/swaps`, and otherwise true.
/// Until swap-outs depend on such a device, it must not change kernel settings or kill programs.
fn is_swapped_on(record: &Record, state: &SharedState) -> bool {
    !record.swap.is_expected || state.is_set(StateField::IsSwappedOn)
}

fn may_kill(record: &Record, state: &SharedState) -> bool {
    record.kills() && is_swapped_on(record, state)
}

/// Starts the kernel's OOM killer. False if this device is not allowed to. The call neither allocates nor
/// waits, because the kernel does the kill on a thread of its own.
fn start_oom_killer(record: &Record, state: &SharedState) -> bool {
    let trigger = record.fds.sysrq.filter(|_| may_kill(record, state));
    let Some(Ok(trigger)) = trigger.map(process::inherited) else {
        return false;
    };
    let _ = rustix::io::write(trigger, b"f");
    state.count(StateField::OomKills);
    true
}

/// Writes one line to the device's log, with a single `write` and without allocating.
fn log(name: &str, message: std::fmt::Arguments) {
    let mut line = std::io::Cursor::new([0; 512]);
    let _ = writeln!(line, "denseram: {name}: {message}");
    let _ = rustix::io::write(
        rustix::stdio::stderr(),
        &line.get_ref()[..line.position() as usize],
    );
}
