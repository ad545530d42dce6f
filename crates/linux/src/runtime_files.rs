//! The private files of one device in its runtime directory. They are all named `NAME.EXTENSION`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

#[derive(Clone)]
pub struct RuntimeFiles {
    pub directory: PathBuf,
    pub name: String,
}

impl RuntimeFiles {
    pub fn path(&self, extension: &str) -> PathBuf {
        self.directory.join(format!("{}.{extension}", self.name))
    }

    /// Opens the device's file with this `extension` for appending, and creates it if necessary.
    pub fn create(&self, extension: &str) -> io::Result<File> {
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(self.path(extension))
    }

    /// Replaces the contents of one of the device's files atomically: a kill leaves the old or the new
    /// contents.
    pub fn replace(&self, extension: &str, contents: &[u8]) -> io::Result<()> {
        let _ = fs::remove_file(self.path("new"));
        let mut new = self.create("new")?;
        io::Write::write_all(&mut new, contents)?;
        new.sync_all()?;
        fs::rename(self.path("new"), self.path(extension))
    }
}
