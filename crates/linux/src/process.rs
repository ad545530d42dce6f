//! Starts processes and threads, waits for them, and sets their scheduling and OOM treatment.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::checked;
use super::memory::Buffer;

/// The size of each thread's stack. It is small because a swap device locks every stack in RAM.
pub const STACK_BYTES: usize = 96 << 10;

/// A number from `/proc/PID/stat`, where `pid` may be "self". The fields are counted from 0, starting after the
/// command's name.
pub fn stat_field(pid: impl Display, index: usize) -> Option<u64> {
    let status = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status
        .rsplit_once(") ")?
        .1
        .split(' ')
        .nth(index)?
        .parse()
        .ok()
}

/// The descriptors that this process was started with.
static INHERITED: OnceLock<Vec<RawFd>> = OnceLock::new();

/// Forks, and returns the child's id in the parent and `None` in the child.
///
/// # Safety
///
/// No other thread may be running.
pub unsafe fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, the child's copy of the process is consistent.
    Ok(Pid::from_raw(checked(unsafe { libc::fork() })?))
}

/// Runs `work` and ends the process. A forked child must not return or unwind into its parent's code.
pub fn exit_after(work: impl FnOnce()) -> ! {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    exit(outcome.map_or(101, |()| 0))
}

/// Opens a pidfd, which becomes readable when the process ends. `None` if there is no such process.
pub fn watch(pid: u64) -> Option<OwnedFd> {
    pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()
}

/// Whether the process of a pidfd has ended.
pub fn has_ended(process: &impl AsFd) -> bool {
    is_readable(process, Some(Duration::ZERO))
}

/// Kills the process of a pidfd, and waits for its end.
pub fn kill_and_wait(process: &impl AsFd) {
    let _ = pidfd_send_signal(process, Signal::KILL);
    is_readable(process, None);
}

/// Starts a thread, and returns once the thread has mapped its stacks and is running.
pub fn start_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    super::pacing::wait();
    let (started, has_started) = std::sync::mpsc::sync_channel(1);
    let builder = std::thread::Builder::new().name(name.into());
    let thread = builder.stack_size(STACK_BYTES).spawn(move || {
        let _ = started.send(());
        work()
    })?;
    has_started.recv().map_err(io::Error::other)?;
    Ok(thread)
}

/// Runs `work` on a thread that has a mount namespace of its own.
pub fn with_own_mounts<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let unshared = || {
        // SAFETY: the table of descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNS) }?;
        work()
    };
    let outcome = std::thread::scope(|scope| scope.spawn(unshared).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Ends the process at once, without running destructors or exit handlers, which could wait for a lock.
pub fn exit(status: u8) -> ! {
    // SAFETY: runs no further code.
    unsafe { libc::_exit(status.into()) }
}

/// Records the descriptors that this process was started with, and marks them close-on-exec. It can be called
/// only once, and refuses any descriptor that this process has opened itself.
pub fn adopt_inherited(fds: Vec<RawFd>) -> io::Result<()> {
    for &fd in &fds {
        // SAFETY: takes no pointer; fails unless the descriptor is open.
        let flags = checked(unsafe { libc::fcntl(fd, libc::F_GETFD) })?;
        // Rust opens everything with close-on-exec, and a descriptor that survived an exec cannot have the
        // flag.
        if flags & libc::FD_CLOEXEC != 0 {
            return Err(Errno::BADF.into());
        }
        // SAFETY: as above.
        checked(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    }
    INHERITED.set(fds).or(Err(Errno::ALREADY.into()))
}

/// One of the descriptors given to [`adopt_inherited`].
pub fn inherited(fd: RawFd) -> io::Result<BorrowedFd<'static>> {
    if !INHERITED.get().is_some_and(|fds| fds.contains(&fd)) {
        return Err(Errno::BADF.into());
    }
    // SAFETY: the descriptor is open, and no `OwnedFd` owns it, so nothing closes it.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Whether `fd` is a socket that has been shut down in both directions, or a pipe with no writer.
pub fn is_hung_up(fd: BorrowedFd) -> bool {
    let mut watched = [PollFd::new(&fd, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}

/// Makes the [`inherited`] descriptor number `fd` refer to `file`, and closes what it referred to before.
pub fn replace_inherited(fd: RawFd, file: BorrowedFd) -> io::Result<()> {
    inherited(fd)?;
    // SAFETY: takes no pointer. The descriptor stays open throughout, and nothing owns it.
    checked(unsafe { libc::dup3(file.as_raw_fd(), fd, libc::O_CLOEXEC) }).map(drop)
}

/// Starts programs without changing this process's address space, as `fork` and `posix_spawn` would.
///
/// A swap worker needs this. One of its threads may hold the address space's lock while it waits in reclaim,
/// and a change to the address space would queue all other threads behind that one.
pub struct Spawner {
    stack: Buffer,
    /// The signal that a started program gets when the thread that started it ends, or 0 for none.
    orphan_signal: c_int,
}

struct ChildSetup<'a> {
    program: RawFd,
    arguments: &'a [*const c_char],
    standard: [RawFd; 3],
    /// The descriptors to keep open, in ascending order.
    kept: &'a [RawFd],
    orphan_signal: c_int,
    error: c_int,
}

impl Spawner {
    pub fn new() -> io::Result<Self> {
        Buffer::new(32 << 10).map(|stack| Self {
            stack,
            orphan_signal: 0,
        })
    }

    /// Makes a spawner whose programs are killed when the starting thread ends. Otherwise a child that had
    /// not yet called exec would keep a dead parent's mappings alive.
    pub fn for_dependent_programs() -> io::Result<Self> {
        Ok(Self {
            orphan_signal: libc::SIGKILL,
            ..Self::new()?
        })
    }

    /// Runs `program` with an empty environment. `standard` becomes its descriptors 0, 1 and 2. The
    /// descriptors in `kept` keep their numbers, and all others are closed.
    pub fn spawn(
        &mut self,
        program: BorrowedFd,
        arguments: &[&str],
        standard: [BorrowedFd; 3],
        kept: &[RawFd],
    ) -> io::Result<Pid> {
        let arguments: Vec<_> = arguments
            .iter()
            .map(|&text| CString::new(text))
            .collect::<Result<_, _>>()?;
        let pointers: Vec<_> = arguments
            .iter()
            .map(|text| text.as_ptr())
            .chain([ptr::null()])
            .collect();
        let mut kept = [kept, &[program.as_raw_fd()]].concat();
        kept.sort_unstable();
        let mut launch = ChildSetup {
            program: program.as_raw_fd(),
            arguments: &pointers,
            standard: standard.map(|fd| fd.as_raw_fd()),
            kept: &kept,
            orphan_signal: self.orphan_signal,
            error: 0,
        };
        let top = self.stack.as_mut_ptr_range().end.cast();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: this thread waits until the child has exec'd or exited, so `launch` and the
        // stack outlive its use of them.
        let pid =
            checked(unsafe { libc::clone(launch_child, top, flags, (&raw mut launch).cast()) })?;
        match (launch.error, Pid::from_raw(pid)) {
            (0, Some(pid)) => Ok(pid),
            (error, _) => Err(io::Error::from_raw_os_error(error)),
        }
    }
}

extern "C" fn launch_child(launch: *mut c_void) -> c_int {
    // SAFETY: the parent passed a pointer to its `ChildSetup`, and is suspended. Only system calls are made,
    // on valid, null-terminated arguments.
    unsafe {
        let launch = &mut *launch.cast::<ChildSetup>();
        libc::prctl(
            libc::PR_SET_PDEATHSIG,
            launch.orphan_signal as libc::c_ulong,
        );
        for (number, fd) in (0..).zip(launch.standard) {
            libc::dup2(fd, number);
            libc::fcntl(number, libc::F_SETFD, 0);
        }
        // Close the other descriptors before the exec, which may take long. If the worker dies meanwhile,
        // this child must not keep the worker's devices open.
        let mut first = 3;
        for &fd in launch.kept {
            if fd > first {
                libc::syscall(libc::SYS_close_range, first, fd - 1, 0);
            }
            libc::fcntl(
                fd,
                libc::F_SETFD,
                if fd == launch.program {
                    libc::FD_CLOEXEC
                } else {
                    0
                },
            );
            first = fd + 1;
        }
        libc::syscall(libc::SYS_close_range, first, c_int::MAX, 0);
        let environment = [ptr::null::<c_char>()];
        libc::syscall(
            libc::SYS_execveat,
            launch.program,
            c"".as_ptr(),
            launch.arguments.as_ptr(),
            environment.as_ptr(),
            libc::AT_EMPTY_PATH,
        );
        launch.error = *libc::__errno_location();
        libc::_exit(127)
    }
}

/// Sends a signal to one process, if it exists. Does nothing unless `pid` is positive.
pub fn signal(pid: i32, signal: c_int) {
    if pid > 0 {
        // SAFETY: takes no pointer.
        unsafe { libc::kill(pid, signal) };
    }
}

pub fn ignore_signals(signals: &[c_int]) {
    for &signal in signals {
        // SAFETY: installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Restores the default action of SIGCHLD, so that this process can wait for its children. A keeper ignores
/// SIGCHLD, and the programs that it starts inherit that.
pub fn expect_children() {
    // SAFETY: installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Gives the calling thread real-time scheduling at `priority`, or normal scheduling if `priority` is 0.
/// False if the kernel refuses. The thread then runs at nice -20 instead, if that is permitted.
///
/// A real-time thread does not only run first. It may also allocate up to half of the pages below the min
/// watermark, where an ordinary thread has to wait for reclaim.
pub fn set_real_time(priority: u8) -> bool {
    let thread = rustix::thread::gettid();
    let _ = rustix::process::setpriority_process(Some(thread), if priority == 0 { 0 } else { -20 });
    set_policy(thread, priority)
}

/// Like [`set_real_time`], but for any thread, and without changing the nice value.
pub fn set_policy(thread: Pid, priority: u8) -> bool {
    let policy = if priority == 0 {
        libc::SCHED_OTHER
    } else {
        libc::SCHED_RR
    };
    let (thread, priority) = (thread.as_raw_pid(), c_int::from(priority));
    // SAFETY: the kernel reads one integer.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, thread, policy, &priority) == 0 }
}

/// Sets `PR_SET_IO_FLUSHER`, which tells the kernel that this thread, and the threads that it starts, serve
/// block I/O. Their allocations then never wait for block I/O, which could be I/O that they must serve.
pub fn set_io_flusher(on: bool) -> io::Result<()> {
    Ok(rustix::process::configure_io_flusher_behavior(on)?)
}

/// Sets this process's `oom_score_adj`. At -1000 the OOM killer never chooses it.
pub fn set_oom_score(score: i16) -> io::Result<()> {
    std::fs::write("/proc/self/oom_score_adj", score.to_string())
}

/// Returns a `memfd_secret` descriptor. While any process has it open, the kernel refuses to hibernate.
pub fn forbid_hibernation() -> io::Result<OwnedFd> {
    // SAFETY: takes no pointer.
    let fd = checked(unsafe { libc::syscall(libc::SYS_memfd_secret, libc::O_CLOEXEC) })?;
    // SAFETY: the kernel has just created the descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Waits until `fd` is readable: a pipe has data or is closed, or a pidfd's process has ended. False if
/// `limit` ran out.
pub fn is_readable(fd: &impl AsFd, limit: Option<Duration>) -> bool {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    loop {
        if let Ok(ready) = poll(&mut [PollFd::new(fd, PollFlags::IN)], limit.as_ref()) {
            return ready > 0;
        }
    }
}
