//! Lets the machine sleep beside our devices.
//!
//! A hibernation with our swap on would hang: to make room for the image, the kernel swaps pages out after it has
//! frozen our worker. So the keeper makes the kernel refuse to hibernate, and lifts that only while swap is
//! [paused](pause). Safety rests on this alone. The other modules decide whether systemd [offers](offer)
//! hibernation.

pub mod ban;
mod logind;
pub mod offer;
pub mod pause;
pub(crate) mod power_files;
