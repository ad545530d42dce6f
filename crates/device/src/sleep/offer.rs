//! Decides whether systemd offers hibernation while a swap device runs.
//!
//! A laptop with an empty battery hibernates if that is offered, and shuts down if not. So it is offered only
//! where it can work.

use std::path::Path;

use anyhow::Context;

use super::{ban, logind, power_files};
use crate::daemon::record::{Record, Usage};
use crate::daemon::registry::{ROOTS_DIRECTORY, RegistryEntry};
use crate::{client, disk_swap, launch};

/// The name of our drop-ins for systemd's units.
pub const DROP_IN: &str = "denseram.conf";

/// Why systemd does not offer hibernation beside a swap device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// Someone else turned the swap on, or the device is in a runtime directory that the units do not look in.
    NotOurs,
    /// Only the drop-in forbids hibernation, because the kernel has no `memfd_secret`.
    KernelCannotRefuse,
    /// An earlier release started the processes, and they forbid hibernation until they end.
    EarlierRelease,
    KernelCannotHibernate,
    NoUnits,
    NoDiskSwap,
    LogindIsUninformed,
}

/// The first obstacle for the swap device `name`. `None` if hibernation is offered.
pub fn obstacle(name: &str) -> anyhow::Result<Option<Obstacle>> {
    let record = client::load(&RegistryEntry::new(name)?)?;
    let uninformed = || logind::is_uninformed().then_some(Obstacle::LogindIsUninformed);
    Ok(reason_to_ban(&record).or_else(uninformed))
}

fn reason_to_ban(record: &Record) -> Option<Obstacle> {
    // systemd loads what a generator writes at once, so this file shows that the units are in force.
    let units = Path::new("/run/systemd/generator/systemd-hibernate.service.d").join(DROP_IN);
    let is_ours = matches!(record.usage, Usage::Swap { .. })
        && record.directory == Path::new(ROOTS_DIRECTORY);
    Some(match record.swap.can_pause {
        _ if !is_ours => Obstacle::NotOurs,
        None => Obstacle::EarlierRelease,
        _ if !power_files::are_copied() && !power_files::kernel_can_hibernate() => {
            Obstacle::KernelCannotHibernate
        }
        Some(false) => Obstacle::KernelCannotRefuse,
        _ if !units.exists() || !power_files::are_copied() => Obstacle::NoUnits,
        _ if disk_swap::other_swap().is_none() => Obstacle::NoDiskSwap,
        _ => return None,
    })
}

/// Has systemd offer or refuse hibernation, as suits the swap device `name` and the machine's other swap.
pub fn update(name: &str) -> anyhow::Result<()> {
    update_for(&client::load(&RegistryEntry::new(name)?)?)
}

pub(crate) fn update_for(record: &Record) -> anyhow::Result<()> {
    if reason_to_ban(record).is_some() {
        return ban::forbid(&record.name);
    }
    // logind then goes on refusing, which is safe, and `doctor` reports that.
    if let Err(error) = inform_logind() {
        launch::log(record, format_args!("{error:#}"));
    }
    ban::allow(&record.name)
}

/// Lets logind offer hibernation, if any swap device needs that. A new logind needs it anew.
pub fn update_logind() -> anyhow::Result<()> {
    match client::records().any(|record| reason_to_ban(&record).is_none()) {
        true => inform_logind(),
        false => Ok(()),
    }
}

fn inform_logind() -> anyhow::Result<()> {
    logind::inform().context("systemd will not offer hibernation")
}
