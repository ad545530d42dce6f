//! A machine in a temporary directory, with just enough of systemd to tell what a boot would start.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{bail, ensure};
use denseram_config::{self as config, DEFAULT_PATH, Host};
use tempfile::TempDir;

use crate::switch::gates::MARK;
use crate::switch::packaged::{ENABLING_LINK, PROGRAM, find_in_systemd};
use crate::switch::system::{RunningDevice, System};
use crate::switch::{Disk, Outcome, Plan, Record, Switch};

pub const ZRAM: &str = "/dev/zram0";
pub const OURS: &str = "/dev/ublkb0";
const GENERATOR: &str = "/usr/lib/systemd/system-generators/zram-generator";
const HOST: Host = Host {
    ram: 4 << 30,
    has_probe: || true,
};

/// Each old tool's service, its file, and that file's text.
const SERVICES: [(&str, &str, &str); 4] = [
    ("zramswap", "/etc/default/zramswap", "PERCENT=50\n"),
    ("log2ram", "/etc/log2ram.conf", "SIZE=128M\n"),
    (
        "dphys-swapfile",
        "/etc/dphys-swapfile",
        "CONF_SWAPSIZE=512\n",
    ),
    (
        "armbian-zram-config",
        "/etc/default/armbian-zram-config",
        "ENABLED=true",
    ),
];

pub struct Machine {
    _directory: TempDir,
    pub disk: Disk,
    program: PathBuf,
    /// The steps that fail, by their number.
    pub failing: RefCell<Range<usize>>,
    pub steps: Cell<usize>,
    pub devices: RefCell<Vec<RunningDevice>>,
    /// The swap areas that are on.
    pub swaps: RefCell<Vec<&'static str>>,
    /// Everything that has mounted `/var/log` since the boot.
    pub logs: RefCell<Vec<&'static str>>,
}

impl Machine {
    /// A machine that has booted with these tools.
    pub fn with(tools: &[&str]) -> Self {
        // Each step syncs, which would take minutes in all on a slow disk.
        let directory = TempDir::new_in("/dev/shm")
            .or_else(|_| TempDir::new())
            .unwrap();
        let root = directory.path().to_owned();
        let machine = Self {
            _directory: directory,
            program: root.join("home/denseram"),
            disk: Disk { root },
            failing: RefCell::new(0..0),
            steps: Cell::new(0),
            devices: RefCell::default(),
            swaps: RefCell::default(),
            logs: RefCell::default(),
        };
        machine.write("/home/denseram", "the program");
        machine.write(
            "/proc/meminfo",
            "MemTotal: 4194304 kB\nMemAvailable: 2097152 kB\n",
        );
        machine.write("/etc/systemd/system.conf", "");
        machine.write("/var/log/notes", "");
        for (service, file, text) in SERVICES.iter().filter(|it| tools.contains(&it.0)) {
            machine.write(file, text);
            machine.write(&format!("/usr/lib/systemd/system/{service}.service"), "");
            let link = format!("/etc/systemd/system/multi-user.target.wants/{service}.service");
            machine.disk.link(link.as_ref(), "/unit".as_ref()).unwrap();
        }
        if tools.contains(&"zram-generator") {
            machine.write("/etc/systemd/zram-generator.conf", "[zram0]\n");
            machine.write(GENERATOR, "#!/bin/sh\necho runs\n");
        }
        machine.boot();
        machine
    }

    pub fn write(&self, path: &str, text: &str) {
        self.disk
            .write(path.as_ref(), text.as_bytes(), 0o755)
            .unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.disk.at(path)).unwrap_or_default()
    }

    /// Everything that outlasts a boot: each path, with its mode and its contents or target.
    pub fn files(&self) -> BTreeMap<PathBuf, String> {
        let (mut files, mut waiting) = (BTreeMap::new(), vec![self.disk.root.clone()]);
        while let Some(path) = waiting.pop() {
            if ["proc", "run"].iter().any(|it| path == self.disk.at(it)) {
                continue;
            }
            let facts = path.symlink_metadata().unwrap();
            let contents = match fs::read_link(&path) {
                Ok(target) => target.display().to_string(),
                Err(_) => fs::read_to_string(&path).unwrap_or_default(),
            };
            if facts.is_dir() {
                waiting.extend(fs::read_dir(&path).unwrap().map(|it| it.unwrap().path()));
            }
            files.insert(path, format!("{:o} {contents}", facts.mode()));
        }
        files
    }

    pub fn plan(&self) -> anyhow::Result<Plan> {
        Plan::make(&self.disk, self, HOST)
    }

    pub fn switch(&self) -> Switch<'_> {
        let (disk, system) = (&self.disk, self);
        Switch { disk, system }
    }

    pub fn forward(&self) -> anyhow::Result<Outcome> {
        self.switch().forward(&self.plan()?)
    }

    pub fn undo(&self) -> anyhow::Result<Outcome> {
        match Record::load(&self.disk)? {
            Some(record) => self.switch().undo(&record),
            None => Ok(Outcome::default()),
        }
    }

    pub fn fail(&self, steps: Range<usize>) {
        self.steps.set(0);
        self.failing.replace(steps);
    }

    /// The swap areas that are on, and whatever has mounted the logs.
    pub fn in_use(&self) -> Vec<&'static str> {
        [self.swaps.borrow().clone(), self.logs.borrow().clone()].concat()
    }

    /// Boots, and returns what is then in use.
    pub fn boot(&self) -> Vec<&'static str> {
        let _ = fs::remove_dir_all(self.disk.at("/run"));
        fs::create_dir_all(self.disk.at("/run/systemd/system")).unwrap();
        self.fail(0..0);
        self.devices.take();
        self.logs.take();
        self.swaps.take();
        self.publish_swaps();
        for unit in [
            "dev-zram0.swap",
            "zramswap.service",
            "dphys-swapfile.service",
            "armbian-zram-config.service",
        ] {
            self.start(unit);
        }
        self.start_early_units();
        self.in_use()
    }

    pub fn turn_on(&self, area: &'static str) {
        if !self.swaps.borrow().contains(&area) {
            self.swaps.borrow_mut().push(area);
        }
        self.publish_swaps();
    }

    fn turn_off(&self, area: &str) {
        self.swaps.borrow_mut().retain(|it| *it != area);
        self.publish_swaps();
    }

    fn publish_swaps(&self) {
        let row = |area: &&str| format!("{area} partition 2000000 100000 100\n");
        self.write(
            "/proc/swaps",
            &String::from_iter(self.swaps.borrow().iter().map(row)),
        );
    }

    /// systemd does this at boot, and again whenever any service starts.
    fn start_early_units(&self) {
        if self.disk.has(ENABLING_LINK) {
            self.start("denseram-swap.service");
            self.start("denseram.service");
        }
        self.start("log2ram.service");
    }

    fn start(&self, unit: &str) {
        let is_installed = find_in_systemd(&self.disk, &format!("system/{unit}")).is_some();
        match unit {
            "dev-zram0.swap" if self.does_generator_run() => self.turn_on(ZRAM),
            _ if !is_installed || !self.are_conditions_met(unit) => {}
            "denseram-swap.service" => self.start_devices(true),
            "denseram.service" => self.start_devices(false),
            "log2ram.service" => self.mount_logs("log2ram"),
            "dphys-swapfile.service" => self.turn_on("/var/swap"),
            "armbian-zram-config.service"
                if self.shell(SERVICES[3].1, "echo $SWAP") == "false\n" => {}
            _ => self.turn_on(ZRAM),
        }
    }

    fn mount_logs(&self, by: &'static str) {
        if !self.logs.borrow().contains(&by) {
            self.logs.borrow_mut().push(by);
        }
    }

    fn start_devices(&self, only_swap: bool) {
        for device in config::load(&self.disk.at(DEFAULT_PATH), HOST).unwrap() {
            let (name, is_swap) = (device.name.clone(), device.is_swap());
            if only_swap && !is_swap || self.devices.borrow().iter().any(|it| it.name == name) {
                continue;
            }
            match is_swap {
                true => self.turn_on(OURS),
                false => self.mount_logs("denseram"),
            }
            if let Some(backing) = device.backing {
                self.write(backing.path.to_str().unwrap(), "denseram's pages");
            }
            self.devices.borrow_mut().push(RunningDevice {
                name,
                is_swap,
                is_configured: true,
                path: is_swap.then(|| OURS.into()),
            });
        }
    }

    /// Follows a link within the machine.
    fn resolved(&self, path: &str) -> PathBuf {
        self.disk
            .at(fs::read_link(self.disk.at(path)).unwrap_or(path.into()))
    }

    fn are_conditions_met(&self, unit: &str) -> bool {
        let text = self.read(&format!(
            "/etc/systemd/system/{unit}.d/denseram-switch.conf"
        ));
        let mut paths = text
            .lines()
            .filter_map(|it| it.strip_prefix("ConditionPathExists="));
        paths.all(|path| {
            self.resolved(path.trim_start_matches('!')).exists() != path.starts_with('!')
        })
    }

    fn does_generator_run(&self) -> bool {
        let found = find_in_systemd(&self.disk, "system-generators/zram-generator");
        found.is_some_and(|it| self.shell(it.to_str().unwrap(), "") == "runs\n")
    }

    /// The output of a script of the machine's, followed by `command`.
    fn shell(&self, script: &str, command: &str) -> String {
        let packaged = format!("sh {}", self.disk.at(GENERATOR).display());
        let text = (self
            .read(script)
            .replace(MARK, self.resolved(MARK).to_str().unwrap()))
        .replace(&format!("-x {GENERATOR}"), "-x /bin/sh")
        .replace(GENERATOR, &packaged);
        let output = Command::new("sh")
            .args(["-ec", &format!("{text}\n{command}")])
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    pub fn mask(&self, path: &str) {
        fs::create_dir_all(self.disk.at(path).parent().unwrap()).unwrap();
        symlink("/dev/null", self.disk.at(path)).unwrap();
    }
}

impl System for Machine {
    fn may_go_on(&self) -> anyhow::Result<()> {
        self.start_early_units();
        assert!(self.logs.borrow().len() < 2, "the logs are mounted twice");
        let step = self.steps.replace(self.steps.get() + 1);
        ensure!(!self.failing.borrow().contains(&step), "step {step} failed");
        Ok(())
    }

    fn own_program(&self) -> &Path {
        &self.program
    }

    fn devices(&self) -> anyhow::Result<Vec<RunningDevice>> {
        Ok(self.devices.borrow().clone())
    }

    fn run(&self, program: &str, arguments: &[&str]) -> anyhow::Result<()> {
        match (program, arguments) {
            ("systemctl", ["start", units @ ..]) => units.iter().for_each(|it| self.start(it)),
            ("systemctl", ["stop", "denseram-swap.service", ..]) => {
                assert!(self.devices.borrow().iter().all(|it| !it.is_configured));
            }
            ("systemctl", ["stop", "log2ram.service"]) => panic!("the logs are in use"),
            ("systemctl", _) => {}
            ("swapoff", [area]) => {
                assert!(
                    self.swaps.borrow().contains(&OURS),
                    "the pages have nowhere to go"
                );
                self.turn_off(area);
            }
            _ => bail!("unexpected: {program} {arguments:?}"),
        }
        Ok(())
    }

    fn denseram(&self, arguments: &[&str]) -> anyhow::Result<()> {
        assert_eq!(self.read(PROGRAM), "the program");
        match arguments {
            ["start", "--only", "swap"] => self.start_devices(true),
            ["stop", "--only", "swap"] => {
                self.turn_off(OURS);
                self.devices.borrow_mut().retain(|it| !it.is_swap);
            }
            _ => bail!("unexpected: denseram {arguments:?}"),
        }
        Ok(())
    }
}
