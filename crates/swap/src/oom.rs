//! Starts the kernel's OOM killer on behalf of a swap device.

use std::os::fd::BorrowedFd;

/// What this crate needs to know about the device that it protects. No method may allocate.
pub trait SwapDevice: Send + Sync {
    /// The device's name, for its log.
    fn name(&self) -> &str;

    /// False if the user has turned kills off, or if the kernel does not swap to the device yet.
    fn may_kill(&self) -> bool;

    /// `/proc/sysrq-trigger`, which was opened while the machine still had free memory.
    fn sysrq_trigger(&self) -> Option<BorrowedFd<'_>>;

    /// Adds one to the count of kills that `status` shows.
    fn count_kill(&self);
}

/// Starts the kernel's OOM killer. False if `device` is not allowed to. The call neither allocates nor
/// waits, because the kernel does the kill on a thread of its own.
pub(crate) fn start_killer(device: &dyn SwapDevice) -> bool {
    let Some(trigger) = device.sysrq_trigger().filter(|_| device.may_kill()) else {
        return false;
    };
    let _ = rustix::io::write(trigger, b"f");
    device.count_kill();
    true
}
