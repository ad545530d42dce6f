//! Keeping the kernel's watermark boost off while swap has no worker.
//!
//! A boost can raise the min watermark by more than all of the ballast, and only swapping ends it.
//! Real-time threads may ignore it for single pages, but a fork or a new thread needs larger blocks.

use std::cell::Cell;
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

    pub fn suspend(&self) -> Suspension<'_> {
        let suspension = Suspension {
            boost: self,
            factor: Cell::new(None),
        };
        suspension.renew();
        suspension
    }
}

/// Puts the setting back when it is dropped.
pub struct Suspension<'a> {
    boost: &'a Boost,
    factor: Cell<Option<u64>>,
}

impl Suspension<'_> {
    /// Another device's keeper may have put the setting back meanwhile.
    pub fn renew(&self) {
        let Boost { factor, scale } = self.boost;
        if let Ok(old @ 1..) = factor.get() {
            self.factor.set(Some(old));
            let _ = factor.set(0).and_then(|()| scale.set(scale.get()?));
        }
    }
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        let _ = self.factor.get().map(|old| self.boost.factor.set(old));
    }
}
