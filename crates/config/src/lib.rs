//! Loads the configuration file and its drop-ins, and imports other tools' configurations.
//!
//! Every format is first read into [`Section`]s, which hold each value as text with its file and line. The
//! same code then validates any section into a [`DeviceConfig`], so imported settings obey the same rules as
//! our own.

mod device;
mod fstab;
pub mod import;
mod section;
mod text;
mod toml_file;

use std::path::Path;

use anyhow::bail;
pub use device::{DeviceConfig, DeviceRole, Owner};
pub use fstab::from_fstab;
use section::Section;
pub use text::{printable, shortened};

/// The configuration file that is read unless `--config` names another.
pub const DEFAULT_PATH: &str = "/etc/denseram.toml";
const MAX_DEVICES: usize = 256;

/// The facts about a machine that device sizes depend on.
#[derive(Clone, Copy)]
pub struct Host {
    /// The machine's RAM, in bytes.
    pub ram: u64,
    /// Returns true if the BPF probe that reports freed swap slots is available. It is a function so that the
    /// check runs only when a swap device needs its default size.
    pub has_probe: fn() -> bool,
}

/// Reads `path` and its drop-ins. If neither exists, the default path yields one swap device, and any other
/// path is an error.
pub fn load(path: &Path, host: Host) -> anyhow::Result<Vec<DeviceConfig>> {
    let mut files = text::drop_ins(&[path.with_extension("d")], "toml")?;
    if text::is_present(path) {
        files.insert(0, path.into());
    }
    let mut sections = Vec::new();
    if files.is_empty() {
        if path != Path::new(DEFAULT_PATH) {
            bail!("{} does not exist", path.display());
        }
        sections.push(Section::new("swap", text::FileLocation::whole(path)));
    }
    for file in files {
        toml_file::read_into(&mut sections, &text::Text::read(&file)?)?;
    }
    check(&sections, host)
}

/// Validates each section, and checks that no two devices use the same path.
fn check(sections: &[Section], host: Host) -> anyhow::Result<Vec<DeviceConfig>> {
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

#[cfg(test)]
mod tests;
