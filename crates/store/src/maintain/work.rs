//! The unit in which maintenance measures the work of a step.

/// The cost of recompressing one page, in units of work. One unit is a visit to one window of the slot table.
pub const PAGE_WORK: usize = 16;
