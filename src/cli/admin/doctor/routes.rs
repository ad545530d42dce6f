//! Checks which route (ublk, NBD or FUSE) a new device would use, and reports the route's drawbacks.

use std::path::Path;
use std::process::Command;

use denseram_device as device;
use denseram_linux::{machine, programs};

use super::finding::{Finding, Grade};

/// Which kernel features are available. Each error says how to get the missing feature.
pub struct KernelSupport {
    io_uring: anyhow::Result<()>,
    ublk: anyhow::Result<()>,
    nbd_device: anyhow::Result<()>,
    fuse: anyhow::Result<()>,
    probe: anyhow::Result<()>,
    has_real_time: bool,
}

impl KernelSupport {
    pub fn of_this_machine() -> Self {
        let ublk = device::check_io_uring().and(or_loadable(device::check_ublk(), &["ublk_drv"]));
        Self {
            io_uring: device::check_io_uring(),
            ublk: ublk.and_then(|()| match machine::kernel_version() >= (6, 4) {
                true => Ok(()),
                false => Err(anyhow::anyhow!("ublk needs Linux 6.4 or later")),
            }),
            nbd_device: or_loadable(device::check_nbd_device(), &["nbd"]),
            fuse: or_loadable(device::check_fuse(), &["fuse", "loop"]),
            probe: device::check_probe(),
            has_real_time: denseram_swap::scheduling::may_use_real_time(),
        }
    }

    /// One finding for each route and feature. Having no route is a failure only if a configured device needs
    /// one, and otherwise a warning.
    pub fn findings(self, wants_swap: bool, wants_disks: bool) -> Vec<Finding> {
        let none = |is_wanted| {
            if is_wanted {
                Grade::Failure
            } else {
                Grade::Warning
            }
        };
        let (ublk, nbd_device) = (self.ublk.is_ok(), self.nbd_device.is_ok());
        let swap = |grade, text| Finding::new("swap route", grade, text);
        let swap = match (ublk, nbd_device, self.has_real_time) {
            (true, ..) => swap(Grade::Good, "ublk"),
            (_, true, true) => swap(
                Grade::Good,
                "nbd-device: slower than ublk, since each page passes through a socket",
            ),
            (_, true, false) => swap(
                none(wants_swap),
                "none: the NBD driver needs real-time scheduling, which is refused",
            )
            .remedy(
                "Grant CAP_SYS_NICE, or with CONFIG_RT_GROUP_SCHED boot with cgroup_disable=cpu.",
            ),
            _ => swap(none(wants_swap), "none: swap needs ublk or the NBD driver"),
        };
        let disk = |grade, text| Finding::new("disk route", grade, text);
        let disk = match (ublk, nbd_device, self.fuse.is_ok()) {
            (true, ..) => disk(Grade::Good, "ublk"),
            (_, true, _) => disk(Grade::Good, "nbd-device: slower than ublk"),
            (.., true) => disk(
                Grade::Good,
                "fuse: the slowest, since each request goes through loop and FUSE",
            ),
            _ => disk(
                none(wants_disks),
                "none: a disk needs ublk, the NBD driver or FUSE",
            ),
        };
        // A missing feature gets no warning if another route can replace it.
        let unless = |made_up_for| {
            if made_up_for {
                Grade::Good
            } else {
                Grade::Warning
            }
        };
        vec![
            swap,
            disk,
            Finding::of("io_uring", self.io_uring, "ublk", unless(nbd_device)),
            Finding::of(
                "ublk",
                self.ublk,
                "the fastest swap and disks",
                unless(nbd_device),
            ),
            Finding::of(
                "NBD driver",
                self.nbd_device,
                "swap and disks without ublk",
                unless(ublk),
            ),
            Finding::of(
                "FUSE",
                self.fuse,
                "disks without either driver",
                unless(ublk || nbd_device),
            ),
            Finding::of(
                "free-slot probe",
                self.probe,
                "freeing swap promptly",
                Grade::Warning,
            ),
        ]
    }
}

/// Turns a failed `check` into success if modprobe could load one of `modules`. Creating a device loads the
/// modules, so they need not be loaded yet.
fn or_loadable(check: anyhow::Result<()>, modules: &[&str]) -> anyhow::Result<()> {
    let is_loadable = |module: &&str| {
        // Both kmod's modprobe and busybox's take `-D`, which prints the files that they would load.
        let listed = programs::find("modprobe")
            .map(|modprobe| Command::new(modprobe).args(["-D", module]).output());
        let has_file = matches!(listed, Some(Ok(output)) if output.stdout.starts_with(b"insmod"));
        has_file && !Path::new("/sys/module").join(module).exists()
    };
    check.or_else(|error| {
        if modules.iter().any(is_loadable) {
            Ok(())
        } else {
            Err(error)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_is_the_one_that_create_takes() {
        let routes = |[ublk, nbd_device, has_real_time]: [bool; 3]| {
            let check = |works: bool| {
                if works {
                    Ok(())
                } else {
                    Err(anyhow::anyhow!("missing"))
                }
            };
            let offer = KernelSupport {
                io_uring: Ok(()),
                ublk: check(ublk),
                nbd_device: check(nbd_device),
                fuse: Ok(()),
                probe: Ok(()),
                has_real_time,
            };
            let findings = offer.findings(true, true);
            let route = |finding: &Finding| finding.text.split(':').next().unwrap().to_string();
            (
                format!("{} {}", route(&findings[0]), route(&findings[1])),
                findings[0].grade,
            )
        };
        assert_eq!(
            routes([true, true, false]),
            ("ublk ublk".into(), Grade::Good)
        );
        assert_eq!(
            routes([false, true, true]),
            ("nbd-device nbd-device".into(), Grade::Good)
        );
        assert_eq!(
            routes([false, true, false]),
            ("none nbd-device".into(), Grade::Failure)
        );
        assert_eq!(
            routes([false, false, true]),
            ("none fuse".into(), Grade::Failure)
        );
    }
}
