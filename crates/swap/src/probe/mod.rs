//! The free-slot probe, which tells the store which swap slots the kernel has freed.
//!
//! The kernel discards freed swap only when a whole cluster of slots is free, so the store would keep many
//! dead pages. A BPF kprobe, on a function that the kernel calls for each freed slot, sets that slot's bit
//! in an array which the worker maps. Maintenance drops ("sweeps") the marked pages before it tries any
//! other way to free memory.
//!
//! A false mark would lose data, so there are three defences:
//!
//! - The kernel marks a slot before it reuses the slot, and a write clears the mark under the same lock
//!   under which the sweep tests it. So a mark that the sweep sees is newer than the data.
//! - A probe marks nothing until it is armed. It is armed only after an identical probe, whose marks no
//!   store reads, has passed the [self-test](self_test) on the running kernel.
//! - A swept page reads as an I/O error, never as zeros, until it is written or discarded.

mod bitmap;
mod kernel;
mod program;
pub mod self_test;

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Context;
use denseram_linux::bpf;
use denseram_linux::memory::KernelWords;
use rustix::param::page_size;

use self::bitmap::{ARMED, BITS, words_for};
pub use self::bitmap::{ProbeBitmap, Ring};
use self::kernel::AreaIdentity;
pub use self::kernel::Kernel;
use self::program::Atomic;

/// Checks that the kernel can be probed, without loading anything. An error names the cause and the fix.
pub fn check() -> anyhow::Result<()> {
    Kernel::examine().map(drop)
}

/// The descriptors that keep a probe attached, and through which a worker reads its marks.
pub struct Descriptors {
    pub array: OwnedFd,
    pub ring: OwnedFd,
    pub swept: OwnedFd,
    pub events: Vec<OwnedFd>,
}

/// A handle with which to arm an attached probe.
pub struct Probe {
    pub kernel: Kernel,
    words: KernelWords,
    /// A random thread name. The probe takes a swapon by a thread of this name to be ours.
    pub thread_name: String,
}

impl Probe {
    /// Attaches a probe for a device of `bytes`. The probe marks nothing until it is armed.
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
        if let AreaIdentity::Learned { function } = kernel.identity {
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

    /// Arms the probe to mark the slots of the block device numbered `device`, whoever turns it on as swap.
    /// This does nothing on a kernel where the probe cannot [follow](Kernel::follows_device) a slot to its
    /// device. There, only [`as_arming_thread`] arms the probe.
    pub fn arm_for_any_swapon(&self, device: u64) {
        if self.kernel.follows_device() {
            let kernel_device_number = rustix::fs::major(device) << 20 | rustix::fs::minor(device);
            self.words[ARMED].store(kernel_device_number.into(), SeqCst);
        }
    }
}

impl Kernel {
    /// True if the probe can find a slot's block device by itself. Otherwise it must witness our own
    /// swapon.
    pub fn follows_device(&self) -> bool {
        matches!(self.identity, AreaIdentity::Followed { .. })
    }
}

/// Runs `swap_on` with this thread renamed to a [`Probe`]'s `thread_name`, so that the probe recognises the
/// swapon as ours.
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
