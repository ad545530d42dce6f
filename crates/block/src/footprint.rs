//! The memory that a route costs.

/// What a route adds to the memory plan.
#[derive(Clone, Copy)]
pub struct RouteFootprint {
    /// How many threads can be busy at once. Each needs a stack and codec contexts.
    pub threads: u64,
    pub buffer_bytes: u64,
}

/// How many threads a block device may have for requests: one for each CPU, but beyond two only one for each
/// 128 MiB of `ram` and each 16 MiB of `limit`. Both are in bytes.
pub fn affordable_threads(processors: u64, ram: u64, limit: Option<u64>) -> u64 {
    let limit = limit.unwrap_or(u64::MAX);
    processors.min((limit >> 24).min(ram >> 27).max(2))
}
