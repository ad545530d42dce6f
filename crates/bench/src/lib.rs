//! The file system benchmark, which is compatible with bonnie++.
//!
//! [`engine`] measures a directory, and [`import`] reads saved results. Both produce [`results`], which are
//! plain data. [`bonnie`] and [`report`] format those results.

pub mod bonnie;
pub mod compare;
pub mod engine;
pub mod import;
pub mod machine;
pub mod phase;
pub mod report;
pub mod results;
