//! Noticing `mkswap` on a bare device.
//!
//! The kernel may swap out the moment that `swapon` returns, with no memory left to lock a process
//! in. But `swapon` needs a header, and this worker sees that being written. So the write is answered
//! only once `denseram recover` has given the device the processes of swap. Overwriting the header
//! brings the usual ones back in the same way.

use std::thread::sleep;
use std::time::Duration;

use super::Device;
use crate::daemon::shared_state::Field;

/// If no command has acted after so many pauses, the write is answered all the same.
const MOST_PAUSES: u32 = 3000;
const PAUSE: Duration = Duration::from_millis(20);

impl Device {
    /// Call it after a change to the first page, and before the reply. If the command succeeds,
    /// this worker is killed, and the next one gets the request again.
    pub(super) fn follow_swap_header(&self, has_header: bool) {
        let (state, is_swap) = (&self.state, self.record.swap.is_expected);
        let had_header = state.replace(Field::HasSwapHeader, has_header.into()) != 0;
        if has_header == is_swap {
            return;
        }
        if has_header != had_header {
            state.set(Field::SwapHeaderIsNew, 1);
        }
        for pause in (0..MOST_PAUSES).take_while(|_| state.is_set(Field::SwapHeaderIsNew)) {
            // Again each second, in case the keeper or its command has died.
            if pause % 50 == 0 {
                self.alert_keeper();
            }
            sleep(PAUSE);
        }
    }
}
