//! Chooses a new device's route, and checks for `doctor` which routes work.

use anyhow::{Context, bail};
use denseram_block::{CreatedRoute, RouteParameters, fuse, nbd, nbd_device, ublk};
use denseram_store::PAGE;
use denseram_swap::scheduling::may_use_real_time;

use super::sysctls::LockedSysctls;
use super::{Attach, Spec, Usage};

pub fn wanted(spec: &Spec) -> RouteParameters<'_> {
    let is_swap = spec.is_swap();
    RouteParameters {
        name: &spec.name,
        size: spec.size,
        sector_bytes: spec.sector_bytes,
        limit: spec.limit,
        is_swap,
        has_real_time: is_swap && may_use_real_time(),
        real_time_margin: denseram_swap::watermarks::real_time_margin,
    }
}

/// Creates the route that `spec` asks for. With `Attach::Auto`, tries ublk, the NBD driver and FUSE in turn.
/// For swap, the caller passes `sysctls`.
///
/// Swap is allowed only on ublk or the NBD driver. A loop device and FUSE allocate memory without bound while
/// they serve a request, and would deadlock when memory runs out.
pub(super) fn create(spec: &Spec, sysctls: Option<&LockedSysctls>) -> anyhow::Result<CreatedRoute> {
    let wanted @ RouteParameters { is_swap, .. } = wanted(spec);
    let on_ublk = || {
        let mut created = ublk::create(wanted)?;
        if let Some(Err(why)) = sysctls.map(|sysctls| sysctls.prepare()) {
            created.warning = Some(unprepared(&why));
        }
        anyhow::Ok(created)
    };
    let on_nbd_device = || {
        nbd_device::create(wanted, |margin| {
            sysctls.map_or(Ok(()), |sysctls| sysctls.prepare_with_margin(margin))
        })
    };
    let through_a_driver = || {
        on_ublk().or_else(|why| {
            on_nbd_device().with_context(|| format!("{why:#}. Nor does the NBD driver work"))
        })
    };
    match (&spec.usage, spec.attach) {
        (Usage::Nbd(address), _) => nbd::create(address),
        (_, Attach::Fuse) if is_swap => {
            bail!(
                "swap on FUSE would deadlock; it needs ublk or the NBD driver, so leave out --attach fuse"
            )
        }
        (_, Attach::Ublk) => on_ublk(),
        (_, Attach::NbdDevice) => on_nbd_device(),
        (_, Attach::Fuse) => fuse::create(wanted),
        (_, Attach::Auto) if is_swap => {
            through_a_driver().context("swap needs ublk or the NBD driver")
        }
        (_, Attach::Auto) => through_a_driver().or_else(|why| {
            fuse::create(wanted).with_context(|| format!("{why:#}. Nor does FUSE work"))
        }),
    }
}

/// The warning for swap that continues although the kernel's settings could not be changed.
pub(super) fn unprepared(why: &anyhow::Error) -> String {
    format!("a program could be killed before swap is full: {why:#}")
}

/// Checks that ublk devices can be made, without loading a module. An error names the cause and the fix.
pub fn check_ublk() -> anyhow::Result<()> {
    ublk::open_driver().map(drop)
}

/// Like [`check_ublk`], for the kernel's NBD driver.
pub fn check_nbd_device() -> anyhow::Result<()> {
    nbd_device::check()
}

/// Like [`check_ublk`], for FUSE and loop devices.
pub fn check_fuse() -> anyhow::Result<()> {
    fuse::FuseMount::new(PAGE as u64).map(drop)
}
