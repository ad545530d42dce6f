//! The parts of `linux/ublk_cmd.h` that we use, with the header's own names.
#![allow(non_camel_case_types)]

use zerocopy::{FromBytes, Immutable, IntoBytes};

const fn ioc(direction: u32, number: u32, size: usize) -> u32 {
    direction << 30 | (size as u32) << 16 | (b'u' as u32) << 8 | number
}

const READ: u32 = 2;
const READ_WRITE: u32 = 3;
const CTRL: usize = size_of::<ublksrv_ctrl_cmd>();
const IO: usize = size_of::<ublksrv_io_cmd>();

pub const UBLK_U_CMD_GET_DEV_INFO: u32 = ioc(READ, 0x02, CTRL);
pub const UBLK_U_CMD_ADD_DEV: u32 = ioc(READ_WRITE, 0x04, CTRL);
pub const UBLK_U_CMD_DEL_DEV: u32 = ioc(READ_WRITE, 0x05, CTRL);
pub const UBLK_U_CMD_START_DEV: u32 = ioc(READ_WRITE, 0x06, CTRL);
pub const UBLK_U_CMD_STOP_DEV: u32 = ioc(READ_WRITE, 0x07, CTRL);
pub const UBLK_U_CMD_SET_PARAMS: u32 = ioc(READ_WRITE, 0x08, CTRL);
pub const UBLK_U_CMD_START_USER_RECOVERY: u32 = ioc(READ_WRITE, 0x10, CTRL);
pub const UBLK_U_CMD_END_USER_RECOVERY: u32 = ioc(READ_WRITE, 0x11, CTRL);
pub const UBLK_U_IO_FETCH_REQ: u32 = ioc(READ_WRITE, 0x20, IO);
pub const UBLK_U_IO_COMMIT_AND_FETCH_REQ: u32 = ioc(READ_WRITE, 0x21, IO);

pub const UBLK_F_URING_CMD_COMP_IN_TASK: u64 = 1 << 1;
pub const UBLK_F_USER_RECOVERY: u64 = 1 << 3;
pub const UBLK_F_USER_RECOVERY_REISSUE: u64 = 1 << 4;

pub const UBLK_S_DEV_DEAD: u16 = 0;
pub const UBLK_MAX_QUEUE_DEPTH: usize = 4096;

pub const UBLK_IO_OP_READ: u8 = 0;
pub const UBLK_IO_OP_WRITE: u8 = 1;
pub const UBLK_IO_OP_FLUSH: u8 = 2;
pub const UBLK_IO_OP_DISCARD: u8 = 3;
pub const UBLK_IO_OP_WRITE_ZEROES: u8 = 5;

pub const UBLK_PARAM_TYPE_BASIC: u32 = 1;
pub const UBLK_PARAM_TYPE_DISCARD: u32 = 1 << 1;

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct ublksrv_ctrl_cmd {
    pub dev_id: u32,
    pub queue_id: u16,
    pub len: u16,
    pub addr: u64,
    pub data: u64,
    pub dev_path_len: u16,
    pub pad: u16,
    pub reserved: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ublksrv_ctrl_dev_info {
    pub nr_hw_queues: u16,
    pub queue_depth: u16,
    pub state: u16,
    pub pad0: u16,
    pub max_io_buf_bytes: u32,
    pub dev_id: u32,
    pub ublksrv_pid: i32,
    pub pad1: u32,
    pub flags: u64,
    /// The driver stores this value for the server, and does not interpret it.
    pub ublksrv_flags: u64,
    pub owner_uid: u32,
    pub owner_gid: u32,
    pub reserved: [u64; 2],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct ublksrv_io_desc {
    /// The operation is the low byte.
    pub op_flags: u32,
    pub nr_sectors: u32,
    pub start_sector: u64,
    pub addr: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ublksrv_io_cmd {
    pub q_id: u16,
    pub tag: u16,
    pub result: i32,
    pub addr: u64,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ublk_param_basic {
    pub attrs: u32,
    pub logical_bs_shift: u8,
    pub physical_bs_shift: u8,
    pub io_opt_shift: u8,
    pub io_min_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub dev_sectors: u64,
    pub virt_boundary_mask: u64,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ublk_param_discard {
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub reserved0: u16,
}

/// Only the start of the kernel's structure: the basic and discard parameters, which `types` must name.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ublk_params {
    pub len: u32,
    pub types: u32,
    pub basic: ublk_param_basic,
    pub discard: ublk_param_discard,
    pub pad: u32,
}

const _: () = assert!(CTRL == 32 && IO == 16 && size_of::<ublksrv_io_desc>() == 24);
const _: () = assert!(size_of::<ublksrv_ctrl_dev_info>() == 64 && size_of::<ublk_params>() == 64);
