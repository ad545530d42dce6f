//! Loads the configuration file and its drop-ins, and imports other tools' configurations.
//!
//! Every format is first read into `Section`s, which hold each value as text with its file and line. The
//! same code then validates any section into a [`DeviceConfig`], so imported settings obey the same rules as
//! our own.

mod device;
mod fstab;
mod host;
pub mod import;
mod section;
mod text;
mod toml_file;

use std::path::Path;

use anyhow::bail;
pub use device::{DeviceConfig, DeviceRole, Owner};
pub use fstab::from_fstab;
pub use host::Host;
use section::Section;
pub use text::{printable, shortened};

/// The configuration file that is read unless `--config` names another.
pub const DEFAULT_PATH: &str = "/etc/denseram.toml";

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
    device::validate_sections(&sections, host)
}

#[cfg(test)]
mod tests;
