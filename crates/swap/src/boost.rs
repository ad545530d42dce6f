//! Turns off the kernel's watermark boost before a fork, in case someone has turned it on again.
//!
//! A *boost* is a rise of the kernel's watermarks when memory fragments.
//! One boost can raise the min watermark by more than the whole ballast (32 MiB with 16 KiB pages). Only
//! swapping ends a boost, and nothing can be swapped out without a worker. While it lasts, the kernel refuses
//! the multi-page allocations that a fork or a new thread needs. Before Linux 6.3 it also blocks a real-time thread's
//! single pages.

use std::io;

use denseram_linux::sysctl::Sysctl;

use crate::watermarks::BOOST_FACTOR;

pub struct Boost {
    factor: Sysctl,
    /// Writing this sysctl makes the kernel recompute its watermarks, which ends a boost in progress.
    scale: Sysctl,
}

impl Boost {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            factor: Sysctl::open_to_change(BOOST_FACTOR)?,
            scale: Sysctl::open_to_change("watermark_scale_factor")?,
        })
    }

    /// Disables boosts, and ends any current one. It opens no file, so it works without free memory.
    pub fn turn_off(&self) {
        let Self { factor, scale } = self;
        let _ = factor.set(0).and_then(|()| scale.set(scale.get()?));
    }
}
