//! Sends commands to `/dev/ublk-control`, to add, start, recover, stop and delete ublk devices.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::abi::*;

/// With these flags, requests wait for a new server, and the driver resends those that the old one had taken.
const RECOVERY: u64 = UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE;
const BLOCK_SHIFT: u8 = 12;
/// The longest discard, in 512-byte sectors (64 MiB). The kernel splits longer ones, so that other requests
/// get a turn.
const DISCARD_SECTORS: u32 = 64 << 11;

pub struct Control {
    driver: OwnedFd,
    ring: IoUring<squeue::Entry128>,
}

impl Control {
    pub fn new(driver: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            driver,
            ring: IoUring::builder().build(2)?,
        })
    }

    /// Adds a device of `size` bytes, which exists until it is deleted. Returns its id.
    pub fn add(
        &mut self,
        size: u64,
        sector_bytes: u32,
        mut info: ublksrv_ctrl_dev_info,
    ) -> io::Result<u32> {
        // Without UBLK_F_URING_CMD_COMP_IN_TASK, Linux 6.4 may touch the request buffers during any system
        // call.
        (info.dev_id, info.flags) = (u32::MAX, RECOVERY | UBLK_F_URING_CMD_COMP_IN_TASK);
        self.run(UBLK_U_CMD_ADD_DEV, u32::MAX, info.as_mut_bytes())?;
        let mut params = ublk_params {
            len: size_of::<ublk_params>() as u32,
            types: UBLK_PARAM_TYPE_BASIC | UBLK_PARAM_TYPE_DISCARD,
            basic: ublk_param_basic {
                logical_bs_shift: sector_bytes.ilog2() as u8,
                physical_bs_shift: BLOCK_SHIFT,
                io_opt_shift: BLOCK_SHIFT,
                io_min_shift: BLOCK_SHIFT,
                max_sectors: info.max_io_buf_bytes >> 9,
                dev_sectors: size >> 9,
                ..Default::default()
            },
            discard: ublk_param_discard {
                discard_granularity: 1 << BLOCK_SHIFT,
                max_discard_sectors: DISCARD_SECTORS,
                max_write_zeroes_sectors: DISCARD_SECTORS,
                max_discard_segments: 1,
                ..Default::default()
            },
            pad: 0,
        };
        let set = match info.flags & RECOVERY {
            RECOVERY => self.run(UBLK_U_CMD_SET_PARAMS, info.dev_id, params.as_mut_bytes()),
            _ => Err(Errno::OPNOTSUPP.into()),
        };
        set.map(|()| info.dev_id)
            .inspect_err(|_| drop(self.run(UBLK_U_CMD_DEL_DEV, info.dev_id, &mut [])))
    }

    pub fn get_dev_info(&mut self, id: u32) -> io::Result<ublksrv_ctrl_dev_info> {
        let mut info = ublksrv_ctrl_dev_info::default();
        self.run(UBLK_U_CMD_GET_DEV_INFO, id, info.as_mut_bytes())
            .map(|()| info)
    }

    pub fn start_dev(&mut self, id: u32) -> io::Result<()> {
        self.run(UBLK_U_CMD_START_DEV, id, &mut [])
    }

    pub fn stop_dev(&mut self, id: u32) -> io::Result<()> {
        self.run(UBLK_U_CMD_STOP_DEV, id, &mut [])
    }

    pub fn start_user_recovery(&mut self, id: u32) -> io::Result<()> {
        self.run(UBLK_U_CMD_START_USER_RECOVERY, id, &mut [])
    }

    pub fn end_user_recovery(&mut self, id: u32) -> io::Result<()> {
        self.run(UBLK_U_CMD_END_USER_RECOVERY, id, &mut [])
    }

    /// Deletes a device. The driver then waits for the device's last user to close it. This method stops
    /// waiting after `timeout`, and counts that as success.
    pub fn del_dev(mut self, id: u32, timeout: Duration) -> io::Result<()> {
        // SAFETY: there is no buffer.
        unsafe { self.submit(UBLK_U_CMD_DEL_DEV, id, &mut []) }?;
        let limit = Timespec::from(timeout);
        match self
            .ring
            .submitter()
            .submit_with_args(1, &SubmitArgs::new().timespec(&limit))
        {
            Err(error) if !self.ring.submission().is_empty() => Err(error),
            _ => self.outcome().unwrap_or(Ok(())),
        }
    }

    fn run(&mut self, command: u32, id: u32, buffer: &mut [u8]) -> io::Result<()> {
        // SAFETY: this method returns only when the command has completed, or if the kernel never took it.
        unsafe { self.submit(command, id, buffer) }?;
        loop {
            match self.ring.submit_and_wait(1) {
                Err(error)
                    if error.kind() != io::ErrorKind::Interrupted
                        && !self.ring.submission().is_empty() =>
                {
                    // The command is still in the ring. Replace the ring, or a later call would submit this
                    // command after its buffer is gone.
                    self.ring = IoUring::builder().build(2).expect("a ring can be replaced");
                    return Err(error);
                }
                _ => {}
            }
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
        }
    }

    fn outcome(&mut self) -> Option<io::Result<()>> {
        Some(match self.ring.completion().next()?.result() {
            0.. => Ok(()),
            code => Err(io::Error::from_raw_os_error(-code)),
        })
    }

    /// # Safety
    ///
    /// `buffer` must live until the command has completed.
    unsafe fn submit(&mut self, command: u32, id: u32, buffer: &mut [u8]) -> io::Result<()> {
        let message = ublksrv_ctrl_cmd {
            dev_id: id,
            queue_id: u16::MAX,
            len: buffer.len() as u16,
            addr: if buffer.is_empty() {
                0
            } else {
                buffer.as_mut_ptr() as u64
            },
            data: std::process::id().into(),
            ..Default::default()
        };
        let mut bytes = [0; 80];
        bytes[..size_of_val(&message)].copy_from_slice(message.as_bytes());
        let entry = opcode::UringCmd80::new(Fd(self.driver.as_raw_fd()), command)
            .cmd(bytes)
            .build();
        // SAFETY: the caller keeps `buffer` alive until the command has completed.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)
    }
}
