//! Tests of the policy on a simulated clock: each rule alone, and whole machines from random seeds.

mod quota;
mod refill;
mod remedies;
mod rules;
mod simulation;

use std::time::Duration;

use super::tuning::*;
use super::*;

const FRAME: u64 = 4096;
const MIB: u64 = 1 << 20;
const MS: Duration = Duration::from_millis(1);

/// An empty store with a full reserve of `reserve` frames, and a limit of `allowed` frames.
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

const EXHAUSTED: Machine = Machine {
    total: 1 << 30,
    available: 0,
    anonymous: 0,
    free_swap: 0,
};
const ROOMY: Machine = Machine {
    available: 1 << 29,
    ..EXHAUSTED
};
const ALLOWED: u32 = 16_640;

fn with_used(room: Room, used: u32) -> Room {
    Room { used, ..room }
}

fn full(reserve: u32) -> Room {
    with_used(room(reserve, ALLOWED), 16_384)
}
