//! The processes behind a device, and the formats through which commands reach them.
//!
//! A *keeper* holds the device's region and descriptors, and forks a *worker* that serves I/O.
//! A *standby* takes the keeper's place when that dies. See `docs/design.md`.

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
use self::shared_state::{Field, SharedState};
pub use self::worker::may_use_real_time;
use crate::store::{TRAINING_HEAP_BYTES, train_dictionary};
use crate::sys::{memory, process};

/// What the daemon's processes are started as. systemd spares such a name at shutdown.
pub const PROGRAM: &str = "@denseram";

/// Whether a process whose first argument is `program` is one of a device's own.
pub fn is_daemon(program: &str) -> bool {
    program.starts_with("@dense")
}

/// If this process was started as one of a device's own, runs it to its end. These arguments pass
/// between releases at an upgrade, so their meaning is fixed.
pub fn run_if_started_as_one() -> Option<ExitCode> {
    std::env::args_os()
        .next()
        .filter(|program| program == PROGRAM)?;
    let _ = rustix::thread::set_name(c"denseram");
    // A worker with one dead thread would hang its device, while a dead worker is replaced.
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
    // Whoever started it reads the reason from standard output.
    let failed = outcome
        .inspect_err(|error| drop(write!(std::io::stdout(), "{error:#}")))
        .is_err();
    Some(ExitCode::from(u8::from(failed)))
}

/// Trains a dictionary as an ordinary process, which the kernel may kill. If that `is_urgent`, it must
/// be done before programs have filled the store, so it runs ahead of them. It also takes and locks
/// all its memory at once: when the store is full, each page would cost it seconds in reclaim.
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
    // The worker may have ended meanwhile, and then nobody needs to know.
    let _ = train_dictionary(std::io::stdin().lock(), &mut out).and_then(|()| out.flush());
    Ok(())
}

/// Whether swap-outs depend on a device whose processes run as those of swap. Until they do, it leaves
/// the machine alone.
fn is_swapped_on(record: &Record, state: &SharedState) -> bool {
    !record.swap.is_expected || state.is_set(Field::IsSwappedOn)
}

fn may_kill(record: &Record, state: &SharedState) -> bool {
    record.kills() && is_swapped_on(record, state)
}

/// False if this device may not. It neither allocates nor waits: the kernel kills on a thread of its own.
fn start_oom_killer(record: &Record, state: &SharedState) -> bool {
    let trigger = record.fds.sysrq.filter(|_| may_kill(record, state));
    let Some(Ok(trigger)) = trigger.map(process::inherited) else {
        return false;
    };
    let _ = rustix::io::write(trigger, b"f");
    state.count(Field::OomKills);
    true
}

/// Writes one line to the device's log, in one piece and without allocating.
fn log(name: &str, message: std::fmt::Arguments) {
    let mut line = std::io::Cursor::new([0; 512]);
    let _ = writeln!(line, "denseram: {name}: {message}");
    let _ = rustix::io::write(
        rustix::stdio::stderr(),
        &line.get_ref()[..line.position() as usize],
    );
}
