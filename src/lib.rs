//! A compressed RAM block device for Linux, and the store behind it.
//!
//! A [`Store`] is a disk in this process's RAM that compresses what is written to it. Each thread
//! makes requests through its own [`Handle`]. The store starts no thread: give its [`Maintainer`]
//! some time now and then, and idle data gets denser.
//!
//! ```
//! use denseram::{Options, Store};
//!
//! let store = Store::new(Options::new(1 << 30).limit(64 << 20))?;
//! let mut handle = store.handle()?;
//! handle.write(1000, b"hello")?;
//!
//! let mut word = [0; 5];
//! handle.read(1000, &mut word)?;
//! assert_eq!(&word, b"hello");
//!
//! store.maintainer()?.compact();
//! assert!(store.stats().memory_bytes < 1 << 20);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! The `cli` feature, which is on by default, adds the `denseram` program. Turn it off to build only
//! the store.
#![warn(missing_docs)]

#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod estimate;
#[cfg(feature = "cli")]
mod switch;

#[cfg(feature = "cli")]
pub use cli::main;
pub use denseram_store::{
    Algorithm, Error, Extent, Handle, Maintainer, Next, Options, Stats, Store,
};
