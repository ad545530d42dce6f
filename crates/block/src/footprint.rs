//! The memory that a route costs.

/// What a route adds to the memory plan.
#[derive(Clone, Copy)]
pub struct RouteFootprint {
    /// How many threads can be busy at once. Each needs a stack and codec contexts.
    pub threads: u64,
    pub buffer_bytes: u64,
}
