//! What a client and the server have agreed on, and how that is encoded for the next server.

/// How far the handshake has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum HandshakePhase {
    /// Nothing has been sent.
    #[default]
    New = 0,
    /// The client's flags come next.
    Greeted = 1,
    /// An option comes next.
    Options = 2,
    /// A request comes next.
    Requests = 3,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Negotiated {
    pub phase: HandshakePhase,
    pub no_zeroes: bool,
    pub structured: bool,
    /// Whether `base:allocation` was selected.
    pub allocation: bool,
}

impl Negotiated {
    /// Encodes this as [`ClientSession::state`](super::handover::ClientSession::state).
    pub fn to_state(self) -> u64 {
        self.phase as u64
            | u64::from(self.no_zeroes) << 2
            | u64::from(self.structured) << 3
            | u64::from(self.allocation) << 4
    }

    /// Decodes a state. `None` if it has unknown bits: a later version agreed to something that this one
    /// lacks.
    pub fn from_state(state: u64) -> Option<Self> {
        let phases = [
            HandshakePhase::New,
            HandshakePhase::Greeted,
            HandshakePhase::Options,
            HandshakePhase::Requests,
        ];
        let negotiated = Self {
            phase: phases[(state & 3) as usize],
            no_zeroes: state & 1 << 2 != 0,
            structured: state & 1 << 3 != 0,
            allocation: state & 1 << 4 != 0,
        };
        (negotiated.to_state() == state).then_some(negotiated)
    }
}
