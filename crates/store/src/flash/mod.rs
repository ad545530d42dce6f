//! The flash tier: a log of encrypted records on the backing store. Each record holds one page, and the log
//! is divided into segments.

pub mod backing;
pub mod collector;
pub mod io;
pub mod layout;
pub mod ledger;
mod ledger_writer;
pub mod log;
pub mod write_context;
