//! Gives a swap device's threads real-time priority.
//!
//! The kernel lets real-time threads allocate below its min watermark. Without that priority, the kernel's
//! own allocations for our threads would wait for reclaim, which waits for this device.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicUsize};

use denseram_linux::process;
use rustix::process::Pid;

/// The real-time priority of threads that serve requests. It is the worker's highest, because everything else
/// waits for requests.
pub const SERVING_PRIORITY: u8 = 2;
/// The real-time priority of the threads that support them, such as the refill thread.
pub const SUPPORT_PRIORITY: u8 = 1;
/// A worker that is short of memory spins. The supplier runs above its priority, and so still gets the CPU.
pub(crate) const SUPPLYING_PRIORITY: u8 = SERVING_PRIORITY + 1;

/// True if the kernel allows this process to use real-time scheduling.
pub fn may_use_real_time() -> bool {
    let thread = rustix::thread::gettid();
    process::set_policy(thread, SERVING_PRIORITY) && process::set_policy(thread, 0)
}

/// The size of the thread table: enough for the largest number of ublk queues, plus all other threads.
const MAX_THREADS: usize = 96;

/// The table of the worker's threads and their priorities. It has no lock, because a starved thread might
/// hold one.
pub struct Scheduler {
    /// If false, threads stay ordinary until [`apply`](Self::apply) makes them real-time.
    is_always_real_time: bool,
    /// Each thread's id, and the priority that it asked for. These threads never exit.
    threads: [(AtomicI32, AtomicU8); MAX_THREADS],
    count: AtomicUsize,
    /// True while the watchdog has made all threads ordinary.
    pub(crate) demoted: AtomicBool,
}

impl Scheduler {
    /// For swap, whose threads get their priorities at once.
    pub fn real_time() -> Self {
        Self {
            is_always_real_time: true,
            ..Self::ordinary()
        }
    }

    /// For any other device.
    pub fn ordinary() -> Self {
        Self {
            is_always_real_time: false,
            threads: std::array::from_fn(|_| Default::default()),
            count: 0.into(),
            demoted: false.into(),
        }
    }

    /// On swap, gives the calling thread this real-time `priority`. 0 makes it an ordinary thread.
    pub fn set_priority(&self, priority: u8) {
        if !self.is_always_real_time {
            return;
        }
        self.register(priority);
        if priority == 0 || !self.demoted.load(SeqCst) {
            process::set_real_time(priority);
        }
    }

    /// Records the priority that [`apply`](Self::apply) should give the calling thread.
    pub fn register(&self, priority: u8) {
        let id = rustix::thread::gettid();
        let add = || &self.threads[self.count.fetch_add(1, SeqCst)];
        let (thread, wanted) = self.find(id).unwrap_or_else(add);
        wanted.store(priority, SeqCst);
        thread.store(id.as_raw_pid(), SeqCst);
    }

    /// Gives a real-time priority to another `thread`, which must have called [`Self::set_priority`]
    /// before.
    pub(crate) fn raise(&self, thread: Pid, priority: u8) {
        if let Some((_, wanted)) = self.find(thread) {
            wanted.store(priority, SeqCst);
            if !self.demoted.load(SeqCst) {
                process::set_policy(thread, priority);
            }
        }
    }

    /// The priority that was last requested for `thread`.
    pub(crate) fn priority_of(&self, thread: Pid) -> u8 {
        self.find(thread)
            .map_or(0, |(_, wanted)| wanted.load(SeqCst))
    }

    fn find(&self, id: Pid) -> Option<&(AtomicI32, AtomicU8)> {
        let mut threads = self.threads.iter();
        threads.find(|(thread, _)| thread.load(SeqCst) == id.as_raw_pid())
    }

    /// Gives every thread the priority that it asked for if `real_time` is true, and otherwise makes all of
    /// them ordinary.
    pub fn apply(&self, real_time: bool) {
        for (thread, wanted) in &self.threads {
            if let Some(thread) = Pid::from_raw(thread.load(SeqCst)) {
                process::set_policy(thread, if real_time { wanted.load(SeqCst) } else { 0 });
            }
        }
    }
}
