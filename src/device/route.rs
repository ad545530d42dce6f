//! The one place that chooses among the routes, and what `doctor` asks about them.

use anyhow::{Context, bail};

use super::{Attach, Spec, Usage};
use crate::daemon::SERVING;
use crate::serve::{Created, Wanted, fuse, nbd, nbd_device, ublk};
use crate::store::PAGE;
use crate::sys::process;

pub fn wanted(spec: &Spec) -> Wanted<'_> {
    let is_swap = matches!(spec.usage, Usage::Swap { .. });
    Wanted {
        name: &spec.name,
        size: spec.size,
        sector_bytes: spec.sector_bytes,
        limit: spec.limit,
        is_swap,
        has_real_time: is_swap && may_use_real_time(),
    }
}

pub fn create(spec: &Spec) -> anyhow::Result<Created> {
    let wanted @ Wanted { is_swap, .. } = wanted(spec);
    let through_a_driver = || {
        ublk::create(wanted).or_else(|why| {
            nbd_device::create(wanted)
                .with_context(|| format!("{why:#}. Nor does the NBD driver work"))
        })
    };
    match (&spec.usage, spec.attach) {
        (Usage::Nbd(address), _) => nbd::create(address),
        (_, Attach::Fuse) if is_swap => {
            bail!(
                "swap on FUSE would deadlock; it needs ublk or the NBD driver, so leave out --attach fuse"
            )
        }
        (_, Attach::Ublk) => ublk::create(wanted),
        (_, Attach::NbdDevice) => nbd_device::create(wanted),
        (_, Attach::Fuse) => fuse::create(wanted),
        (_, Attach::Auto) if is_swap => {
            through_a_driver().context("swap needs ublk or the NBD driver")
        }
        (_, Attach::Auto) => through_a_driver().or_else(|why| {
            fuse::create(wanted).with_context(|| format!("{why:#}. Nor does FUSE work"))
        }),
    }
}

pub fn may_use_real_time() -> bool {
    let thread = rustix::thread::gettid();
    process::set_policy(thread, SERVING) && process::set_policy(thread, 0)
}

/// Fails, with the cause and the remedy, unless ublk devices can be made. It loads no module.
pub fn check_ublk() -> anyhow::Result<()> {
    ublk::open_driver().map(drop)
}

/// The same for the kernel's NBD devices.
pub fn check_nbd_device() -> anyhow::Result<()> {
    nbd_device::check()
}

/// The same for FUSE and loop devices.
pub fn check_fuse() -> anyhow::Result<()> {
    fuse::Mount::new(PAGE as u64).map(drop)
}
