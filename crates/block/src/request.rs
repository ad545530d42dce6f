//! A request to the device, in the form that all front ends share.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockOperation {
    Read,
    Write,
    /// Makes the range read as zeros and frees its memory: both a discard and a write of zeros.
    Discard,
}

/// A request, as parsed from any front end's wire format. `offset` and `length` are in bytes. There is no
/// flush operation, because RAM has nothing to flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockRequest {
    pub operation: BlockOperation,
    pub offset: u64,
    pub length: u64,
}
