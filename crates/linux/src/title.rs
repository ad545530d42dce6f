//! Sets what `ps` and `pkill` see of this process: its name and its command line.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use crate::process::stat_field;

/// The index of `arg_start`, the command line's address, among the fields of `/proc/self/stat` that follow
/// the process name. `arg_end` is the next field.
const ARG_START: usize = 45;

/// This process's command line, with a NUL after each argument.
pub fn command_line() -> io::Result<Vec<u8>> {
    fs::read("/proc/self/cmdline")
}

/// Sets the name and the command line. `command_line` is cut or padded to the length of the original command
/// line. No other thread may be reading the process's arguments.
pub fn set(name: &CStr, command_line: &[u8]) -> io::Result<()> {
    rustix::thread::set_name(name)?;
    let address = |index| stat_field("self", index).ok_or(io::ErrorKind::InvalidData);
    let (start, end) = (address(ARG_START)?, address(ARG_START + 1)?);
    let mut bytes = command_line.to_vec();
    bytes.resize(end.saturating_sub(start + 1) as usize, 0);
    let memory = File::options().write(true).open("/proc/self/mem")?;
    memory.write_all_at(&bytes, start)
}
