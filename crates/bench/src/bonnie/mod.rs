//! Formats results as bonnie++'s table and CSV row.

mod cells;
mod row;
mod table;

pub(crate) use cells::{DATA_SEPARATOR, TOO_FAST, UNFINISHED};
pub use row::{header, row};
pub use table::{converted_table, table};
