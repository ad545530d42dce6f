//! Runs `denseram` in a scratch directory, and controls the devices that it creates there.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use super::program::{PROGRAM, succeed};

pub const MIB: u64 = 1 << 20;
/// Waits for a condition. The deadline of 60 seconds only ends a hang, and is no test of speed.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(
            Instant::now() < deadline,
            "timed out after 60 s, waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn kill(pid: u64, signal: rustix::process::Signal) {
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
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

/// A scratch directory that has its own runtime directory. Dropping the sandbox removes its devices.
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

    /// A command that runs `denseram` in the sandbox.
    pub fn command(&self, arguments: &[&str]) -> Command {
        self.program(PROGRAM, arguments)
    }

    /// A command that runs any program in the sandbox, with the sandbox's runtime directory.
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
    pub sandbox: &'a Sandbox,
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

    /// The id of the device's System V shared memory segment.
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

    /// Kills all of the device's processes, and waits until they have exited.
    pub fn kill_all(&self) {
        self.kill_together(&["keeper_pid", "worker_pid", "standby_pid"]);
        // The processes hold this lock until they have exited.
        let lock = self.sandbox.path(&format!("run/{}.lock", self.name));
        fs::File::open(lock).unwrap().lock().unwrap();
    }
}

/// Fails if the device `name` has left a file, a process, a mount or a loop device behind. All tests see the
/// same loop devices, so no other test may use this name.
#[track_caller]
pub fn assert_nothing_is_left(sandbox: &Sandbox, name: &str) {
    assert_eq!(sandbox.leftovers(), [""; 0]);
    let mentions = |directory, file, words: &str| {
        let entries = fs::read_dir(directory).unwrap().flatten();
        entries
            .flat_map(|entry| fs::read(entry.path().join(file)))
            .any(|text| String::from_utf8_lossy(&text).contains(words))
    };
    let label = format!("denseram-{name}-");
    assert!(!mentions("/sys/block", "loop/backing_file", &label));
    assert!(!mentions("/proc", "cmdline", &sandbox.path("run")));
    let mounts = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    assert!(!mounts.contains(&sandbox.path("")), "{mounts}");
}

/// Whether the System V shared memory segment with this id exists.
pub fn has_segment(id: &str) -> bool {
    let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    let mut ids = segments.lines().map(|line| line.split_whitespace().nth(1));
    ids.any(|found| found == Some(id))
}

/// Splits a command line at spaces.
pub fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}
