//! Tests of the policy on a simulated clock.

mod remedies;
mod rules;

use std::time::Duration;

use super::tuning::*;
use super::*;

const FRAME: u64 = 4096;
const MIB: u64 = 1 << 20;
const MS: Duration = Duration::from_millis(1);

/// An empty store with a full reserve of `reserve` frames, and a limit of `allowed` frames.
fn room(reserve: u32, allowed: u32) -> Room {
    Room::empty(FRAME, reserve, allowed)
}

const ALLOWED: u32 = 16_640;

fn with_used(room: Room, used: u32) -> Room {
    Room { used, ..room }
}

fn full(reserve: u32) -> Room {
    with_used(room(reserve, ALLOWED), 16_384)
}
