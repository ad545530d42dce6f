//! What the integration tests share: the real program, real pages, and a throwaway guest.
#![allow(dead_code, reason = "each test file uses a part")]

pub mod clients;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_denseram");
pub const MIB: u64 = 1 << 20;
pub const NOBODY: u32 = 65534;

/// Says loudly that a test cannot run, and fails it in CI. Use as `return cannot_run(...)`.
pub fn cannot_run(why: &str) {
    assert!(
        std::env::var_os("CI").is_none(),
        "this test cannot run: {why}"
    );
    let name = std::thread::current()
        .name()
        .unwrap_or("a test")
        .to_string();
    // Written past the harness, which hides the output of tests that pass.
    let _ = std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("\nSKIPPED {name}: {why}\n").as_bytes(),
    );
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether block devices can be made through FUSE and loop.
pub fn can_attach() -> bool {
    let exists = |path: &str| Path::new(path).exists();
    let able = is_root() && exists("/dev/fuse") && exists("/dev/loop-control");
    if !able {
        cannot_run("it needs root, /dev/fuse and the loop driver");
    }
    able
}

/// The seven corpora in one file, if `tools/corpus.py` has made it.
pub fn mixed_image() -> Option<PathBuf> {
    let home = || Some(Path::new(&std::env::var_os("HOME")?).join(".cache"));
    let cache = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(home)?;
    Some(cache.join("denseram/corpus/mixed.img")).filter(|image| image.exists())
}

/// Runs a command that must succeed, and returns its standard output, trimmed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{out}{errors}",
        output.status
    );
    out.trim().to_string()
}

/// Waits for a condition. The deadline is there to end a hang, not to measure anything.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn kill(pid: u64, signal: rustix::process::Signal) {
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

/// Unmounts even after a failure, so that the sandbox can remove its device.
pub struct MountPoint(pub String);

impl Drop for MountPoint {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).output();
    }
}

/// Runs a command that must exit with `status`, print nothing and say `words` on standard error.
#[track_caller]
pub fn fail(command: &mut Command, status: i32, words: &str) {
    let Output {
        status: exit,
        stdout,
        stderr,
    } = command.output().unwrap();
    let said = String::from_utf8_lossy(&stderr);
    assert!(
        exit.code() == Some(status) && said.contains(words) && stdout.is_empty(),
        "{command:?}: {exit}: {said}"
    );
}

/// A scratch directory with a runtime directory of its own. Its devices end with it.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let directory = TempDir::new().unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
        Self(directory)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// `denseram`, with these arguments.
    pub fn command(&self, arguments: &[&str]) -> Command {
        self.program(PROGRAM, arguments)
    }

    /// Any program, in the sandbox and with its runtime directory.
    pub fn program(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env("DENSERAM_RUNTIME_DIR", self.path("run"))
            .current_dir(&self.0);
        command
    }

    /// Runs `denseram`, which must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        succeed(&mut self.command(arguments))
    }

    /// Runs `denseram`, which must exit with `status` and say `words` on standard error.
    #[track_caller]
    pub fn refuse(&self, arguments: &[&str], status: i32, words: &str) {
        fail(&mut self.command(arguments), status, words);
    }

    /// Creates a device with these further arguments.
    #[track_caller]
    pub fn create(&self, name: &str, arguments: &[&str]) -> Device<'_> {
        let address = self.run(&[&["create", name], arguments].concat());
        Device {
            sandbox: self,
            name: name.into(),
            address,
        }
    }

    /// A device that was created in some other way.
    #[track_caller]
    pub fn device(&self, name: &str) -> Device<'_> {
        let address = self.run(&["list", name, "--noheadings", "--raw", "--output", "DEVICE"]);
        Device {
            sandbox: self,
            name: name.into(),
            address,
        }
    }

    /// Creates an NBD export on a socket in the sandbox.
    #[track_caller]
    pub fn export(&self, name: &str, arguments: &[&str]) -> Device<'_> {
        self.create(
            name,
            &[&["--nbd", &self.path(&format!("{name}.sock"))], arguments].concat(),
        )
    }

    /// The files in the runtime directory.
    pub fn leftovers(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("run"))
            .into_iter()
            .flatten()
            .flatten();
        entries
            .map(|entry| entry.file_name().display().to_string())
            .collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for name in self
            .leftovers()
            .iter()
            .filter_map(|file| file.strip_suffix(".json"))
        {
            let _ = self.command(&["remove", "--force", name]).output();
        }
    }
}

pub struct Device<'a> {
    sandbox: &'a Sandbox,
    pub name: String,
    /// The block device's path, or the NBD URI.
    pub address: String,
}

impl Device<'_> {
    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.sandbox.run(&["status", &self.name, "--json"])).unwrap()
    }

    /// One number of `status --json`.
    #[track_caller]
    pub fn figure(&self, field: &str) -> u64 {
        self.status()[field]
            .as_u64()
            .unwrap_or_else(|| panic!("status has no number {field}"))
    }

    /// Runs a verb on this device.
    #[track_caller]
    pub fn run(&self, verb: &str, arguments: &[&str]) -> String {
        self.sandbox.run(&[&[verb, &self.name], arguments].concat())
    }

    /// The pages in one tier.
    #[track_caller]
    pub fn pages(&self, tier: &str) -> u64 {
        self.status()["tiers"][tier]["pages"].as_u64().unwrap()
    }

    /// Whether `status` has a warning with these words.
    pub fn warns(&self, words: &str) -> bool {
        self.status()["warnings"].to_string().contains(words)
    }

    /// The System V id of its region.
    pub fn region(&self) -> String {
        let record =
            fs::read_to_string(self.sandbox.path(&format!("run/{}.json", self.name))).unwrap();
        serde_json::from_str::<Value>(&record).unwrap()["region"].to_string()
    }

    /// Kills `worker_pid` or `keeper_pid`, and waits for its replacement.
    #[track_caller]
    pub fn kill(&self, process: &str) {
        let pid = self.figure(process);
        kill(pid, rustix::process::Signal::KILL);
        eventually("the process was replaced", || self.figure(process) != pid);
    }

    /// Kills these processes at one moment. They are stopped first, so that none replaces another.
    pub fn kill_together(&self, processes: &[&str]) {
        use rustix::process::Signal;
        let pids = Vec::from_iter(processes.iter().map(|field| self.figure(field)));
        for signal in [Signal::STOP, Signal::KILL] {
            pids.iter().for_each(|&pid| kill(pid, signal));
        }
    }

    /// Kills every process that it has, and waits for their end.
    pub fn kill_all(&self) {
        self.kill_together(&["keeper_pid", "worker_pid", "standby_pid"]);
        // They hold this lock to their very end.
        let lock = self.sandbox.path(&format!("run/{}.lock", self.name));
        fs::File::open(lock).unwrap().lock().unwrap();
    }

    /// The device's RAM as the kernel counts it for its processes, which other tests do not move.
    pub fn kernel_bytes(&self) -> u64 {
        let figure = |pid, file, name: &str| {
            let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
            let line = text
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap();
            line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
        };
        let own = |pid| figure(pid, "smaps_rollup", "Pss_Anon:") + figure(pid, "status", "VmPTE:");
        let region = self.region();
        let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap();
        let segment = segments
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .find(|fields| fields[1] == region)
            .unwrap();
        segment[14].parse::<u64>().unwrap()
            + own(self.figure("worker_pid"))
            + own(self.figure("keeper_pid"))
            + own(self.figure("standby_pid"))
    }
}
