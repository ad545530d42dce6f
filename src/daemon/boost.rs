//! Keeping the kernel's watermark boost off while there is swap.
//!
//! When memory fragments, a boost raises the min watermark by whole page blocks, until swapping has
//! freed that much. That can be more than swap leaves to programs, so one would be killed. It can
//! also be more than the ballast, so a keeper could never fork.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::sys::sysctl::Sysctl;

const FACTOR: &str = "watermark_boost_factor";
const FORMAT: u32 = 1;

/// The setting that was replaced. All devices share it, in a file named after the setting.
#[derive(Serialize, Deserialize)]
struct Replaced {
    format: u32,
    value: u64,
}

pub struct Boost {
    factor: Sysctl,
    /// Writing it has the kernel work out its watermarks anew, which ends a boost that has begun.
    scale: Sysctl,
}

impl Boost {
    /// Turns it off, and notes the old setting in the runtime `directory`.
    pub fn turn_off(directory: &Path) -> io::Result<Self> {
        let boost = Self {
            factor: Sysctl::open_to_change(FACTOR)?,
            scale: Sysctl::open_to_change("watermark_scale_factor")?,
        };
        if let value @ 1.. = boost.factor.get()? {
            let format = FORMAT;
            // Without the note it only stays off for longer.
            let _ = fs::write(
                directory.join(FACTOR),
                serde_json::to_vec(&Replaced { format, value })?,
            );
        }
        boost.keep_off();
        Ok(boost)
    }

    /// Turns it off again, if someone has turned it on. It opens no file.
    pub fn keep_off(&self) {
        if let Ok(1..) = self.factor.get() {
            let _ = self
                .factor
                .set(0)
                .and_then(|()| self.scale.set(self.scale.get()?));
        }
    }

    /// For when the last swap device of `directory` is gone.
    pub fn restore(directory: &Path) -> io::Result<()> {
        let path = directory.join(FACTOR);
        if let Replaced {
            format: FORMAT,
            value,
        } = serde_json::from_slice(&fs::read(&path)?)?
        {
            fs::remove_file(path)?;
            Sysctl::open_to_change(FACTOR)?.set(value)?;
        }
        Ok(())
    }
}
