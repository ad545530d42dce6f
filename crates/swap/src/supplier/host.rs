//! What the supplier needs from the device that it serves.

/// The figures that the supplier exchanges with the device's other processes. No method may allocate.
pub trait SupplierHost: Send + Sync {
    /// The bytes of ballast that the next worker will need.
    fn ballast_bytes(&self) -> u64;

    /// Publishes how much RAM the supplier holds, after the ballast has changed.
    fn report_memory(&self);

    /// The process id of the latest worker, which may have ended.
    fn worker_pid(&self) -> u64;
}
