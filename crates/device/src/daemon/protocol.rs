//! The control socket's protocol: each connection carries one line of JSON in each direction.
//!
//! Commands talk to workers of older and newer releases, so requests, replies and fields may be added, but
//! never changed or removed.

use std::io::{self, BufRead, BufReader, Read, Write};

use denseram_store::Algorithm;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::status::Status;

/// The longest request that is accepted, in bytes.
pub const MAX_REQUEST: u64 = 1024;
/// The longest reply that is accepted, in bytes.
pub const MAX_REPLY: u64 = 1 << 20;

/// The changes that `set` asks for. `None` leaves a setting alone, and `Some(None)` removes a bound.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Changes {
    /// A mounted disk's size.
    pub size: Option<u64>,
    /// The time between a kept directory's syncs. Zero turns periodic syncs off.
    pub sync_interval: Option<std::time::Duration>,
    /// The most RAM that the device may cost.
    pub limit: Option<Option<u64>>,
    /// The limit as the user wrote it, such as `25%`, if it should follow the machine's amount of RAM.
    pub limit_formula: Option<String>,
    /// How new pages are compressed.
    pub algorithm: Option<Algorithm>,
    /// The most bytes to write to flash in a day.
    pub write_budget: Option<Option<u64>>,
}

/// The value that means "no bound" in a request.
pub const UNBOUNDED: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum ControlRequest {
    Status,
    Set {
        limit: Option<u64>,
        limit_formula: Option<String>,
        algorithm: Option<String>,
        write_budget: Option<u64>,
    },
    /// Makes the worker update the free space that its file system reports.
    UpdateFreeSpace,
    Compact,
    WriteBack {
        idle_seconds: u64,
    },
    Check,
    /// Asks for the progress of the job that has this ticket number.
    Progress {
        ticket: u64,
    },
    /// Upgrades the device to the executable of the process that sends this request.
    Upgrade,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlReply {
    Status(Box<Status>),
    Done,
    Failed(String),
    Checked(CheckReport),
    Underway {
        ticket: u64,
        thousandths: u32,
    },
    /// Another job is running, or the worker that ran this job has died. Submit the job again.
    AskAgain,
}

/// What `check` found. This is the output of `check --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckReport {
    /// The store's invariant that is broken, if any.
    pub violation: Option<String>,
    pub pages: u64,
    pub unreadable_pages: u64,
    pub first_unreadable_offset: Option<u64>,
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// Reads and parses one line of at most `most` bytes.
pub fn receive<T: DeserializeOwned>(stream: impl Read, most: u64) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::with_capacity(1024, stream.take(most)).read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    // Deep nesting would make the parser grow the stack, which a swap worker must never do.
    if line.iter().filter(|byte| b"[{".contains(byte)).count() as u64 > most / 128 {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "too many brackets",
        ));
    }
    Ok(serde_json::from_slice(&line)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mangled_requests_are_refused_or_read_as_some_valid_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let requests = [
            ControlRequest::Status,
            ControlRequest::Set {
                limit: Some(UNBOUNDED),
                limit_formula: Some("25%".into()),
                algorithm: Some("zstd:3".into()),
                write_budget: None,
            },
            ControlRequest::WriteBack { idle_seconds: 60 },
            ControlRequest::Progress { ticket: 7 },
        ];
        let mut accepted = 0;
        for round in 0..100_000 {
            let mut line = Vec::new();
            send(&mut line, &requests[round % requests.len()]).unwrap();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..line.len());
                match random.u8(..4) {
                    0 => line[at] = random.u8(..),
                    1 => drop(line.remove(at)),
                    2 => line.insert(at, b"{}[]\",:9-e\\"[random.usize(..11)]),
                    _ => drop(line.splice(at..at, vec![line[at]; random.usize(..2000)])),
                }
            }
            if let Ok(request) = receive::<ControlRequest>(&line[..], MAX_REQUEST) {
                line.clear();
                send(&mut line, &request).unwrap();
                assert_eq!(
                    receive::<ControlRequest>(&line[..], MAX_REPLY).unwrap(),
                    request
                );
                accepted += 1;
            }
        }
        assert!((1000..50_000).contains(&accepted), "{accepted}");
    }

    #[test]
    fn an_endless_request_is_cut_short() {
        assert!(receive::<ControlRequest>(io::repeat(b' '), MAX_REQUEST).is_err());
    }
}
