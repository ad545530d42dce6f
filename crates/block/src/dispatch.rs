//! Leads from a saved [`Route`] to the code that operates it.

use crate::frontend::Frontend;
use crate::route::Route;

impl Route {
    /// The operations on this route. Each route's directory implements them.
    pub fn frontend(&self) -> &dyn Frontend {
        match self {
            Self::Ublk(device) => device,
            Self::Fuse(device) => device,
            Self::Nbd(address) => address,
            Self::NbdDevice(device) => device,
        }
    }
}
