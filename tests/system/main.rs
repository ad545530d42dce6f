//! The tests that need root, FUSE, the loop driver, another program or the corpus. `tools/test` installs what
//! they need and runs them, with `cargo test --profile quick --test system`.
//!
//! A test whose prerequisite is missing fails. The tests that need root have `as_root` in their names, so that
//! `-- --skip as_root` leaves them out.

// Only the helper files that this program uses in full, so that the compiler reports unused helpers.
#[path = "../support"]
mod support {
    pub mod backing;
    pub mod bench;
    pub mod clients;
    pub mod inspect;
    pub mod installed;
    pub mod noise;
    pub mod program;
    pub mod root;
    pub mod sandbox;
    pub mod site;
    pub mod stepped;
}

mod admin;
mod bad_input;
mod bench;
mod bench_bonnie;
mod compare;
mod device;
mod directories;
mod flash;
mod fuse;
mod nbd;
mod packaging;
