//! Finds what `tools/tests/set-up` installs. If something is missing, the test fails and says so.

use std::env;
use std::path::{Path, PathBuf};

/// Debian's own Python, the only one that has Debian's libnbd binding.
pub const PYTHON: &str = "/usr/bin/python3";

fn cache_directory() -> PathBuf {
    let in_home = || Path::new(&env::var_os("HOME").expect("HOME is not set")).join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").map_or_else(in_home, PathBuf::from);
    cache.join("denseram")
}

/// The path of an installed program.
#[track_caller]
pub fn require_program(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let others = [
        "/usr/sbin".into(),
        "/sbin".into(),
        cache_directory().join("bin"),
    ];
    let mut candidates = env::split_paths(&path)
        .chain(others)
        .map(|directory| directory.join(name));
    let Some(program) = candidates.find(|candidate| candidate.is_file()) else {
        panic!("this test needs the program {name}; run tools/tests/set-up to install it");
    };
    program
}

/// The path of the mixed image: seven corpora of real pages, interleaved in one file.
#[track_caller]
pub fn mixed_image() -> String {
    let image = cache_directory()
        .join("corpus/mixed.img")
        .display()
        .to_string();
    assert!(
        Path::new(&image).exists(),
        "this test needs {image}; run tools/tests/set-up to make it"
    );
    image
}
