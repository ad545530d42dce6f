//! What every target of a comparison offers once it is set up.

use std::path::Path;

use anyhow::Result;

/// A target that is ready to be measured. Dropping it also takes it down.
pub trait Prepared {
    fn directory(&self) -> &Path;
    /// Describes the device that was created for the run. `None` if an existing directory is used.
    fn description(&self) -> Option<String>;
    fn memory_bytes(&self) -> Result<u64>;
    /// Removes whatever was created. It is safe to call more than once.
    fn take_down(&mut self) -> Result<()>;
}
