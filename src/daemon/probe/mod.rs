//! The free-slot probe. The kernel tells a swap device of freed slots only in whole clusters. A kprobe
//! on a function that it calls for each one marks the slot in a bitmap.
//!
//! A false mark loses data. So a probe marks nothing until it is armed, which is after a twin of it
//! has passed the [self-test](self_test) on the running kernel.

mod bitmap;
mod kernel;
mod program;
pub mod self_test;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context;
use rustix::param::page_size;

use self::bitmap::{ARMED, BITS, words_for};
pub use self::bitmap::{Bitmap, Ring};
use self::kernel::Identity;
pub use self::kernel::Kernel;
use self::program::Atomic;
use crate::sys::bpf;
use crate::sys::memory::KernelWords;

/// Fails, with the cause and the remedy, unless the kernel can be probed. It loads nothing.
pub fn check() -> anyhow::Result<()> {
    Kernel::examine().map(drop)
}

/// What keeps a probe attached, and what a worker reads it through.
pub struct Descriptors {
    pub array: OwnedFd,
    pub ring: OwnedFd,
    pub swept: OwnedFd,
    pub events: Vec<OwnedFd>,
}

/// The means to arm an attached probe.
pub struct Probe {
    pub kernel: Kernel,
    words: KernelWords,
    /// A thread of this name is turning our swap on.
    pub thread_name: String,
}

impl Probe {
    /// Attaches one for a device of `bytes`. It marks nothing yet.
    pub fn attach(kernel: Kernel, bytes: u64) -> anyhow::Result<(Self, Descriptors)> {
        Self::attach_for(kernel, bytes).context(
            "the kernel refused the probe; it needs CONFIG_KPROBE_EVENTS, CONFIG_BPF_EVENTS, and no \
             lockdown in confidentiality mode",
        )
    }

    fn attach_for(kernel: Kernel, bytes: u64) -> io::Result<(Self, Descriptors)> {
        let (words, slots) = (words_for(bytes), bytes / page_size() as u64);
        let (array, ring) = (bpf::word_array(BITS + words)?, bpf::ring()?);
        let attach = |atomic| {
            program::marking(&kernel, atomic, slots, array.as_fd(), ring.as_fd())
                .attach(kernel.hook.function())
        };
        let marking = attach(Atomic::Or).or_else(|error| match kernel.hook.is_serialised() {
            true => attach(Atomic::Add),
            false => Err(error),
        });
        let mut events = vec![marking?];
        let thread_name = String::from_iter(
            std::iter::repeat_with(fastrand::alphanumeric).take(program::NAME_BYTES),
        );
        if let Identity::Learned { function } = kernel.identity {
            events.push(program::learning(&thread_name, array.as_fd()).attach(function)?);
        }
        let probe = Self {
            kernel,
            words: KernelWords::map(array.as_fd(), 0, BITS + words, true)?,
            thread_name,
        };
        Ok((
            probe,
            Descriptors {
                swept: bpf::word_array(words)?,
                array,
                ring,
                events,
            },
        ))
    }

    /// Has it mark the slots of block device `device`, whenever that is swap. On a kernel that cannot
    /// [follow](Kernel::follows_device) a slot to its device, only [`as_arming_thread`] arms it.
    pub fn arm_for_any_swapon(&self, device: u64) {
        if self.kernel.follows_device() {
            let as_the_kernel_has_it = rustix::fs::major(device) << 20 | rustix::fs::minor(device);
            self.words[ARMED].store(as_the_kernel_has_it.into(), SeqCst);
        }
    }
}

impl Kernel {
    /// Whether a probe can tell a slot's device by itself. If not, it must see our own swapon.
    pub fn follows_device(&self) -> bool {
        matches!(self.identity, Identity::Followed { .. })
    }
}

/// Runs `swap_on` under the `thread_name` of a [`Probe`], by which the probe knows our swapon.
pub fn as_arming_thread(
    thread_name: &str,
    swap_on: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let usual_name = rustix::thread::name()?;
    rustix::thread::set_name(&CString::new(thread_name)?)?;
    let outcome = swap_on();
    rustix::thread::set_name(&usual_name)?;
    outcome
}
