//! Tests of the policies on a simulated clock: each rule alone, and whole machines from random seeds.

mod kills;
mod refill_gate;
mod simulation;

use std::time::Duration;

use denseram_linux::meminfo::MachineMemory;
use denseram_store::pressure::tuning::*;
use denseram_store::pressure::*;

use crate::kill_policy::{KillPolicy, KillScope};
use crate::refill_gate::RefillGate;
use crate::tuning::*;
use crate::watermarks::ZoneMargin;

const FRAME: u64 = 4096;
const MS: Duration = Duration::from_millis(1);
const ALLOWED: u32 = 16_640;

/// An empty store with a full reserve of `reserve` frames, and a limit of `allowed` frames.
fn room(reserve: u32, allowed: u32) -> Room {
    Room::empty(FRAME, reserve, allowed)
}
