//! Moves a machine from its old tools to denseram, and back.
//!
//! One symbolic link, the *mark*, decides which set-up a boot starts. No old tool is disabled or deleted.
//! Instead each gets a *gate* that keeps it from starting while the mark exists, and denseram's services get the
//! opposite gate. All files can therefore be written at leisure, and making or deleting the mark is the one step
//! that counts.
//!
//! Paths are absolute, as the machine sees them. Only [`disk::Disk`] knows that tests keep them under another root.

mod change;
mod describe;
mod disk;
mod gates;
mod packaged;
mod plan;
mod record;
pub mod room;
mod steps;
mod system;
#[cfg(test)]
mod tests;

pub use self::describe::{describe_plan, describe_undo};
pub use self::disk::Disk;
pub use self::plan::Plan;
pub use self::record::Record;
pub use self::steps::{Outcome, Switch};
pub use self::system::{Systemd, check_machine};
