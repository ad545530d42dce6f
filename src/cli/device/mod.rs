//! The verbs that create, change and remove a single device.

mod arguments;
mod create;
mod job;
mod set;
mod status;

use std::process::ExitCode;

use denseram_device as device;

use self::arguments::DeviceName;

#[derive(clap::Subcommand)]
pub enum DeviceVerb {
    /// Create a device, and print its path or NBD URI
    Create(Box<create::CreateArgs>),
    /// Remove a device and delete its data, unless it is in use
    ///
    /// A kept directory (created with --persist) is synced first. If the sync fails, the device is not
    /// removed.
    Remove {
        #[command(flatten)]
        device: DeviceName,
        /// Remove a kept directory even if its changes cannot be synced
        #[arg(long)]
        force: bool,
        /// Internal, for the keeper at shutdown: wait until the device is unmounted or its swap is off
        #[arg(long, hide = true, group = "later")]
        once_unused: bool,
        /// Internal, for the keeper: retry for as long as the device stays unmounted
        #[arg(long, hide = true, group = "later")]
        once_unmounted: bool,
        /// Act only if the device still has this shared memory ID
        #[arg(long, hide = true, requires = "later")]
        region: Option<i32>,
    },
    /// Write the changes in a kept directory (created with --persist) back to disk
    Sync(DeviceName),
    /// Show how much data a device holds, and how much RAM it uses
    Status(status::StatusArgs),
    /// Change a running device's size, limit, algorithm, write budget or sync interval
    Set(set::SetArgs),
    /// Compress a device's data as much as possible, now
    Compact(DeviceName),
    /// Check a device's tables, and read every page
    ///
    /// Nothing is changed, and the device stays in use. The exit status is 1 if the check finds a problem.
    Check(job::Check),
    /// Move data from RAM to the backing store
    Writeback(job::WriteBack),
    /// Switch a running device to this version of denseram
    Upgrade(DeviceName),
    /// Restart a device's processes after all of them were killed
    ///
    /// Every verb that changes a device does this first, and systemd does it automatically. A device whose
    /// processes are alive keeps running.
    Recover {
        #[command(flatten)]
        device: DeviceName,
        /// Internal, for the keeper and systemd: act only if the device still has this shared memory ID
        #[arg(long, hide = true)]
        region: Option<i32>,
        /// Internal: the step of recovery that runs in its own process
        #[arg(long, hide = true, conflicts_with = "region")]
        start_processes: bool,
    },
}

impl DeviceVerb {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Create(arguments) => create::run(*arguments),
            Self::Remove {
                device,
                once_unused: true,
                region,
                ..
            } => device::remove_once_unused(&device.name, region),
            Self::Remove {
                device,
                once_unmounted: true,
                region,
                ..
            } => device::remove_once_unmounted(&device.name, region),
            Self::Remove { device, force, .. } => device::remove(&device.name, force.into()),
            Self::Sync(DeviceName { name }) => device::sync(&name),
            Self::Status(arguments) => status::run(&arguments),
            Self::Set(arguments) => set::run(&arguments),
            Self::Compact(DeviceName { name }) => job::compact(&name),
            Self::Check(arguments) => job::check(&arguments),
            Self::Writeback(arguments) => job::write_back(&arguments),
            Self::Upgrade(DeviceName { name }) => device::upgrade(&name),
            Self::Recover {
                device,
                start_processes: true,
                ..
            } => device::revive(&device.name),
            Self::Recover { device, region, .. } => device::recover(&device.name, region),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
