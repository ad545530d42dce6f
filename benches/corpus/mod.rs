//! Finds the images that `tools/bench/corpus.py` makes.

use std::path::PathBuf;

/// The contents of the image in the file `name`. `None`, with a message, if it cannot be read.
pub fn read(name: &str) -> Option<Vec<u8>> {
    let in_home = || Some(std::env::home_dir()?.join(".cache"));
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(in_home);
    let path = cache.unwrap_or_default().join("denseram/corpus").join(name);
    std::fs::read(&path)
        .inspect_err(|error| {
            eprintln!(
                "{}: {error}; tools/bench/corpus.py makes it",
                path.display()
            )
        })
        .ok()
}
