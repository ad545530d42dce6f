//! Counts what a load would copy from a directory into RAM.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use denseram_size as size;

use crate::tree::{Visit, walk};

/// How many of the largest files are named when the directory does not fit.
const LARGEST_FILES_SHOWN: usize = 3;

#[derive(Default)]
pub struct Survey {
    files: u64,
    /// The bytes to copy, before compression.
    pub bytes: u64,
    /// The largest files with their bytes, largest first.
    largest: Vec<(u64, PathBuf)>,
}

impl Survey {
    /// Walks the directory `top`, leaving out the `passed` paths, which stay underneath.
    pub fn of(top: &OwnedFd, passed: &BTreeSet<PathBuf>) -> anyhow::Result<Self> {
        let mut survey = Self::default();
        walk(top, |visit, path| {
            let is_loaded = !passed.contains(Path::new(path));
            if let (Visit::Entry { node, .. }, true) = (visit, is_loaded) {
                // A file may have space set aside past its end, and that is not copied.
                let bytes = node.allocated.min(node.size);
                survey.files += 1;
                survey.bytes += bytes / node.links.max(1);
                if node.is_file() {
                    survey.note_file(bytes, Path::new(path));
                }
            }
            Ok(is_loaded)
        })?;
        Ok(survey)
    }

    fn note_file(&mut self, bytes: u64, path: &Path) {
        self.largest.push((bytes, path.into()));
        self.largest.sort_by(|one, other| other.cmp(one));
        self.largest.truncate(LARGEST_FILES_SHOWN);
    }

    /// The error message for a directory that does not fit in RAM.
    pub fn too_large_message(&self) -> String {
        let name = |(bytes, path): &(u64, PathBuf)| format!("{path:?} ({})", size::format(*bytes));
        format!(
            "its contents, {} of {}, do not fit; the largest: {}. Raise the size or the limit, delete files, \
             or leave a subdirectory underneath with pass-through. Nothing was changed",
            size::counted(self.files, "file", "files"),
            size::format(self.bytes),
            Vec::from_iter(self.largest.iter().map(name)).join(", ")
        )
    }
}
