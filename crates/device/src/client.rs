//! Finds a device's record, and sends requests to its control socket.

use std::io::ErrorKind;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use denseram_store::SharedRegion;

use crate::daemon::protocol::{self, ControlReply, ControlRequest, MAX_REPLY};
use crate::daemon::record::{Record, Usage};
use crate::daemon::registry::{self, RegistryEntry};
use crate::daemon::shared_state::{SharedState, StateField};
use crate::daemon::status::Status;

/// How long to wait for the worker's reply. It covers the replacement of a worker. It is also longer than a
/// keeper waits for a new program, so that the client learns how an upgrade ended.
const REPLY_TIMEOUT: Duration = Duration::from_secs(150);
/// The pause before a request is sent again.
pub const POLL: Duration = Duration::from_millis(50);

/// The sorted names of all devices, except those whose processes are known to have ended.
pub fn names() -> anyhow::Result<Vec<String>> {
    let mut names = registry::names()?;
    names.retain(|name| RegistryEntry::new(name).is_ok_and(|entry| !entry.has_ended()));
    Ok(names)
}

pub fn no_such_device(name: &str) -> anyhow::Error {
    let whose = if rustix::process::geteuid().is_root() {
        ""
    } else {
        " (root's need sudo)"
    };
    anyhow!("there is no device named {name}; `denseram list` shows yours{whose}")
}

pub(super) fn load(entry: &RegistryEntry) -> anyhow::Result<Record> {
    entry.load()?.ok_or_else(|| no_such_device(&entry.name))
}

/// Every device record that can be read, including those of devices whose processes have died.
pub(super) fn records() -> impl Iterator<Item = Record> {
    let names = registry::names().unwrap_or_default().into_iter();
    names.filter_map(|name| RegistryEntry::new(&name).ok()?.load().ok()?)
}

/// What a device was created for, even if its processes have ended.
pub fn usage(name: &str) -> anyhow::Result<Usage> {
    Ok(load(&RegistryEntry::new(name)?)?.usage)
}

/// The shared state in a device's region. `None` if the region is gone, or if the device never got far enough
/// to hold data.
pub fn lasting_state(record: &Record) -> Option<SharedState> {
    let region = record.has_lasting_region().then_some(record.region)?;
    let state = SharedState(SharedRegion::attach(region).ok()?);
    let was_made = match record.usage {
        Usage::Mount(_) => StateField::FileSystem,
        _ => StateField::WorkersServed,
    };
    state.is_set(was_made).then_some(state)
}

/// The error for a device that has no process.
pub(super) fn ended(entry: &RegistryEntry) -> anyhow::Error {
    let name = &entry.name;
    match entry.load().ok().flatten().as_ref().and_then(lasting_state) {
        Some(_) => anyhow!(
            "the processes of {name} have died, and its data waits in RAM; `denseram recover {name}` serves it again, and `denseram remove {name}` frees it"
        ),
        None => anyhow!(
            "the processes of {name} have ended, and its data with them; `denseram remove {name}` clears what is left"
        ),
    }
}

/// Sends a request to the worker, and returns the reply. If a dying worker drops the request, it is sent
/// again. Every request is harmless to repeat.
pub fn ask(entry: &RegistryEntry, request: &ControlRequest) -> anyhow::Result<ControlReply> {
    let name = &entry.name;
    let mut tries = 0;
    loop {
        let stream = entry.connect().map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused | ErrorKind::NotFound => ended(entry),
            _ => anyhow!(error).context(format!("cannot reach {name}")),
        })?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        tries += 1;
        match protocol::send(&stream, request).and_then(|()| protocol::receive(&stream, MAX_REPLY))
        {
            Ok(ControlReply::Failed(why)) => bail!("{name}: {why}"),
            Err(error) if tries < 5 && error.kind() != ErrorKind::WouldBlock => sleep(POLL),
            reply => return reply.with_context(|| format!("{name} does not answer")),
        }
    }
}

pub(super) fn ask_status(entry: &RegistryEntry) -> anyhow::Result<Status> {
    match ask(entry, &ControlRequest::Status)? {
        ControlReply::Status(status) => Ok(*status),
        _ => bail!("{} gave an unexpected answer", entry.name),
    }
}

/// Makes the worker update the free space that its file system reports.
pub(super) fn update_free_space(entry: &RegistryEntry) -> anyhow::Result<()> {
    ask(entry, &ControlRequest::UpdateFreeSpace).map(drop)
}

/// The name of the device that was created to be mounted on `directory`, a path without symbolic links.
pub fn mounted_on(directory: &Path) -> Option<String> {
    let is_it = |record: &Record| matches!(&record.usage, Usage::Mount(own) if own == directory || own.canonicalize().is_ok_and(|it| it == directory));
    records().find(is_it).map(|record| record.name)
}
