//! Reads what `/proc` says about memory, CPUs, mounts and open files.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// A `/proc` file of `Name: 123 kB` lines. It is kept open and read once in advance, so that later reads
/// allocate nothing, either here or in the kernel.
pub struct ProcFile(File);

impl ProcFile {
    pub fn open(path: impl AsRef<std::path::Path>) -> io::Result<Self> {
        let gauges = Self(File::open(path)?);
        gauges.read([]);
        Ok(gauges)
    }

    /// The named values, in bytes. A missing value is 0.
    pub fn read<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        let mut text = [0; 4096];
        let length = self.0.read_at(&mut text, 0).unwrap_or(0);
        let mut figures = [0; N];
        for line in text[..length].split(|&byte| byte == b'\n') {
            let named = |name: &&str| {
                line.strip_prefix(name.as_bytes())
                    .is_some_and(|rest| rest.starts_with(b":"))
            };
            if let Some(place) = names.iter().position(named) {
                let digits = line.iter().filter(|byte| byte.is_ascii_digit());
                figures[place] =
                    1024 * digits.fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
            }
        }
        figures
    }

    /// The machine's [`available_ram`]. This file must be `/proc/meminfo`.
    pub fn available_ram(&self) -> u64 {
        available_ram(self.read(["MemAvailable", "CmaFree"]))
    }
}

/// `MemAvailable` minus `CmaFree`, in bytes. The kernel cannot use CMA (memory set aside for contiguous
/// allocations) for its own data. On a small board, CMA may be most of the available memory.
pub fn available_ram([available, contiguous]: [u64; 2]) -> u64 {
    available.saturating_sub(contiguous)
}

/// `/proc/loadavg`, kept open so that reading it allocates nothing.
pub struct RunQueue(File);

impl RunQueue {
    pub fn open() -> io::Result<Self> {
        let queue = Self(File::open("/proc/loadavg")?);
        queue.threads();
        Ok(queue)
    }

    /// How many threads are running or waiting for a CPU, including the caller. `None` if the read fails.
    pub fn threads(&self) -> Option<usize> {
        let mut text = [0; 128];
        let length = self.0.read_at(&mut text, 0).ok()?;
        let (before, _) = str::from_utf8(&text[..length]).ok()?.split_once('/')?;
        before.rsplit(' ').next()?.parse().ok()
    }
}

/// How many CPUs this process may use, or 1 if that is unknown.
pub fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The running kernel's major and minor version.
pub fn kernel_version() -> (u32, u32) {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit());
    let mut next = || {
        numbers
            .next()
            .and_then(|number| number.parse().ok())
            .unwrap_or(0)
    };
    (next(), next())
}

/// Whether reclaim uses the multi-generational LRU, and not the classic active and inactive lists.
pub fn has_multi_gen_lru() -> bool {
    let features = std::fs::read_to_string("/sys/kernel/mm/lru_gen/enabled").unwrap_or_default();
    u32::from_str_radix(features.trim().trim_start_matches("0x"), 16).is_ok_and(|set| set & 1 != 0)
}

/// The bytes of this process's read-only file mappings: the code and constants of the program and its
/// libraries.
pub fn mapped_file_bytes() -> u64 {
    let length = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        (rest.starts_with("r-") && rest.contains(" /")).then_some(())?;
        let (start, end) = range.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let lines = File::open("/proc/self/maps")
        .into_iter()
        .flat_map(|maps| io::BufRead::lines(io::BufReader::new(maps)));
    lines
        .map_while(Result::ok)
        .filter_map(|line| length(&line))
        .sum()
}

/// Undoes the `\040` escapes of paths in `/proc`.
pub fn unescape(field: &[u8]) -> PathBuf {
    let (mut path, mut rest) = (Vec::new(), field);
    while let [first, tail @ ..] = rest {
        let code = tail
            .get(..3)
            .and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        let escaped = code.filter(|_| *first == b'\\');
        path.push(escaped.unwrap_or(*first));
        rest = &tail[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(path).into()
}

/// A row of `/proc/self/mountinfo`.
pub struct MountInfo {
    /// The mount's id.
    pub id: u32,
    /// The id of the mount that this one is mounted on.
    pub parent: u32,
    pub device: u64,
    /// The directory within the file system that is mounted. It is `/`, except for some bind mounts.
    pub root: PathBuf,
    pub directory: PathBuf,
    pub kind: String,
}

impl MountInfo {
    /// True if the whole file system is mounted, and not only one of its subdirectories.
    pub fn is_whole(&self) -> bool {
        self.root.as_os_str() == "/"
    }
}

pub fn mounts() -> io::Result<Vec<MountInfo>> {
    mounts_in("/proc/self".as_ref())
}

/// The mounts of every mount namespace that has a process which we are allowed to inspect.
pub fn mounts_everywhere() -> io::Result<Vec<MountInfo>> {
    let mut namespaces = std::collections::BTreeSet::new();
    let is_first = |process: &PathBuf| {
        fs::read_link(process.join("ns/mnt")).is_ok_and(|it| namespaces.insert(it))
    };
    let firsts = processes()?.map(|process| process.path()).filter(is_first);
    Ok(firsts
        .flat_map(|process| mounts_in(&process))
        .flatten()
        .collect())
}

fn mounts_in(process: &Path) -> io::Result<Vec<MountInfo>> {
    let parse = |line: &[u8]| {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let (major, minor) = str::from_utf8(fields.get(2)?).ok()?.split_once(':')?;
        let kind = fields.iter().skip_while(|&&field| field != b"-").nth(1)?;
        let number = |index: usize| str::from_utf8(fields[index]).ok()?.parse().ok();
        Some(MountInfo {
            id: number(0)?,
            parent: number(1)?,
            device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
            root: unescape(fields.get(3)?),
            directory: unescape(fields.get(4)?),
            kind: String::from_utf8_lossy(kind).into(),
        })
    };
    let table = fs::read(process.join("mountinfo"))?;
    Ok(table
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect())
}

/// True if `/dev` is a devtmpfs, where the kernel itself creates the nodes of new devices.
pub fn has_devtmpfs() -> io::Result<bool> {
    let top = mounts()?
        .into_iter()
        .rfind(|mount| mount.directory.as_os_str() == "/dev");
    Ok(top.is_some_and(|mount| mount.kind == "devtmpfs"))
}

pub fn is_tmpfs(file_system: &rustix::fs::StatFs) -> bool {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    file_system.f_type == TMPFS_MAGIC
}

/// Where the file system on block device `device` is mounted.
pub fn mounts_of(device: u64) -> io::Result<Vec<PathBuf>> {
    let own = mounts()?.into_iter().filter(|mount| mount.device == device);
    Ok(own.map(|mount| mount.directory).collect())
}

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
pub fn holders(under: &Path, is_it: impl Fn(&Metadata) -> bool) -> io::Result<Vec<Holder>> {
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
        let shares_our_root = ways[0].0
            || fs::metadata(path.join("root"))
                .is_ok_and(|it| super::swap::is_same_file(&it, &root));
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

fn processes() -> io::Result<impl Iterator<Item = fs::DirEntry>> {
    // Without this check, an unmounted `/proc` would look like a machine with no processes.
    fs::metadata("/proc/self").map_err(|_| io::Error::other("/proc is not mounted"))?;
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
    Ok(fs::read_dir("/proc")?.flatten().filter(is_process))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_kept_for_contiguous_allocations_is_not_available() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let available = |text: &str| {
            fs::write(&file, text).unwrap();
            ProcFile::open(&file).unwrap().available_ram() >> 10
        };
        assert_eq!(
            available("MemAvailable:  300 kB\nCmaTotal: 256 kB\nCmaFree: 200 kB\n"),
            100
        );
        assert_eq!(available("MemAvailable:  300 kB\nCmaFree: 400 kB\n"), 0);
        assert_eq!(available("MemAvailable:  300 kB\n"), 300);
    }
}
