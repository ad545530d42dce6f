//! The errors that a request to the store can return.

use std::{fmt, io};

use rustix::io::Errno;

/// Why a request failed. The pages before the failing page are done, and the later pages are untouched. It is
/// safe to repeat the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The range ends past the store's size. Nothing was done.
    OutOfRange,
    /// The store is at its memory limit. Discarding data frees memory, and maintenance may free some too.
    NoSpace,
    /// A stored page failed its checksum. Overwriting the whole page, or discarding it, clears the error.
    Damaged,
    /// The backing store could not be read.
    #[doc(hidden)]
    Backing,
    /// The request must wait for the backing store, and this handle is not allowed to wait.
    #[doc(hidden)]
    WouldBlock,
    /// The client that sent the request has disconnected, and another client has taken over.
    #[doc(hidden)]
    Fenced,
    /// The page was dropped, because it had been marked as unused.
    #[doc(hidden)]
    Swept,
}

impl Error {
    #[doc(hidden)]
    pub fn errno(self) -> Errno {
        match self {
            Self::OutOfRange => Errno::INVAL,
            Self::NoSpace => Errno::NOSPC,
            Self::Damaged | Self::Backing | Self::Fenced | Self::Swept => Errno::IO,
            Self::WouldBlock => Errno::AGAIN,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::OutOfRange => "the range ends past the end of the store",
            Self::NoSpace => "no space: the store is at its memory limit",
            Self::Damaged => "a stored page is damaged",
            Self::Backing => "the backing store cannot be read",
            Self::WouldBlock => "the request would have to wait",
            Self::Fenced => "the client has hung up",
            Self::Swept => "the page was dropped after it was marked as unused",
        })
    }
}

impl std::error::Error for Error {}

impl From<denseram_codec::Damaged> for Error {
    fn from(_: denseram_codec::Damaged) -> Self {
        Self::Damaged
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(io::Error::from(error.errno()).kind(), error)
    }
}
