//! The configuration file and its drop-ins, and zram's files turned into one.
//!
//! Every format is first read into [`Section`]s of text that remember their lines. One check then
//! turns a section into a [`Device`], so an imported file obeys the same rules as our own.

mod device;
mod fstab;
pub mod import;
mod section;
mod text;
mod toml_file;

use std::path::Path;

use anyhow::bail;

pub use device::{Device, Owner, Role};
pub use fstab::from_fstab;
use section::Section;
pub use text::{printable, shortened};

/// The main file, unless another is named.
pub const DEFAULT_PATH: &str = "/etc/denseram.toml";
const MAX_DEVICES: usize = 256;

/// The facts about a machine that sizes depend on.
#[derive(Clone, Copy)]
pub struct Host {
    /// Its RAM in bytes.
    pub ram: u64,
    /// Whether swap devices hear of every freed slot. Asked only when the answer matters.
    pub has_probe: fn() -> bool,
}

/// Reads `path` and the drop-ins beside it. With neither, the default path yields one swap device.
pub fn load(path: &Path, host: Host) -> anyhow::Result<Vec<Device>> {
    let mut files = text::drop_ins(&[path.with_extension("d")], "toml")?;
    if text::is_present(path) {
        files.insert(0, path.into());
    }
    let mut sections = Vec::new();
    if files.is_empty() {
        if path != Path::new(DEFAULT_PATH) {
            bail!("{} does not exist", path.display());
        }
        sections.push(Section::new("swap", text::Place::whole(path)));
    }
    for file in files {
        toml_file::read_into(&mut sections, &text::Text::read(&file)?)?;
    }
    check(&sections, host)
}

/// Checks each section, and then what only shows between sections.
fn check(sections: &[Section], host: Host) -> anyhow::Result<Vec<Device>> {
    let mut devices: Vec<Device> = Vec::new();
    for section in sections {
        let device = Device::from_section(section, host)?;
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
