//! The runtime directory. A device has a lock there that its processes hold, a control socket, a
//! record and a log. A command that changes it holds a second lock meanwhile.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

use super::is_daemon;
use super::record::{Damaged, Record};
use crate::sys::machine::{self, Holder};
use crate::sys::swap::is_same;

const MAX_NAME_BYTES: usize = 32;
const LOCK_RETRY: Duration = Duration::from_millis(5);
const ENDING_TIMEOUT: Duration = Duration::from_secs(10);

/// Accepts a device's name. Names become file names and metric labels, so they are plain.
pub fn parse_name(text: &str) -> Result<String, String> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.chars().all(plain)
        && !text.starts_with(['.', '-'])
    {
        return Ok(text.into());
    }
    Err(format!(
        "{text:?} is not a device name; use 1 to {MAX_NAME_BYTES} letters, digits, '_', '.' or \
         '-', and start with neither '.' nor '-'"
    ))
}

/// This user's runtime directory, which may not exist yet.
pub fn directory() -> anyhow::Result<PathBuf> {
    let from = |variable| {
        std::env::var_os(variable)
            .filter(|path| !path.is_empty())
            .map(PathBuf::from)
    };
    let is_ours =
        |path: &Path| fs::metadata(path).is_ok_and(|facts| facts.uid() == geteuid().as_raw());
    let path = match (from("DENSERAM_RUNTIME_DIR"), from("XDG_RUNTIME_DIR")) {
        (Some(path), _) => std::path::absolute(path)?,
        _ if geteuid().is_root() => "/run/denseram".into(),
        (_, Some(path)) if is_ours(&path) => path.join("denseram"),
        _ => format!("/tmp/denseram-{}", geteuid().as_raw()).into(),
    };
    if let Ok(facts) = fs::symlink_metadata(&path) {
        // Root may look after a user's devices, but only when told where they are.
        let owned = facts.uid() == geteuid().as_raw()
            || (geteuid().is_root() && from("DENSERAM_RUNTIME_DIR").is_some());
        ensure!(
            owned && (facts.is_symlink() || facts.mode() & 0o022 == 0),
            "{} is another user's, or others can write to it; set DENSERAM_RUNTIME_DIR to a private directory",
            path.display()
        );
    }
    Ok(path)
}

/// The names that have a record, in order.
pub fn names() -> anyhow::Result<Vec<String>> {
    let entries = match fs::read_dir(directory()?) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.context("cannot read the runtime directory")?,
    };
    let name =
        |entry: fs::DirEntry| parse_name(entry.file_name().to_str()?.strip_suffix(".json")?).ok();
    let mut names: Vec<_> = entries.flatten().filter_map(name).collect();
    names.sort();
    Ok(names)
}

/// Makes others who choose a free name wait, for as long as the result is open.
pub fn lock_names() -> anyhow::Result<File> {
    let directory = directory()?;
    make_directory(&directory)
        .and_then(|()| File::open(&directory))
        .and_then(|lock| lock.lock().map(|()| lock))
        .with_context(|| format!("cannot write to {}", directory.display()))
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Keeps other commands off a name, or off what devices share, until it is dropped. A forked child shares it.
pub struct CommandLock {
    file: File,
    path: PathBuf,
}

impl CommandLock {
    /// Waits for the lock that is the file `name`, for as long as `may_wait` succeeds.
    pub fn take(
        directory: &Path,
        name: &str,
        may_wait: impl Fn() -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let trouble = || format!("cannot write to {}", directory.display());
        make_directory(directory).with_context(trouble)?;
        let path = directory.join(name);
        loop {
            // Readable by all, since root may lock a name in a user's directory.
            let flags = OFlags::CREATE | OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let file = File::from(
                rustix::fs::open(&path, flags, Mode::from(0o644)).with_context(trouble)?,
            );
            match file.try_lock() {
                Ok(()) if is_named(&file, &path) => return Ok(Self { file, path }),
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => may_wait().map(|()| sleep(LOCK_RETRY))?,
                Err(error) => return Err(error).with_context(trouble),
            }
        }
    }
}

impl Drop for CommandLock {
    fn drop(&mut self) {
        if is_named(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A lock's last holder removes its file just before letting go, so a new holder must check this.
fn is_named(lock: &File, path: &Path) -> bool {
    matches!((lock.metadata(), fs::metadata(path)), (Ok(held), Ok(named)) if is_same(&named, &held))
}

/// One name's files.
pub struct Entry {
    pub directory: PathBuf,
    pub name: String,
}

impl Entry {
    pub fn new(name: &str) -> anyhow::Result<Self> {
        Ok(Self {
            directory: directory()?,
            name: parse_name(name).map_err(anyhow::Error::msg)?,
        })
    }

    pub fn path(&self, extension: &str) -> PathBuf {
        self.directory.join(format!("{}.{extension}", self.name))
    }

    /// Takes the name, unless some process has it.
    pub fn lock(&self) -> anyhow::Result<Option<File>> {
        let trouble = || format!("cannot write to {}", self.directory.display());
        make_directory(&self.directory).with_context(trouble)?;
        loop {
            let lock = self.create("lock").with_context(trouble)?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                result => result?,
            }
            if is_named(&lock, &self.path("lock")) {
                return Ok(Some(lock));
            }
        }
    }

    /// The same, but waits for processes that are ending. A large region takes a while to free.
    pub fn lock_once_ended(&self) -> anyhow::Result<Option<File>> {
        let is_ending = |holder: &Holder| holder.program.is_empty();
        let began = Instant::now();
        loop {
            let lock = self.lock()?;
            let is_alive = || !self.processes().is_ok_and(|all| all.iter().all(is_ending));
            if lock.is_some() || began.elapsed() > ENDING_TIMEOUT || is_alive() && !self.has_ended()
            {
                return Ok(lock);
            }
            sleep(LOCK_RETRY);
        }
    }

    /// Waits until no other command is changing this name, for as long as `may_wait` succeeds.
    pub fn lock_commands(
        &self,
        may_wait: impl Fn() -> anyhow::Result<()>,
    ) -> anyhow::Result<CommandLock> {
        CommandLock::take(&self.directory, &format!("{}.command", self.name), may_wait)
    }

    /// The same without waiting.
    pub fn try_lock_commands(&self) -> anyhow::Result<CommandLock> {
        self.lock_commands(|| anyhow::bail!("another command is changing {}", self.name))
    }

    /// Whether its processes are known to be gone. A socket that is merely out of reach is not that.
    pub fn has_ended(&self) -> bool {
        match self.connect().map_err(|error| error.kind()) {
            Err(io::ErrorKind::ConnectionRefused) => true,
            Err(io::ErrorKind::NotFound) => self.processes().is_ok_and(|found| found.is_empty()),
            _ => false,
        }
    }

    /// The device's own processes. One that is ending, or in mid-exec, shows no name.
    pub fn processes(&self) -> io::Result<Vec<Holder>> {
        let path = match self.path("lock").canonicalize() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            path => path?,
        };
        let lock = fs::metadata(&path)?;
        let mut holders = machine::holders(&path, |open| is_same(open, &lock))?;
        holders.retain(|holder| is_daemon(&holder.program) || holder.program.is_empty());
        Ok(holders)
    }

    /// Whether all that is left of it is a record that cannot be read, as a crash can leave one.
    pub fn is_damaged_remnant(&self) -> bool {
        self.load().is_err_and(|error| error.is::<Damaged>()) && self.has_ended()
    }

    /// Opens one of the files for appending.
    pub fn create(&self, extension: &str) -> io::Result<File> {
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(self.path(extension))
    }

    pub fn listen(&self) -> anyhow::Result<UnixListener> {
        let _ = fs::remove_file(self.path("ctl"));
        let listener = self
            .at_socket(UnixListener::bind)
            .context("cannot make the control socket")?;
        fs::set_permissions(self.path("ctl"), fs::Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        self.at_socket(UnixStream::connect)
    }

    pub fn load(&self) -> anyhow::Result<Option<Record>> {
        let bytes = match fs::read(self.path("json")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.context("cannot read the device's record")?,
        };
        let advise = |error: anyhow::Error| match error.is::<Damaged>() {
            true => error.context(format!(
                "cannot tell what {0} is; once its processes have ended, `denseram remove {0}` \
                 frees the name",
                self.name
            )),
            false => error,
        };
        let record = Record::parse(&String::from_utf8_lossy(&bytes));
        record.map(Some).map_err(advise)
    }

    pub fn save(&self, record: &Record) -> anyhow::Result<()> {
        Ok(self.replace("json", record.to_json()?.as_bytes())?)
    }

    /// Gives one of the files new contents. A kill leaves the old or the new.
    pub fn replace(&self, extension: &str, contents: &[u8]) -> io::Result<()> {
        let _ = fs::remove_file(self.path("new"));
        let mut new = self.create("new")?;
        io::Write::write_all(&mut new, contents)?;
        new.sync_all()?;
        fs::rename(self.path("new"), self.path(extension))
    }

    /// Removes the files. The lock goes last, since it guards the others.
    pub fn erase(&self) {
        for extension in [
            "json", "new", "ctl", "log", "index", "next", "synced", "damaged", "alive", "lock",
        ] {
            let _ = fs::remove_file(self.path(extension));
        }
    }

    /// A socket's address is short, so it is reached through a descriptor of the directory.
    fn at_socket<T>(&self, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let directory = File::open(&self.directory)?;
        act(format!(
            "/proc/self/fd/{}/{}.ctl",
            directory.as_raw_fd(),
            self.name
        ))
    }
}
