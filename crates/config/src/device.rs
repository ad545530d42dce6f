//! Validates the configuration's sections, and turns each section into the description of a device.

use std::path::{Component, Path, PathBuf};

use denseram_device::{
    self as device, Attach, Backing, DEFAULT_PRIORITY, DEFAULT_SECTOR_BYTES, DEFAULT_SYNC_INTERVAL,
    FileSystemSpec, Spec, Usage, amount, check_size,
};
use denseram_size::MIB;
use denseram_store::Algorithm;
use nix::unistd::{Group, User};

use super::host::Host;
use super::section::{MOUNT_KEYS, Section, Setting};

/// A device from the configuration, with its settings validated and its sizes computed for this machine.
#[derive(Debug)]
pub struct DeviceConfig {
    pub name: String,
    /// Why the device is not started on this machine. `None` if it is started.
    pub skipped: Option<&'static str>,
    pub size: u64,
    has_default_size: bool,
    pub limit: Option<u64>,
    /// The original text of the limit, if the limit depends on the machine's RAM.
    pub limit_formula: Option<String>,
    pub algorithm: Algorithm,
    /// A message for the user if a setting was replaced by its closest equivalent.
    pub note: Option<String>,
    pub role: DeviceRole,
    pub file_system: FileSystemSpec,
    sector_bytes: u32,
    pub mode: Option<u32>,
    owner: Option<Setting>,
    pub backing: Option<Backing>,
}

/// What a configured device is used for.
#[derive(Debug)]
pub enum DeviceRole {
    Swap {
        priority: i16,
        oom_kill: bool,
    },
    /// A file system mounted on this directory.
    Mount(PathBuf),
    /// An NBD export on this address: a socket's absolute path, or HOST:PORT.
    Nbd(String),
}

/// A user ID and a group ID. `None` leaves that ID unchanged.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Owner {
    pub user: Option<u32>,
    pub group: Option<u32>,
}

/// Validates each section, and checks that no two devices use the same path.
pub fn validate_sections(sections: &[Section], host: Host) -> anyhow::Result<Vec<DeviceConfig>> {
    let mut devices: Vec<DeviceConfig> = Vec::new();
    for section in sections {
        let device = DeviceConfig::from_section(section, host)?;
        let clash = devices.iter().find_map(|earlier| {
            let path = device.shared_path(earlier)?;
            Some((&earlier.name, path))
        });
        if let Some((earlier, path)) = clash {
            let name = &device.name;
            return Err(section.place.error(format!(
                "{name} and {earlier} both use {path:?}; give each a path of its own"
            )));
        }
        devices.push(device);
    }
    Ok(devices)
}

impl DeviceConfig {
    pub(super) fn from_section(section: &Section, host: Host) -> anyhow::Result<Self> {
        let bytes = |text: &str| amount::parse(text, host.ram);
        let capacity = |text: &str| match bytes(text)? {
            0 => Ok(0),
            size => check_size(size),
        };
        let role = DeviceRole::from_section(section)?;
        let mode = section.parse("mode", parse_mode)?;
        let size = match (section.parse("size", capacity)?, &role) {
            (Some(size), _) => size,
            (None, DeviceRole::Swap { .. }) => {
                let rule = device::default_swap_size((host.has_probe)());
                bytes(rule).map_err(|problem| section.place.error(problem))?
            }
            (None, DeviceRole::Mount(_) | DeviceRole::Nbd(_)) => {
                let problem = format!("{} needs a size, such as size = \"1G\"", section.name);
                return Err(section.place.error(problem));
            }
        };
        let most_ram = section.parse("host-memory-limit", bytes)?;
        let skipped = if section.parse("enabled", parse_flag)? == Some(false) {
            Some("it is not enabled")
        } else if most_ram.is_some_and(|most| host.ram / MIB > most / MIB) {
            Some("this machine has more RAM than its host-memory-limit")
        } else {
            (size == 0).then_some("its size is 0")
        };
        let budget = |text: &str| bytes(text.trim_end_matches("/day"));
        let lzo = section
            .get("algorithm")
            .filter(|name| matches!(name.text.as_str(), "lzo" | "lzo-rle"));
        let backing = match section.parse("backing", parse_path)? {
            Some(path) => Some(Backing {
                path,
                size: section.parse("backing-size", |text| {
                    bytes(text).and_then(device::check_backing_size)
                })?,
                write_budget: section.parse("write-budget", budget)?,
                force: false,
            }),
            None => {
                section.forbid(&["backing-size", "write-budget"], "needs a backing path")?;
                None
            }
        };
        Ok(Self {
            name: section.name.clone(),
            skipped,
            size,
            has_default_size: section.get("size").is_none(),
            // As for zram, a limit of 0 is no limit.
            limit: section
                .parse("limit", |text| {
                    bytes(text).and_then(device::check_any_limit)
                })?
                .filter(|&limit| limit > 0),
            limit_formula: section
                .get("limit")
                .and_then(|limit| amount::formula(&limit.text)),
            algorithm: match lzo {
                Some(_) => Algorithm::Lz4,
                None => section.parse("algorithm", str::parse)?.unwrap_or_default(),
            },
            note: lzo.map(|name| {
                name.place
                    .remark("there is no lzo; using lz4, which is closest")
            }),
            file_system: file_system(section, &role)?,
            sector_bytes: section
                .parse("sector-size", device::parse_sector_size)?
                .unwrap_or(DEFAULT_SECTOR_BYTES),
            role,
            mode,
            owner: section.get("owner").cloned(),
            backing,
        })
    }

    /// The specification for creating this device.
    pub fn spec(&self) -> Spec {
        Spec {
            name: self.name.clone(),
            size: self.size,
            has_default_size: self.has_default_size,
            limit: self.limit,
            limit_formula: self.limit_formula.clone(),
            supervised: false,
            algorithm: self.algorithm,
            usage: match self.role {
                DeviceRole::Swap { priority, oom_kill } => Usage::Swap { priority, oom_kill },
                DeviceRole::Mount(ref directory) => Usage::Mount(directory.clone()),
                DeviceRole::Nbd(ref address) => Usage::Nbd(address.clone()),
            },
            attach: Attach::Auto,
            sector_bytes: self.sector_bytes,
            file_system: self.file_system.clone(),
            backing: self.backing.clone(),
        }
    }

    pub fn is_swap(&self) -> bool {
        matches!(self.role, DeviceRole::Swap { .. })
    }

    /// The mount point. `None` for swap and NBD exports.
    pub fn mount(&self) -> Option<&Path> {
        match &self.role {
            DeviceRole::Mount(directory) => Some(directory),
            _ => None,
        }
    }

    /// The path that `owner` and `mode` apply to: the mount point or the Unix socket. `None` for swap and TCP
    /// exports.
    pub fn access_path(&self) -> Option<&Path> {
        match &self.role {
            DeviceRole::Nbd(address) => Some(Path::new(address)).filter(|path| path.is_absolute()),
            _ => self.mount(),
        }
    }

    /// All paths that the device uses: its mount point or socket, and its backing store.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let backing = self.backing.as_ref().map(|backing| backing.path.as_path());
        self.access_path().into_iter().chain(backing)
    }

    /// Looks up the owner's IDs. Loading does not do this: swap starts before a directory service such as
    /// LDAP can answer, and must not fail because some mount's owner is not known yet.
    pub fn owner(&self) -> anyhow::Result<Owner> {
        let Some(Setting { text, place }) = &self.owner else {
            return Ok(Owner::default());
        };
        let id = |name: &str, kind: &str, find: fn(&str) -> Option<u32>| {
            if name.is_empty() {
                return Ok(None);
            }
            let found = name.parse().ok().or_else(|| find(name)).map(Some);
            found.ok_or_else(|| {
                place.error(format!(
                    "owner: there is no {kind} {name:?}; add it or give a number"
                ))
            })
        };
        let (user, group) = text.split_once(':').unwrap_or((text, ""));
        Ok(Owner {
            user: id(user, "user", |name| {
                Some(User::from_name(name).ok()??.uid.as_raw())
            })?,
            group: id(group, "group", |name| {
                Some(Group::from_name(name).ok()??.gid.as_raw())
            })?,
        })
    }

    /// A path that both devices use. `None` if there is none, or if either device is skipped.
    fn shared_path(&self, other: &Self) -> Option<&Path> {
        let both_run = self.skipped.is_none() && other.skipped.is_none();
        self.paths()
            .find(|&path| both_run && other.paths().any(|theirs| theirs == path))
    }
}

impl DeviceRole {
    fn from_section(section: &Section) -> anyhow::Result<Self> {
        let directory = section.parse("mount", parse_path)?;
        let (role, has) = match (directory, section.parse("nbd", parse_address)?) {
            (Some(directory), _) => {
                section.forbid(&["nbd"], "and mount exclude each other")?;
                (Self::Mount(directory), "a mount")
            }
            (None, Some(address)) => {
                if !address.starts_with('/') {
                    section.forbid(&["owner", "mode"], "is for a socket's path, not for TCP")?;
                }
                (Self::Nbd(address), "an nbd address")
            }
            (None, None) => {
                section.forbid(
                    &["owner", "mode"],
                    "needs a mount or an nbd socket; without one a device is swap",
                )?;
                return Ok(Self::Swap {
                    priority: section
                        .parse("priority", parse_priority)?
                        .unwrap_or(DEFAULT_PRIORITY),
                    oom_kill: section.parse("oom-kill", parse_flag)?.unwrap_or(true),
                });
            }
        };
        let reason = format!("is for swap, and this device has {has}");
        section.forbid(&["priority", "oom-kill"], &reason)?;
        Ok(role)
    }
}

fn file_system(section: &Section, role: &DeviceRole) -> anyhow::Result<FileSystemSpec> {
    if !matches!(role, DeviceRole::Mount(_)) {
        section.forbid(&MOUNT_KEYS, "needs a mount")?;
    }
    let is_kept = section.parse("persist", parse_flag)?.unwrap_or(false);
    if section.get("persist").is_none() {
        section.forbid(&["sync-interval", "pass-through"], "needs persist = true")?;
    }
    let interval = section.parse("sync-interval", device::parse_interval)?;
    let mount_options = section.parse("mount-options", device::check_mount_options)?;
    let mkfs_options = section.parse("mkfs-options", device::check_mkfs_options)?;
    Ok(FileSystemSpec {
        mount_options: mount_options.unwrap_or_default(),
        mkfs_options: mkfs_options.unwrap_or_default(),
        persist: is_kept.then_some(interval.unwrap_or(DEFAULT_SYNC_INTERVAL)),
        pass_through: section
            .parse("pass-through", device::parse_pass_through)?
            .unwrap_or_default(),
        ends_when_unmounted: false,
    })
}

fn parse_flag(text: &str) -> Result<bool, String> {
    text.parse()
        .map_err(|_| format!("{text:?} is neither true nor false"))
}

pub(super) fn parse_priority(text: &str) -> Result<i16, String> {
    let priority = text.parse().ok().filter(|&priority| priority >= -1);
    priority.ok_or_else(|| format!("{text:?} is not a whole number from -1 to 32767"))
}

fn parse_mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8).ok();
    mode.filter(|&mode| mode <= 0o7777)
        .ok_or_else(|| format!("{text:?} is not an octal mode like \"0750\" or \"1777\""))
}

/// Parses HOST:PORT or a socket's path. The path must be absolute, as a service has no useful working
/// directory.
fn parse_address(text: &str) -> Result<String, String> {
    let address = device::check_address(text)?;
    match text.contains(':') && !text.contains('/') {
        true => Ok(address),
        false => parse_path(text).map(|path| path.display().to_string()),
    }
}

fn parse_path(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    if text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
        return Err(format!(
            "{text:?} is not plain text; save the file as UTF-8"
        ));
    }
    let climbs = path.components().any(|part| part == Component::ParentDir);
    if !path.is_absolute() || climbs || path.parent().is_none() {
        return Err(format!(
            "{text:?} must be a full path below /, without \"..\""
        ));
    }
    Ok(path.components().collect())
}
