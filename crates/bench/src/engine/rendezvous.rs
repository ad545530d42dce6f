//! Makes several benchmark processes start each phase together (`-p` and `-y`).

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use denseram_linux::bench::Semaphores;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::stop;
use crate::phase::Phase;

/// The System V semaphore key. It is bonnie++'s, so that the two programs can wait for each other.
const KEY: i32 = 4711;
/// The time between checks while waiting. A blocking call would miss a Ctrl-C that arrived just before it.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// What a process waits for before each phase.
pub enum Rendezvous {
    /// The other processes. Each phase has a semaphore that counts the processes that have not arrived yet.
    Processes(Semaphores),
    /// A line on standard input.
    Prompt,
}

/// Creates the semaphores for `processes` processes that will run with `-y`.
pub fn create(processes: u16) -> Result<()> {
    Semaphores::create(KEY, Phase::all().count() as u16, processes)
        .map(drop)
        .context("cannot create the semaphores; remove old ones with -p -1")
}

pub fn remove() -> Result<()> {
    Semaphores::open(KEY)
        .and_then(Semaphores::remove)
        .context("cannot remove the semaphores that -p N creates")
}

impl Rendezvous {
    pub fn join_processes() -> Result<Self> {
        Semaphores::open(KEY)
            .map(Self::Processes)
            .context("cannot open the semaphores for -y; create them first with -p PROCESSES")
    }

    pub(super) fn wait(&self, phase: Phase) -> Result<()> {
        match self {
            Self::Processes(semaphores) => wait_for_others(semaphores, phase as u16),
            Self::Prompt => prompt(phase as u16),
        }
    }
}

fn wait_for_others(semaphores: &Semaphores, phase: u16) -> Result<()> {
    if let Err(error) = semaphores.try_decrement(phase) {
        return Err(error).context("more runs use -y than -p announced; run -p PROCESSES again");
    }
    while semaphores
        .value(phase)
        .context("cannot wait for the other processes")?
        > 0
    {
        stop::check()?;
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn prompt(phase: u16) -> Result<()> {
    write!(io::stdout(), "\n{phase}:")?;
    io::stdout().flush()?;
    let (stdin, timeout) = (io::stdin(), POLL_INTERVAL.try_into()?);
    let mut byte = [0];
    loop {
        match rustix::event::poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(Errno::INTR) => stop::check()?,
            _ if rustix::io::read(&stdin, &mut byte)? == 0 || byte == *b"\n" => return Ok(()),
            _ => {}
        }
    }
}
