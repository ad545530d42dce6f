//! The kernel's ublk interface, over io_uring.

mod abi;
mod control;
mod queue;

pub use abi::{
    UBLK_IO_OP_DISCARD, UBLK_IO_OP_FLUSH, UBLK_IO_OP_READ, UBLK_IO_OP_WRITE,
    UBLK_IO_OP_WRITE_ZEROES, UBLK_S_DEV_DEAD, ublksrv_ctrl_dev_info,
};
pub use control::Control;
pub use queue::{Io, UblkEvent, UblkQueue, claim_queue};
