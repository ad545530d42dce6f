//! The runtime directory, in which commands find devices.
//!
//! Each device has a record there, a control socket, a log, and a lock file that its processes hold. A
//! command holds a second lock while it changes the device.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use denseram_linux::files::is_same_file;
use denseram_linux::holders;
use denseram_linux::holders::Holder;
use denseram_linux::runtime_files::RuntimeFiles;
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

use super::apart::is_daemon;
use super::record::{DamagedRecord, Record};

/// Root's runtime directory, unless `DENSERAM_RUNTIME_DIR` names another.
pub const ROOTS_DIRECTORY: &str = "/run/denseram";
/// The `argv[0]` of a [command](RegistryEntry::command) that this program starts for a device.
const COMMAND_PROGRAM: &str = "denseram";
const MAX_NAME_BYTES: usize = 32;
const LOCK_RETRY: Duration = Duration::from_millis(5);
/// The longest wait for a device's exiting processes to release its lock.
const ENDING_TIMEOUT: Duration = Duration::from_secs(10);

/// Validates a device name. Names become file names and metric labels, so few characters are allowed.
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
        _ if geteuid().is_root() => ROOTS_DIRECTORY.into(),
        (_, Some(path)) if is_ours(&path) => path.join("denseram"),
        _ => format!("/tmp/denseram-{}", geteuid().as_raw()).into(),
    };
    if let Ok(facts) = fs::symlink_metadata(&path) {
        // Root may manage another user's devices, but only through an explicit DENSERAM_RUNTIME_DIR.
        let owned = facts.uid() == geteuid().as_raw()
            || (geteuid().is_root() && from("DENSERAM_RUNTIME_DIR").is_some());
        ensure!(
            owned && (facts.is_symlink() || facts.mode() & 0o022 == 0),
            "{} belongs to another user, or others can write to it; set DENSERAM_RUNTIME_DIR to a private directory",
            path.display()
        );
    }
    Ok(path)
}

/// The names of all devices that have a record, sorted.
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

/// Locks the runtime directory until the returned file is closed, so that two commands cannot choose the
/// same free name.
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

/// A lock that keeps other commands away from one device, or from settings that all devices share. Dropping
/// it unlocks. A forked child shares the lock.
pub struct CommandLock {
    file: File,
    path: PathBuf,
}

impl CommandLock {
    /// Locks the file `name` in `directory`. While another process has the lock, it waits until `may_wait`
    /// returns an error.
    pub fn take(
        directory: &Path,
        name: &str,
        may_wait: impl Fn() -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let trouble = || format!("cannot write to {}", directory.display());
        make_directory(directory).with_context(trouble)?;
        let path = directory.join(name);
        loop {
            // The file is readable by all, because root may create it in a user's directory.
            let flags = OFlags::CREATE | OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let file = File::from(
                rustix::fs::open(&path, flags, Mode::from(0o644)).with_context(trouble)?,
            );
            match file.try_lock() {
                Ok(()) if is_still_linked(&file, &path) => return Ok(Self { file, path }),
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => may_wait().map(|()| sleep(LOCK_RETRY))?,
                Err(error) => return Err(error).with_context(trouble),
            }
        }
    }
}

impl Drop for CommandLock {
    fn drop(&mut self) {
        if is_still_linked(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// True if `path` still names the open file `lock`. A holder deletes the lock file just before it unlocks,
/// so the next holder may have locked a deleted file.
fn is_still_linked(lock: &File, path: &Path) -> bool {
    matches!((lock.metadata(), fs::metadata(path)), (Ok(held), Ok(named)) if is_same_file(&named, &held))
}

/// The files of one device in the runtime directory.
pub struct RegistryEntry(RuntimeFiles);

impl std::ops::Deref for RegistryEntry {
    type Target = RuntimeFiles;

    fn deref(&self) -> &RuntimeFiles {
        &self.0
    }
}

impl Record {
    pub fn entry(&self) -> RegistryEntry {
        RegistryEntry(RuntimeFiles {
            directory: self.directory.clone(),
            name: self.name.clone(),
        })
    }
}

impl RegistryEntry {
    pub fn new(name: &str) -> anyhow::Result<Self> {
        Ok(Self(RuntimeFiles {
            directory: directory()?,
            name: parse_name(name).map_err(anyhow::Error::msg)?,
        }))
    }

    /// Takes the lock that a device's processes hold. `None` if another process has it.
    pub fn lock(&self) -> anyhow::Result<Option<File>> {
        let trouble = || format!("cannot write to {}", self.directory.display());
        make_directory(&self.directory).with_context(trouble)?;
        loop {
            let lock = self.create("lock").with_context(trouble)?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                result => result?,
            }
            if is_still_linked(&lock, &self.path("lock")) {
                return Ok(Some(lock));
            }
        }
    }

    /// Like [`lock`](Self::lock), but waits for holders that are exiting, because freeing a large region
    /// takes a while. `None` if the device is alive, or the wait timed out.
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

    /// Takes the device's command lock. While another command has it, waits until `may_wait` returns an
    /// error.
    pub fn lock_commands(
        &self,
        may_wait: impl Fn() -> anyhow::Result<()>,
    ) -> anyhow::Result<CommandLock> {
        CommandLock::take(&self.directory, &format!("{}.command", self.name), may_wait)
    }

    /// Takes the device's command lock, or fails at once if another command has it.
    pub fn try_lock_commands(&self) -> anyhow::Result<CommandLock> {
        self.lock_commands(|| anyhow::bail!("another command is changing {}", self.name))
    }

    /// True if the device's processes are known to be gone. A control socket that is merely unreachable
    /// does not prove that.
    pub fn has_ended(&self) -> bool {
        match self.connect().map_err(|error| error.kind()) {
            Err(io::ErrorKind::ConnectionRefused) => true,
            Err(io::ErrorKind::NotFound) => self.processes().is_ok_and(|found| found.is_empty()),
            _ => false,
        }
    }

    /// The device's processes. A process that is exiting, or in the middle of an exec, has an empty program
    /// name.
    pub fn processes(&self) -> io::Result<Vec<Holder>> {
        let mut holders = self.holders_of("lock")?;
        holders.retain(|holder| is_daemon(&holder.program) || holder.program.is_empty());
        Ok(holders)
    }

    /// A command that runs this program with `arguments` and then the device's name.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0(COMMAND_PROGRAM)
            .args(arguments)
            .arg(&self.name)
            .env("DENSERAM_RUNTIME_DIR", &self.directory);
        command
    }

    /// The standard input for a command that the keeper starts. It marks the command for
    /// [`keeper_commands`](Self::keeper_commands).
    pub fn keeper_command_input(&self) -> io::Result<File> {
        self.create("stdin")
    }

    /// The commands that the device's keepers have started, apart from this process.
    pub fn keeper_commands(&self) -> io::Result<Vec<Holder>> {
        let mut holders = self.holders_of("stdin")?;
        holders.retain(|holder| holder.program == COMMAND_PROGRAM || holder.program.is_empty());
        Ok(holders)
    }

    fn holders_of(&self, extension: &str) -> io::Result<Vec<Holder>> {
        let path = match self.path(extension).canonicalize() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            path => path?,
        };
        let file = fs::metadata(&path)?;
        holders::with_open_file(&path, |open| is_same_file(open, &file))
    }

    /// True if the device's processes are gone and its record cannot be parsed, as can happen after a
    /// crash.
    pub fn is_damaged_remnant(&self) -> bool {
        self.load().is_err_and(|error| error.is::<DamagedRecord>()) && self.has_ended()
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
        let advise = |error: anyhow::Error| match error.is::<DamagedRecord>() {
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

    /// Removes the device's files. The lock file goes last, because it guards the others.
    pub fn erase(&self) {
        for extension in [
            "json", "new", "ctl", "log", "index", "next", "synced", "damaged", "alive", "stdin",
            "lock",
        ] {
            let _ = fs::remove_file(self.path(extension));
        }
    }

    /// Calls `act` with a path to the control socket. A Unix socket's path is limited to about 100 bytes,
    /// so the path goes through a descriptor of the directory.
    fn at_socket<T>(&self, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
        let directory = File::open(&self.directory)?;
        act(format!(
            "/proc/self/fd/{}/{}.ctl",
            directory.as_raw_fd(),
            self.name
        ))
    }
}
