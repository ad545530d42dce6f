//! The policy on a simulated clock: its rules one by one, and whole machines from seeds.

mod rules;
mod simulation;

use std::time::Duration;

use super::tuning::*;
use super::*;

const FRAME: u64 = 4096;
const MIB: u64 = 1 << 20;
const MS: Duration = Duration::from_millis(1);

/// An empty store with a full reserve of this many frames, under a limit of `allowed`.
fn room(reserve: u32, allowed: u32) -> Room {
    let mut room = Room {
        frame_bytes: FRAME,
        reserve,
        used: 0,
        spare: reserve,
        marks: Watermarks::INITIAL,
        kernel_refused: false,
        refills: 0,
    };
    room.marks = room.watermarks(allowed, None);
    room
}
