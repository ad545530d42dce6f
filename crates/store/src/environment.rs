//! What the store's owner tells the store about the memory outside the store.

use super::pressure::MachineRoom;

/// The conditions outside the store that restrict its memory, in addition to its limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Environment {
    /// The bytes of RAM that the owner uses outside the store. They count against the store's limit.
    pub overhead: u64,
    pub machine: Option<MachineRoom>,
    /// A bound in frames that applies like the limit, if it is lower.
    pub frame_cap: Option<u32>,
    /// If true, the limit and the cap only start reclaim. Writes go on for as long as the kernel has memory.
    pub may_exceed_limit: bool,
}
