//! Starts a ublk device's queues, either for the first time or after a previous server has ended.
//!
//! Only the worker opens `/dev/ublkcN`. If the keeper held it too, older kernels would be slow to notice a
//! dead worker, or would never notice.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, anyhow};
use denseram_linux::process;
use denseram_linux::ublk::{Control, UBLK_S_DEV_DEAD, claim_queue, ublksrv_ctrl_dev_info};

use super::queue::QueueThread;
use crate::blocking::BlockingQueue;
use crate::context::Mode;
use crate::frontend::Startup;

const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// The pause after starting a recovery. Before Linux 6.15, a kernel thread first allows a recovery to begin,
/// and only then cancels the dead server's commands. With only one CPU online, a real-time server would run
/// between those two steps. Its own commands would then be cancelled, and it would be restarted again.
const AFTER_QUIESCE: Duration = Duration::from_millis(10);

/// The running server. It serves until the process ends.
pub struct UblkServer {
    queues: usize,
    /// Never dropped, because that would unmap its ring. A swap worker must not change its address space: the
    /// change would wait behind any thread in reclaim, and block all other threads.
    _control: Control,
}

impl UblkServer {
    pub fn start(id: u32, startup: Startup) -> anyhow::Result<Self> {
        let (export, mut control) = (&startup.export, Control::new(startup.fd)?);
        let info = control.get_dev_info(id)?;
        let (queues, resuming) = (
            usize::from(info.nr_hw_queues),
            info.state != UBLK_S_DEV_DEAD,
        );
        if resuming {
            if startup.interrupted {
                complete_recovery(info).context("cannot complete the last recovery")?;
            }
            retry_while_busy(|| control.start_user_recovery(id))
                .context("cannot take over the ublk device")?;
            sleep(AFTER_QUIESCE);
        }
        let device = open_char_device(id)?;
        let blocking = Arc::new(BlockingQueue::start(
            export,
            queues * usize::from(info.queue_depth),
        )?);
        let (report, reports) = mpsc::sync_channel(queues);
        for q_id in 0..info.nr_hw_queues {
            let (device, blocking, report) = (device.clone(), blocking.clone(), report.clone());
            let (context, activity) = (export.context(Mode::NonBlocking)?, export.activity.clone());
            let is_locked = export.store.frames().has_reserve();
            export.spawn("ublk-queue", move || {
                match QueueThread::open(device, q_id, &info, activity) {
                    Ok(thread) => {
                        let _ = report.send(Ok(()));
                        thread.serve(context, &blocking, is_locked)
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            })?;
        }
        reports
            .iter()
            .take(queues)
            .collect::<io::Result<()>>()
            .context("cannot open a ublk queue")?;
        (startup.before_serving)();
        let started = if resuming {
            control.end_user_recovery(id)
        } else {
            control.start_dev(id)
        };
        started.context("cannot start the ublk device")?;
        Ok(Self {
            queues,
            _control: control,
        })
    }
}

impl crate::Server for UblkServer {
    fn threads(&self) -> usize {
        self.queues
    }

    /// Nothing to hand over: the driver resends unanswered requests to the next server.
    fn hand_over(self: Box<Self>, _: BorrowedFd) {
        std::mem::forget(self);
    }
}

fn open_char_device(id: u32) -> io::Result<Arc<OwnedFd>> {
    let open = || {
        File::options()
            .read(true)
            .write(true)
            .open(format!("/dev/ublkc{id}"))
    };
    // The kernel closes a dead server's descriptor a moment after the process has ended.
    retry_while_busy(open).map(|file| Arc::new(file.into()))
}

fn retry_while_busy<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..5000 {
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => sleep(RETRY_PAUSE),
            result => return result,
        }
    }
    attempt()
}

/// Completes a recovery that a dead worker left half done. Before Linux 6.15, starting a recovery crashes the
/// kernel if the previous recovery left some queues without a thread. So a short-lived thread claims each
/// queue first. For a queue that is already claimed, the driver just refuses.
fn complete_recovery(info: ublksrv_ctrl_dev_info) -> anyhow::Result<()> {
    let device = open_char_device(info.dev_id)?;
    for q_id in 0..info.nr_hw_queues {
        let device = device.clone();
        let claim = process::start_thread("ublk-claim", move || claim_queue(&device, q_id, &info))?;
        claim.join().map_err(|_| anyhow!("a thread panicked"))??;
    }
    Ok(())
}
