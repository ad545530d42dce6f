//! Gives discard to swap that was turned on by hand and has no probe.
//!
//! Such swap would never return RAM, so its dead pages would in time fill the machine. Only `swapon` can turn
//! discard on, and the kernel does not show whether an area has it. So the swap is turned off and on again.

use std::fs::Metadata;

use anyhow::Context;
use denseram_linux::swap;

use super::{launch, swap_share};
use crate::daemon::record::Record;
use crate::daemon::shared_state::{SharedState, StateField};

/// Records that the swap on the device `node` lacks discard, and the priority that it must keep.
pub fn request(state: &SharedState, node: &Metadata) -> anyhow::Result<()> {
    let Some(area) = swap::area_of(node)? else {
        return Ok(());
    };
    let lowest = swap::areas()?.iter().map(|it| it.priority).min();
    let priority = priority_to_keep(area.priority, lowest.unwrap_or(area.priority));
    state.set(StateField::PriorityForDiscard, (priority + 2) as u64);
    Ok(())
}

/// A negative priority cannot be requested. With -1 the kernel puts the area after all others, so an area that
/// was not the last gets 0 instead.
fn priority_to_keep(priority: i32, lowest: i32) -> i32 {
    match priority < 0 && priority == lowest {
        true => -1,
        false => priority.max(0),
    }
}

/// Carries out a [`request`], if there is one. After an error or a kill, the next call goes on.
pub fn turn_on(record: &Record, state: &SharedState, node: &Metadata) -> anyhow::Result<()> {
    let Some(priority) = state.get(StateField::PriorityForDiscard).checked_sub(1) else {
        return Ok(());
    };
    let context = "swap without a probe returns no RAM until it is turned on again with discard";
    if let Some(area) = swap::area_of(node)? {
        swap_share::turn_off_for_now(record, state, &area, 0).context(context)?;
    }
    // Without this flag, it was the user who turned the swap off.
    if state.is_set(StateField::IsOffForNow) {
        swap::turn_on(record.device.as_ref(), (priority as i32 - 1) as i16, true)
            .context("cannot turn swap on again")?;
        launch::log(
            record,
            "swap was turned on again with discard, because it has no probe",
        );
    }
    state.set(StateField::PriorityForDiscard, 0);
    state.set(StateField::IsOffForNow, 0);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_area_stays_ahead_of_those_that_it_was_ahead_of() {
        let kept = [(7, 7), (7, -2), (-2, -2), (-3, -3), (-2, -3)]
            .map(|(priority, lowest)| priority_to_keep(priority, lowest));
        assert_eq!(kept, [7, 7, -1, -1, 0]);
    }
}
