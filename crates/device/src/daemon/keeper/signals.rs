//! Turns the signals that a keeper handles into descriptors that it can poll.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use crate::daemon::record::{Record, SHUTDOWN_SIGNAL, STATE_CHANGED_SIGNAL};

/// Each socket becomes readable when its signal arrives. It is `None` if this device ignores the signal.
pub struct KeeperSignals {
    /// SIGTERM, which ends an NBD export. A block device ignores it, and ends only through `remove`.
    pub terminate: Option<UnixStream>,
    pub shut_down: Option<UnixStream>,
    pub state_changed: Option<UnixStream>,
}

impl KeeperSignals {
    pub fn catch(record: &Record) -> io::Result<Self> {
        let catch = |wanted: bool, signal| -> io::Result<_> {
            if !wanted {
                return Ok(None);
            }
            let (reader, writer) = UnixStream::pair()?;
            signal_hook::low_level::pipe::register(signal, writer)?;
            Ok(Some(reader))
        };
        let is_block_device = record.route.frontend().is_block_device();
        Ok(Self {
            terminate: catch(!is_block_device, libc::SIGTERM)?,
            shut_down: catch(record.ends_at_shutdown, SHUTDOWN_SIGNAL)?,
            state_changed: catch(is_block_device, STATE_CHANGED_SIGNAL)?,
        })
    }

    /// Empties the `state_changed` socket. Call it only while that socket is readable, or it blocks.
    pub fn clear_state_changed(&mut self) {
        if let Some(signals) = &mut self.state_changed {
            let _ = signals.read(&mut [0; 64]);
        }
    }
}
