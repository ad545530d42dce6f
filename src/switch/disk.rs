//! Reads and changes the machine's files. Each change is atomic, and on the disk before the call returns.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Context;
use denseram_linux::swap::{self, Area};

pub struct Disk {
    pub root: PathBuf,
}

impl Disk {
    /// Where this process finds `path`.
    pub(super) fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// True if anything has this name, even a link that leads nowhere.
    pub(super) fn has(&self, path: impl AsRef<Path>) -> bool {
        self.at(path).symlink_metadata().is_ok()
    }

    /// `None` if there is no such file.
    pub(super) fn read(&self, path: impl AsRef<Path>) -> anyhow::Result<Option<Vec<u8>>> {
        match fs::read(self.at(&path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read
                .map(Some)
                .with_context(|| format!("cannot read {}", path.as_ref().display())),
        }
    }

    pub(super) fn swap_areas(&self) -> Vec<Area> {
        swap::areas_under(&self.root)
    }

    /// Creates or replaces a file. A file that is replaced keeps its permissions, and a new one gets `mode`.
    pub(super) fn write(&self, path: &Path, contents: &[u8], mode: u32) -> anyhow::Result<()> {
        self.change(path, |real| {
            let permissions = fs::metadata(real)
                .map_or_else(|_| Permissions::from_mode(mode), |old| old.permissions());
            let draft = draft_of(real);
            remove_if_present(&draft)?;
            let mut file =
                (File::options().write(true).create_new(true).mode(0o600)).open(&draft)?;
            file.write_all(contents)?;
            file.set_permissions(permissions)?;
            file.sync_all()?;
            fs::rename(draft, real)
        })
    }

    pub(super) fn link(&self, path: &Path, target: &Path) -> anyhow::Result<()> {
        self.change(path, |real| symlink(target, real))
    }

    /// Deletes a file or a link, if it exists.
    pub(super) fn remove(&self, path: &Path) -> anyhow::Result<()> {
        match self.has(path) {
            true => self.change(path, |real| fs::remove_file(real)),
            false => Ok(()),
        }
    }

    /// Deletes what an interrupted [`Self::write`] of `path` has left.
    pub(super) fn remove_draft(&self, path: &Path) -> anyhow::Result<()> {
        self.remove(&draft_of(path))
    }

    /// Deletes a directory, unless it holds something.
    pub(super) fn remove_if_empty(&self, directory: &Path) {
        let _ = fs::remove_dir(self.at(directory));
    }

    fn change(&self, path: &Path, act: impl Fn(&Path) -> io::Result<()>) -> anyhow::Result<()> {
        let real = self.at(path);
        let directory = real.parent().unwrap_or(&real);
        make_directory(directory)
            .and_then(|()| act(&real))
            .and_then(|()| sync(directory))
            .with_context(|| format!("cannot change {}", path.display()))
    }
}

/// The name starts with a dot, so that systemd ignores the file.
fn draft_of(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!(".{name}.denseram-new"))
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn make_directory(directory: &Path) -> io::Result<()> {
    let Some(parent) = directory.parent().filter(|_| !directory.exists()) else {
        return Ok(());
    };
    make_directory(parent)?;
    DirBuilder::new().mode(0o755).create(directory)?;
    sync(parent)
}

fn sync(directory: &Path) -> io::Result<()> {
    File::open(directory)?.sync_all()
}
