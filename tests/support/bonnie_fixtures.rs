//! Reads the samples of bonnie++'s output in `tests/fixtures/bonnie`.

use std::path::Path;

pub fn fixture(name: &str) -> String {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/bonnie");
    std::fs::read_to_string(directory.join(name)).unwrap()
}
