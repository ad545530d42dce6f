//! Controls the kernel's NBD driver over netlink. Constants have their names from `nbd-netlink.h` and
//! `nbd.h`.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, anyhow, bail};
use denseram_linux::block;
use denseram_linux::netlink::{Family, attribute, nested};
use rustix::io::Errno;

use crate::parameters::RouteParameters;

/// This path exists once the driver is loaded.
pub const IN_SYSFS: &str = "/sys/module/nbd";

pub const MISSING: &str =
    "the NBD driver is missing; it needs CONFIG_BLK_DEV_NBD, and then `modprobe nbd`";

const NBD_CMD_CONNECT: u8 = 1;
const NBD_CMD_DISCONNECT: u8 = 2;
const NBD_CMD_RECONFIGURE: u8 = 3;
const NBD_ATTR_INDEX: u16 = 1;
const NBD_ATTR_SIZE_BYTES: u16 = 2;
const NBD_ATTR_BLOCK_SIZE_BYTES: u16 = 3;
const NBD_ATTR_SERVER_FLAGS: u16 = 5;
const NBD_ATTR_CLIENT_FLAGS: u16 = 6;
const NBD_ATTR_SOCKETS: u16 = 7;
const NBD_ATTR_DEAD_CONN_TIMEOUT: u16 = 8;
const NBD_ATTR_BACKEND_IDENTIFIER: u16 = 10;
const NBD_SOCK_ITEM: u16 = 1;
const NBD_SOCK_FD: u16 = 1;
const NBD_CFLAG_DESTROY_ON_DISCONNECT: u64 = 1;
/// HAS_FLAGS, SEND_TRIM and SEND_WRITE_ZEROES. RAM has no cache to flush.
const SERVER_FLAGS: u64 = 1 | 1 << 5 | 1 << 6;
const MAX_NBD_DEVICES: u32 = 4096;
/// How long requests wait for a new socket before they fail. The wait is finite because before Linux 5.18, a
/// disconnect may have to wait until this time has run out.
const RECONNECT_SECONDS: u64 = 300;

/// The netlink attributes that pass `socket` to the driver. They include the device's identifier, because the
/// driver accepts a replacement socket only with the same identifier as the first.
fn socket_for(name: &str, socket: BorrowedFd) -> Vec<u8> {
    let socket = attribute(NBD_SOCK_FD, &socket.as_raw_fd().to_ne_bytes());
    let identifier = format!("denseram-{name}\0");
    let attributes = [
        nested(NBD_ATTR_SOCKETS, &nested(NBD_SOCK_ITEM, &socket)),
        attribute(NBD_ATTR_BACKEND_IDENTIFIER, identifier.as_bytes()),
    ];
    attributes.concat()
}

pub struct Driver(Family);

impl Driver {
    /// Opens the driver's netlink family. An error names the cause and the fix.
    pub fn open() -> anyhow::Result<Self> {
        Family::open(c"nbd")
            .map(Self)
            .map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => anyhow!(MISSING),
                _ => anyhow!(error).context("cannot reach the NBD driver"),
            })
    }

    /// Adds a device that is deleted when it is disconnected, and returns its index. Existing idle devices
    /// are not used: other programs expect `/dev/nbd0` to be free, and such a device would keep our settings
    /// afterwards.
    ///
    /// The device has one socket and no timeout, because only then does the driver wait for as long as a
    /// reply takes. With a timeout, a slow worker would lose its socket, and a resent write could land after
    /// a newer one. A second socket would bring the timeout back, since the driver then retries a late
    /// request on the other socket. Without a timeout, the driver never resends a request that a dead worker
    /// had read. The [journal](denseram_linux::journal) covers that case.
    pub fn connect(&self, socket: BorrowedFd, wanted: RouteParameters) -> anyhow::Result<u32> {
        let number = |kind, value: u64| attribute(kind, &value.to_ne_bytes());
        let settings = [
            number(NBD_ATTR_SIZE_BYTES, wanted.size),
            number(NBD_ATTR_BLOCK_SIZE_BYTES, wanted.sector_bytes.into()),
            number(NBD_ATTR_SERVER_FLAGS, SERVER_FLAGS),
            number(NBD_ATTR_CLIENT_FLAGS, NBD_CFLAG_DESTROY_ON_DISCONNECT),
            number(NBD_ATTR_DEAD_CONN_TIMEOUT, RECONNECT_SECONDS),
            socket_for(wanted.name, socket),
        ];
        for index in (0..MAX_NBD_DEVICES).filter(|&index| !sysfs_directory(index).exists()) {
            let message = [
                attribute(NBD_ATTR_INDEX, &index.to_ne_bytes()),
                settings.concat(),
            ];
            let Err(error) = self.0.request(NBD_CMD_CONNECT, &message.concat()) else {
                return Ok(index);
            };
            match Errno::from_io_error(&error) {
                // Another program has just taken the index, or its last device is still ending.
                Some(Errno::BUSY | Errno::EXIST | Errno::INVAL) => {}
                Some(Errno::PERM) => bail!(
                    "adding an NBD device needs root (CAP_SYS_ADMIN); use sudo, or --nbd SOCKET"
                ),
                _ => return Err(error).context("cannot add an NBD device"),
            }
        }
        bail!("the NBD driver takes no more devices; `dmesg` may say why")
    }

    /// Gives the driver `socket` as the replacement for a dead socket.
    pub fn reconnect(&self, index: u32, name: &str, socket: BorrowedFd) -> anyhow::Result<()> {
        let message = [
            attribute(NBD_ATTR_INDEX, &index.to_ne_bytes()),
            socket_for(name, socket),
        ];
        self.0
            .request(NBD_CMD_RECONFIGURE, &message.concat())
            .map(drop)
            .context("cannot give the NBD driver a new socket")
    }

    /// Disconnects the device, so that every request fails. The driver deletes it once nothing has it open.
    pub fn disconnect(&self, index: u32) -> io::Result<()> {
        let index = attribute(NBD_ATTR_INDEX, &index.to_ne_bytes());
        self.0.request(NBD_CMD_DISCONNECT, &index).map(drop)
    }
}

/// The device's directory in sysfs.
pub fn sysfs_directory(index: u32) -> PathBuf {
    block::by_name(format!("nbd{index}"))
}

/// A number that identifies the device's current connection, or `None` if the device is not connected.
///
/// The number is the inode number of the sysfs file `pid`. The driver creates that file for each connection,
/// and sysfs does not reuse inode numbers. The file's contents are unreliable: before Linux 5.16 they are
/// read from the task that connected, even after that task has ended.
pub fn connection(index: u32) -> io::Result<Option<u64>> {
    block::checked_sysfs_directory("/sys/block")?;
    match fs::metadata(sysfs_directory(index).join("pid")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => Ok(Some(file?.ino())),
    }
}
