//! The arguments that choose a configuration file, and devices within that file.

use std::path::PathBuf;

use anyhow::bail;
use denseram_config::{self as config, DeviceConfig, Host};
use denseram_device as device;
use denseram_size as size;

use crate::cli::output::print_message;

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The configuration file. Drop-ins for NAME.toml are read from the directory NAME.d
    #[arg(long, value_name = "FILE", env = "DENSERAM_CONFIG", default_value = config::DEFAULT_PATH)]
    config: PathBuf,
}

impl ConfigFile {
    pub fn load(&self) -> anyhow::Result<Vec<DeviceConfig>> {
        config::load(&self.config, this_host())
    }
}

pub fn this_host() -> Host {
    Host {
        ram: size::total_ram(),
        has_probe: || device::check_probe().is_ok(),
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum DeviceKind {
    Swap,
    /// Mounts and NBD exports
    Mounts,
}

impl DeviceKind {
    pub fn of(device: &DeviceConfig) -> Self {
        if device.is_swap() {
            Self::Swap
        } else {
            Self::Mounts
        }
    }
}

#[derive(clap::Args)]
pub struct Selection {
    /// A device in the configuration [default: all]
    #[arg(value_parser = device::parse_name)]
    name: Option<String>,
    /// Only devices of this kind
    #[arg(long, value_name = "KIND", conflicts_with = "name")]
    only: Option<DeviceKind>,
    #[command(flatten)]
    file: ConfigFile,
}

impl Selection {
    pub fn is_named(&self) -> bool {
        self.name.is_some()
    }

    /// The selected devices in start order: swap first, then the others by path, so that a mount comes before
    /// the mounts and sockets inside it.
    pub fn devices(&self) -> anyhow::Result<Vec<DeviceConfig>> {
        let mut devices = self.file.load()?;
        let file = self.file.config.display();
        if let Some(name) = &self.name {
            let names = Vec::from_iter(devices.iter().map(|device| device.name.as_str()));
            if !names.contains(&name.as_str()) {
                bail!(
                    "{file} has no device {name} (it has: {}); for a device outside the \
                     configuration, use `denseram create` and `denseram remove`",
                    if names.is_empty() {
                        "none".into()
                    } else {
                        names.join(", ")
                    }
                );
            }
            devices.retain(|device| device.name == *name);
        } else if devices.is_empty() {
            print_message(format!(
                "{file} has no devices; for swap, add the line [device.swap]"
            ));
        }
        devices.retain(|device| self.only.is_none_or(|kind| kind == DeviceKind::of(device)));
        devices.sort_by_key(|device| (!device.is_swap(), device.access_path().map(PathBuf::from)));
        Ok(devices)
    }
}
