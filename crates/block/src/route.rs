//! The routes as plain data, in the form that is saved in the device record.
//!
//! The names of the variants and fields here are part of that stored format.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::nbd_device::geometry::NbdGeometry;
use crate::ublk::geometry::UblkGeometry;

/// A device's route: the way by which requests reach its store.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Ublk(UblkDevice),
    Fuse(LoopDevice),
    Nbd(ExportAddress),
    NbdDevice(NbdDevice),
}

impl Route {
    /// The path of an NBD export's Unix socket. `None` for a TCP export, and for every other route.
    pub fn socket_path(&self) -> Option<&Path> {
        match self {
            Self::Nbd(address) => address.0.as_deref(),
            _ => None,
        }
    }

    /// True if requests wait, instead of failing, after all of the device's processes have died.
    pub fn outlasts_processes(&self) -> bool {
        matches!(self, Self::Ublk(_) | Self::NbdDevice(_))
    }
}

/// Our device in the kernel's ublk driver.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct UblkDevice {
    pub(crate) id: u32,
    /// A random number that the driver keeps in `ublksrv_flags`. Tells this device from a later one with the
    /// same id.
    pub(crate) token: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) geometry: Option<UblkGeometry>,
}

/// Identifies our loop device by the name of its backing file (the label), which is unique to this device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoopDevice(pub(crate) String);

/// The path of the export's Unix socket, or `None` for TCP.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportAddress(pub(crate) Option<PathBuf>);

/// Our device in the kernel's NBD driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NbdDevice {
    pub(crate) index: u32,
    /// From `nbd_device::driver::connection`. Tells this device from a later one with the same index.
    pub(crate) connection: u64,
    pub(crate) geometry: NbdGeometry,
    /// The System V id of the journal.
    pub(crate) journal: i32,
    pub(crate) journal_format: u32,
}
