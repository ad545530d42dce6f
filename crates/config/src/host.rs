//! Describes the machine for which a configuration's sizes are computed.

/// The facts about a machine that device sizes depend on.
#[derive(Clone, Copy)]
pub struct Host {
    /// The machine's RAM, in bytes.
    pub ram: u64,
    /// Returns true if the BPF probe that reports freed swap slots is available. It is a function so that the
    /// check runs only when a swap device needs its default size.
    pub has_probe: fn() -> bool,
}
