//! The tests of the `denseram` program that need no root and start no other program. Plain `cargo test`
//! runs them. They must pass as root too.

// Only the helper files that this program uses in full, so that the compiler reports unused helpers.
#[path = "../support"]
mod support {
    pub mod backing;
    pub mod bench;
    pub mod bonnie_fixtures;
    pub mod noise;
    pub mod program;
    pub mod sandbox;
    pub mod site;
    pub mod stepped;
}

mod admin;
mod backing;
mod bench;
mod create;
mod damage;
mod estimate;
mod import;
mod refusals;
mod report;
