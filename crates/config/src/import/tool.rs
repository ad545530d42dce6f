//! Lists the tools that can be imported, with the paths of their files and how they start at boot.

use std::fmt;
use std::path::{self, Path, PathBuf};

use super::layers::{self, Layers};

/// The directory of the administrator's udev rules, relative to the root.
pub const UDEV_RULES: &str = "etc/udev/rules.d";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Tool {
    // rpi-swap configures zram-generator, so it must be imported first.
    RpiSwap,
    ZramGenerator,
    #[value(alias = "zramswap")]
    ZramTools,
    Armbian,
    #[value(alias = "ztab")]
    ZramConfig,
    PopZram,
    SystemdSwap,
    ZramInit,
    Udev,
    Log2ram,
    Folder2ram,
    #[value(alias = "asd")]
    AnythingSyncDaemon,
    DphysSwapfile,
}

/// How a tool is started at boot.
pub enum Starter {
    Service(&'static str),
    Generator(&'static str),
    /// An OpenRC service.
    InitScript(&'static str),
    /// The tool runs whenever its file exists, as udev rules do.
    File,
}

impl Tool {
    /// The files that show that the tool is installed, relative to the root. The tool reads only the first.
    /// Empty for udev, whose rules have no fixed name.
    pub(super) fn files(self) -> &'static [&'static str] {
        match self {
            Self::RpiSwap => &["etc/rpi/swap.conf"],
            Self::ZramGenerator => &["etc/systemd/zram-generator.conf"],
            Self::ZramTools => &["etc/default/zramswap"],
            Self::Armbian => &["etc/default/armbian-zram-config"],
            Self::ZramConfig => &["etc/ztab"],
            Self::PopZram => &["etc/pop-zram", "etc/default/pop-zram"],
            Self::SystemdSwap => &["etc/systemd/swap.conf"],
            Self::ZramInit => &["etc/conf.d/zram-init"],
            Self::Folder2ram => &["etc/folder2ram/folder2ram.conf"],
            Self::AnythingSyncDaemon => &["etc/asd.conf"],
            Self::Udev => &[],
            Self::Log2ram => &["etc/log2ram.conf"],
            Self::DphysSwapfile => &["etc/dphys-swapfile"],
        }
    }

    /// The root directory of the system that holds `file`. `None` unless `file` is one of [`Self::files`].
    pub(super) fn root_of(self, file: &Path) -> Option<PathBuf> {
        let full = path::absolute(file).ok()?;
        let tail = self.files().iter().find(|tail| full.ends_with(tail))?;
        full.ancestors()
            .nth(tail.split('/').count())
            .map(PathBuf::from)
    }

    /// A part of the file name that identifies this tool. `None` if the file name is not distinctive.
    pub(super) fn mark(self) -> Option<&'static str> {
        Some(match self {
            Self::ZramGenerator => "zram-generator",
            Self::ZramTools => "zramswap",
            Self::Armbian => "armbian-zram",
            Self::ZramConfig => "ztab",
            Self::PopZram => "pop-zram",
            Self::ZramInit => "zram-init",
            Self::Log2ram => "log2ram",
            Self::Folder2ram => "folder2ram",
            Self::AnythingSyncDaemon => "asd.conf",
            Self::DphysSwapfile => "dphys-swapfile",
            Self::RpiSwap | Self::SystemdSwap | Self::Udev => return None,
        })
    }

    /// Where the tool looks for drop-ins. `None` if it has none.
    pub(super) fn layers(self) -> Option<&'static Layers> {
        match self {
            Self::RpiSwap => Some(&layers::RPI_SWAP),
            Self::ZramGenerator => Some(&layers::GENERATOR),
            Self::SystemdSwap => Some(&layers::SYSTEMD_SWAP),
            _ => None,
        }
    }

    /// The other units that may be enabled beside the tool's service. `asd-resync` is left alone: it must go on
    /// syncing until the reboot, and does nothing afterwards.
    pub(super) fn companion_units(self) -> &'static [&'static str] {
        match self {
            Self::Log2ram => &["log2ram-daily.timer"],
            Self::Folder2ram => &["folder2ram_shutdown"],
            _ => &[],
        }
    }

    pub(super) fn starter(self) -> Starter {
        match self {
            Self::RpiSwap => Starter::Generator("rpi-swap-generator"),
            Self::ZramGenerator => Starter::Generator("zram-generator"),
            Self::ZramTools => Starter::Service("zramswap"),
            Self::Armbian => Starter::Service("armbian-zram-config"),
            Self::ZramConfig => Starter::Service("zram-config"),
            Self::PopZram => Starter::Service("pop-default-settings-zram"),
            Self::SystemdSwap => Starter::Service("systemd-swap"),
            Self::ZramInit => Starter::InitScript("zram-init"),
            Self::Folder2ram => Starter::Service("folder2ram_startup"),
            Self::AnythingSyncDaemon => Starter::Service("asd"),
            Self::Udev => Starter::File,
            Self::Log2ram => Starter::Service("log2ram"),
            Self::DphysSwapfile => Starter::Service("dphys-swapfile"),
        }
    }
}

/// The name that `--from` takes.
impl fmt::Display for Tool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self);
        formatter.write_str(value.as_ref().map_or("", |value| value.get_name()))
    }
}
