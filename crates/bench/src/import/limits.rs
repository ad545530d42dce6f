//! The limits that bound the memory and time that one input can cost.

use denseram_size::MIB;

/// The largest input, in bytes. It is enough for thousands of runs, or a whole mailbox.
pub const MAX_INPUT_BYTES: u64 = 64 * MIB;
/// The most non-blank lines in one input. Each such line costs memory, however short it is.
pub const MAX_LINES: usize = 2_000_000;
/// The most runs in one report.
pub const MAX_RUNS: usize = 10_000;
