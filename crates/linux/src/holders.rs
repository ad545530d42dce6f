//! Finds the processes that use a file or a directory.

use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use crate::files::is_same_file;

/// Another process that is using a file.
pub struct Holder {
    pub pid: i32,
    /// The first word of its command line.
    pub program: String,
}

impl Holder {
    /// Describes the process of a `/proc` entry. `None` if that is this process, or if it has ended.
    fn of(process: &fs::DirEntry) -> Option<Self> {
        let pid = process.file_name().to_str()?.parse().ok();
        let pid = pid.filter(|&pid| pid != std::process::id() as i32)?;
        let command = fs::read(process.path().join("cmdline")).ok()?;
        let program = String::from_utf8_lossy(command.split(|&byte| byte == 0).next()?).into();
        Some(Self { pid, program })
    }
}

impl std::fmt::Display for Holder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "process {} ({})",
            self.pid,
            self.program.escape_debug()
        )
    }
}

/// The other processes that have a file open which `is_it` accepts. Processes that we may not inspect are
/// left out. Only files whose path starts with `under` are examined, because `stat` can hang on a dead mount.
pub fn with_open_file(under: &Path, is_it: impl Fn(&Metadata) -> bool) -> io::Result<Vec<Holder>> {
    let holder = |process: fs::DirEntry| {
        let mut open = fs::read_dir(process.path().join("fd"))
            .ok()?
            .flatten()
            .map(|fd| fd.path());
        open.find(|fd| {
            fs::read_link(fd).is_ok_and(|path| path.starts_with(under))
                && fs::metadata(fd).is_ok_and(|facts| is_it(&facts))
        })?;
        Holder::of(&process)
    };
    Ok(processes()?.filter_map(holder).collect())
}

/// Finds another process that uses a path which `is_it` accepts. Returns the process, and a phrase that says
/// how it uses the path. A process with a different root directory is skipped, because the same paths name
/// other files there.
pub fn user_of(is_it: impl Fn(&Path) -> bool) -> io::Result<Option<(Holder, &'static str)>> {
    let root = fs::metadata("/")?;
    let user = |process: fs::DirEntry| {
        let path = process.path();
        // Deleted files do not count.
        let is_live = |target: &Path| {
            is_it(target)
                && !target
                    .as_os_str()
                    .as_encoded_bytes()
                    .ends_with(b" (deleted)")
        };
        let leads_there = |link: PathBuf| fs::read_link(link).is_ok_and(|target| is_live(&target));
        let has_link_in = |directory| {
            fs::read_dir(path.join(directory))
                .is_ok_and(|all| all.flatten().any(|it| leads_there(it.path())))
        };
        let ways = [
            (leads_there(path.join("root")), "its root directory"),
            (leads_there(path.join("cwd")), "its working directory"),
            (has_link_in("fd"), "a file open"),
            (has_link_in("map_files"), "a file mapped"),
        ];
        let (_, way) = ways.into_iter().find(|&(is_so, _)| is_so)?;
        let shares_our_root =
            ways[0].0 || fs::metadata(path.join("root")).is_ok_and(|it| is_same_file(&it, &root));
        Holder::of(&process)
            .filter(|_| shares_our_root)
            .map(|holder| (holder, way))
    };
    Ok(processes()?.find_map(user))
}

/// The pid of a process whose open files we are not allowed to see. `None` if we can see those of all.
pub fn hidden_process() -> io::Result<Option<OsString>> {
    let is_denied = |error: io::Error| error.kind() == io::ErrorKind::PermissionDenied;
    let is_hidden = |process: &fs::DirEntry| {
        let first =
            fs::read_dir(process.path().join("fd")).and_then(|mut open| open.next().transpose());
        let link = first.and_then(|fd| fd.map(|fd| fs::read_link(fd.path())).transpose());
        // A process that has just ended gives the same error, so check that it still exists.
        link.is_err_and(is_denied) && process.path().exists()
    };
    Ok(processes()?
        .find(is_hidden)
        .map(|process| process.file_name()))
}

/// The `/proc` entry of every process.
pub(crate) fn processes() -> io::Result<impl Iterator<Item = fs::DirEntry>> {
    // Without this check, an unmounted `/proc` would look like a machine with no processes.
    fs::metadata("/proc/self").map_err(|_| io::Error::other("/proc is not mounted"))?;
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
    Ok(fs::read_dir("/proc")?.flatten().filter(is_process))
}
