//! The kernel's numeric settings under `/proc/sys/vm`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

/// One setting, kept open so that it can be used when memory has run out.
pub struct Sysctl(File);

impl Sysctl {
    /// Opens a setting for reading. `name` leaves out the `vm.` prefix.
    pub fn open(name: &str) -> io::Result<Self> {
        File::open(path(name)).map(Self)
    }

    pub fn open_to_change(name: &str) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path(name));
        file.map(Self)
    }

    pub fn get(&self) -> io::Result<u64> {
        let mut text = [0; 24];
        let length = self.0.read_at(&mut text, 0)?;
        let text = str::from_utf8(&text[..length]).unwrap_or_default();
        text.trim().parse().or(Err(ErrorKind::InvalidData.into()))
    }

    pub fn set(&self, value: u64) -> io::Result<()> {
        self.0.write_all_at(value.to_string().as_bytes(), 0)
    }
}

fn path(name: &str) -> String {
    format!("/proc/sys/vm/{name}")
}
