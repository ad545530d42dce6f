//! What happens when a write finds no room.
//!
//! The write waits, on the slow lane, for as long as maintenance is winning memory. If it is
//! refused in the end, a swap device must also start the OOM killer: the kernel takes a failed
//! swap-out as a reason to try again, for ever.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Device, SERVING, SUPPORTING};
use crate::daemon::board::Note;
use crate::daemon::log;
use crate::serve::Host;
use crate::sys::bell::Bell;
use crate::sys::{Unpoisoned, process};

/// Waits are counted in rounds, not by the clock, so that a suspend uses none of them up.
const ROUND: Duration = Duration::from_millis(1);
/// A reserve that stays empty this long is treated like a full store.
const ROUNDS_FOR_STOCK: u32 = 200;
/// If maintenance cannot help, a write waits this long for the reserve.
const ROUNDS_OF_A_LONG_WAIT: u32 = 1000;
/// A write gives up after this long without a sign of life from maintenance.
const ROUNDS_FOR_MAINTENANCE: u32 = 10_000;
/// Writes that have waited this long in all, without the reserve filling up once, take as much
/// memory as they free. They succeed at a trickle, which is as bad as a refusal.
const ROUNDS_OF_FAMINE: u32 = 3000;
/// Once one write has given up, those behind it do so quickly.
const ROUNDS_WHILE_FAILING: u32 = 5;
/// On swap a refusal holds this long for the writes behind it. Reclaim offers every page in turn
/// before it lets a program go on, or die, so a round for each would take minutes.
const REFUSAL_HOLDS: Duration = Duration::from_millis(50);

/// Refusals must go on for this long before anything is killed.
const PERSISTENT: Duration = Duration::from_secs(1);
/// Long enough for a backing store that gave an error to be tried again.
const PERSISTENT_WITH_FLASH: Duration = Duration::from_secs(3);
/// A pause this long between refusals means that the machine found a way out.
const RELIEVED: Duration = Duration::from_secs(3);
/// The time for a victim to die, and for its slots to be swept.
const BETWEEN_KILLS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Pressure {
    /// Counts the steps in which maintenance worked to make room.
    pub efforts: AtomicU64,
    failing: AtomicBool,
    refusals: AtomicU64,
    /// When a write that had waited its turn was last refused.
    refused_at: Mutex<Option<Instant>>,
    /// Rounds of waiting since the reserve was last full.
    pub hungry_rounds: AtomicU32,
    /// Set, and rung, whenever a write finds that nothing more can be done for it.
    hopeless: AtomicBool,
    judge: Bell,
    /// Set, and rung for the training thread, when a cgroup may be stuck at its own limit.
    pub check_cgroups: AtomicBool,
}

impl Pressure {
    /// Writes that were refused for lack of room.
    pub fn refusals(&self) -> u64 {
        self.refusals.load(SeqCst)
    }

    fn despair(&self) {
        self.hopeless.store(true, SeqCst);
        self.judge.ring();
    }
}

impl Host for Device {
    fn prepare_thread(&self) {
        self.scheduler.set_priority(SERVING);
    }

    fn can_afford(&self, bytes: u64) -> bool {
        self.gauge.update(self);
        self.store.frames().room_bytes() >= bytes
    }

    fn wait_for_room(&self) -> bool {
        let (frames, signals, pressure) =
            (self.store.frames(), self.store.signals(), &self.pressure);
        let refused_at = *pressure.refused_at.lock().unpoisoned();
        if self.record.is_swap()
            && frames.is_full()
            && refused_at.is_some_and(|then| then.elapsed() < REFUSAL_HOLDS)
        {
            pressure.refusals.fetch_add(1, SeqCst);
            return false;
        }
        let failing = pressure.failing.load(SeqCst);
        let patience = if failing {
            ROUNDS_WHILE_FAILING
        } else {
            ROUNDS_FOR_MAINTENANCE
        };
        let (mut plea, mut efforts, mut idle_rounds) = (None, 0, 0);
        while idle_rounds < patience {
            let full = frames.is_full();
            let famine =
                pressure.hungry_rounds.fetch_add((!full).into(), SeqCst) >= ROUNDS_OF_FAMINE;
            // Room that others took first has settled the plea, so it is made in every round.
            if plea.is_some() || failing || full || famine || idle_rounds >= ROUNDS_FOR_STOCK {
                plea.get_or_insert(signals.plead());
            }
            sleep(ROUND);
            let refused = plea.is_some_and(|plea| signals.is_refused(plea));
            if famine && refused {
                pressure.despair();
            }
            if frames.has_room() {
                pressure.failing.store(false, SeqCst);
                return true;
            }
            if refused && (frames.is_full() || idle_rounds >= ROUNDS_OF_A_LONG_WAIT) {
                break;
            }
            let efforts_now = pressure.efforts.load(SeqCst);
            let helped = plea.is_some() && efforts_now != efforts;
            (efforts, idle_rounds) = (efforts_now, if helped { 0 } else { idle_rounds + 1 });
        }
        // A prompt refusal costs nothing to hear again, and by then there may be a remedy.
        pressure
            .failing
            .store(idle_rounds >= patience.min(ROUNDS_OF_A_LONG_WAIT), SeqCst);
        *pressure.refused_at.lock().unpoisoned() = Some(Instant::now());
        pressure.refusals.fetch_add(1, SeqCst);
        pressure.despair();
        false
    }
}

/// Starts the thread that decides on kills, if this device may make any.
pub(super) fn start(device: &Arc<Device>) -> anyhow::Result<()> {
    if !device.record.kills() {
        return Ok(());
    }
    let trigger = device
        .record
        .fds
        .sysrq
        .map(process::inherited)
        .transpose()?;
    device.spawn("oom-policy", move |device| judge(device, trigger))
}

fn judge(device: &Device, trigger: Option<BorrowedFd>) {
    device.scheduler.set_priority(SUPPORTING);
    let persistent = if device.store.has_flash() {
        PERSISTENT_WITH_FLASH
    } else {
        PERSISTENT
    };
    let mut episode: Option<(Instant, Instant)> = None;
    let mut last_kill: Option<Instant> = None;
    loop {
        device.pressure.judge.wait(None);
        if !device.pressure.hopeless.swap(false, SeqCst) {
            continue;
        }
        let now = Instant::now();
        let began = episode
            .filter(|&(_, latest)| now - latest < RELIEVED)
            .map_or(now, |(began, _)| began);
        episode = Some((began, now));
        let due =
            now - began >= persistent && last_kill.is_none_or(|kill| now - kill >= BETWEEN_KILLS);
        if due && !device.gauge.is_machine_exhausted() {
            device.pressure.check_cgroups.store(true, SeqCst);
            device.training.ring();
            episode = None;
        } else if let (true, Some(trigger)) = (due, trigger) {
            let _ = rustix::io::write(trigger, b"f");
            device.board.count(Note::OomKills);
            log(
                &device.record.name,
                format_args!(
                    "swap is full and nothing more can be compressed or spilled; starting the OOM killer"
                ),
            );
            (last_kill, episode) = (Some(now), None);
        }
        sleep(20 * ROUND);
    }
}
