//! Ending the kernel's watermark boost, should someone have turned it on again beside swap.
//!
//! A boost can raise the min watermark by more than all of the ballast, and only swapping ends it.
//! Real-time threads may ignore it for single pages, but a fork or a new thread needs larger blocks.

use std::io;

use crate::sys::sysctl::Sysctl;
use crate::sys::watermarks::BOOST_FACTOR;

pub struct Boost {
    factor: Sysctl,
    /// Writing it has the kernel work out its watermarks anew, which ends a boost that has begun.
    scale: Sysctl,
}

impl Boost {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            factor: Sysctl::open_to_change(BOOST_FACTOR)?,
            scale: Sysctl::open_to_change("watermark_scale_factor")?,
        })
    }

    /// It opens no file, so it works without free memory.
    pub fn turn_off(&self) {
        let Self { factor, scale } = self;
        let _ = factor.set(0).and_then(|()| scale.set(scale.get()?));
    }
}
