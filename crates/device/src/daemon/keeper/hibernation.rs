//! Makes the kernel refuse to hibernate while the device is swap.
//!
//! The ban lasts while any process has its descriptor open. The keeper and the standby share it, so that a
//! takeover leaves no gap. No other process may have it, because the keeper could not lift the ban then.

use denseram_linux::process;
use rustix::process::{Signal, pidfd_send_signal};

use super::state::Keeper;
use crate::daemon::shared_state::StateField;

impl Keeper {
    /// Takes or lifts the ban, as the shared state requires. True if that changed anything.
    pub(super) fn update_hibernation_ban(&mut self) -> bool {
        let is_due = match self.record.swap.can_pause {
            Some(true) => !self.state.is_set(StateField::IsPaused),
            _ => self.state.is_set(StateField::IsSwappedOn),
        };
        if is_due == self.hibernation_ban.is_some() {
            return false;
        }
        self.hibernation_ban = is_due
            .then(process::forbid_hibernation)
            .and_then(Result::ok);
        let has_changed = is_due == self.hibernation_ban.is_some();
        // The main loop forks another standby, which has what the keeper now has.
        if let Some(standby) = self.standby.as_ref().filter(|_| has_changed) {
            let _ = pidfd_send_signal(standby, Signal::KILL);
        }
        has_changed
    }
}
