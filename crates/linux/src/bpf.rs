//! Just enough BPF to assemble a small program and attach it to a kernel function.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::process::{Resource, Rlimit, setrlimit};

use super::checked;

/// The byte offsets of a function's first four arguments in a kprobe's context (`struct pt_regs`). `None` on
/// an architecture that we do not support.
pub const ARGUMENTS: Option<[i16; 4]> = if cfg!(target_arch = "x86_64") {
    Some([112, 104, 96, 88])
} else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
    Some([0, 8, 16, 24])
} else {
    None
};

/// This file exists if the kernel has kprobes.
pub const KPROBE_SOURCE: &str = "/sys/bus/event_source/devices/kprobe/type";

/// The register that holds the frame pointer.
pub const FRAME: u8 = 10;

/// The opcodes of 64-bit arithmetic.
#[derive(Clone, Copy)]
pub enum BpfOp {
    Add = 0x07,
    Subtract = 0x17,
    Multiply = 0x27,
    Divide = 0x37,
    And = 0x57,
    Left = 0x67,
    Right = 0x77,
    Xor = 0xa7,
    Move = 0xb7,
}

/// The opcodes of jumps that compare a register with a constant.
#[derive(Clone, Copy)]
pub enum If {
    Equal = 0x15,
    AtLeast = 0x35,
    Differs = 0x55,
}

/// The kernel's helper functions.
#[derive(Clone, Copy)]
pub enum BpfHelper {
    Lookup = 1,
    ThreadName = 16,
    ReadKernel = 113,
    RingOutput = 130,
}

/// A jump whose target is not known yet. [`Program::land`] sets the target.
#[must_use]
pub struct Jump(usize);

/// A program under construction. It only jumps forward.
#[derive(Default)]
pub struct Program {
    code: Vec<u64>,
    exits: Vec<Jump>,
}

impl Program {
    fn emit(&mut self, code: u8, target: u8, source: u8, offset: i16, constant: i32) -> &mut Self {
        let registers = u64::from(source << 4 | target);
        self.code.push(
            u64::from(code)
                | registers << 8
                | u64::from(offset as u16) << 16
                | u64::from(constant as u32) << 32,
        );
        self
    }

    pub fn constant(&mut self, op: BpfOp, target: u8, constant: i32) -> &mut Self {
        self.emit(op as u8, target, 0, 0, constant)
    }

    pub fn register(&mut self, op: BpfOp, target: u8, source: u8) -> &mut Self {
        self.emit(op as u8 | 8, target, source, 0, 0)
    }

    /// Clears the upper 32 bits of `target`, which are undefined for a 32-bit argument.
    pub fn low_half(&mut self, target: u8) -> &mut Self {
        self.emit(0xbc, target, target, 0, 0)
    }

    pub fn wide(&mut self, target: u8, value: u64) -> &mut Self {
        self.emit(0x18, target, 0, 0, value as i32)
            .emit(0, 0, 0, 0, (value >> 32) as i32)
    }

    pub fn map(&mut self, target: u8, map: BorrowedFd) -> &mut Self {
        self.emit(0x18, target, 1, 0, map.as_raw_fd())
            .emit(0, 0, 0, 0, 0)
    }

    /// Points `target` at the top 8 bytes of the stack, the only stack space that our programs use.
    pub fn stack(&mut self, target: u8) -> &mut Self {
        self.register(BpfOp::Move, target, FRAME)
            .constant(BpfOp::Add, target, -8)
    }

    pub fn load(&mut self, target: u8, base: u8, offset: i16) -> &mut Self {
        self.emit(0x79, target, base, offset, 0)
    }

    pub fn store(&mut self, base: u8, offset: i16, source: u8) -> &mut Self {
        self.emit(0x7b, base, source, offset, 0)
    }

    /// Emits a fully ordered atomic OR. `source` receives the old value.
    pub fn fetch_or(&mut self, base: u8, source: u8) -> &mut Self {
        self.emit(0xdb, base, source, 0, 0x41)
    }

    pub fn atomic_add(&mut self, base: u8, source: u8) -> &mut Self {
        self.emit(0xdb, base, source, 0, 0)
    }

    pub fn call(&mut self, helper: BpfHelper) -> &mut Self {
        self.emit(0x85, 0, 0, 0, helper as i32)
    }

    pub fn exit_if(&mut self, register: u8, test: If, constant: i32) -> &mut Self {
        let jump = self.jump_if(register, test, constant);
        self.exits.push(jump);
        self
    }

    pub fn jump_if(&mut self, register: u8, test: If, constant: i32) -> Jump {
        self.emit(test as u8, register, 0, 0, constant);
        Jump(self.code.len() - 1)
    }

    /// Makes the next instruction the target of `jump`.
    pub fn land(&mut self, Jump(from): Jump) -> &mut Self {
        self.code[from] |= ((self.code.len() - from - 1) as u64) << 16;
        self
    }

    /// Runs the program at every call of `function`, while the returned descriptor is open.
    pub fn attach(mut self, function: &CStr) -> io::Result<OwnedFd> {
        for exit in std::mem::take(&mut self.exits) {
            self.land(exit);
        }
        self.constant(BpfOp::Move, 0, 0).emit(0x95, 0, 0, 0, 0);
        const KPROBE: u64 = 2;
        // The helper that reads kernel memory is available only to programs with a GPL-compatible licence.
        let (count, licence) = (self.code.len() as u64, c"Dual MIT/GPL".as_ptr());
        let program = bpf(
            5,
            &[
                KPROBE | count << 32,
                self.code.as_ptr() as u64,
                licence as u64,
            ],
        )?;

        let source = std::fs::read_to_string(KPROBE_SOURCE)?;
        let source: u64 = source.trim().parse().map_err(io::Error::other)?;
        let mut event = [0_u64; 16];
        (event[0], event[7]) = (
            source | (size_of_val(&event) as u64) << 32,
            function.as_ptr() as u64,
        );
        const CLOSE_ON_EXEC: u64 = 8;
        // SAFETY: the kernel only reads `event`, and the function name that `event` points at.
        let event = owned(unsafe {
            libc::syscall(
                libc::SYS_perf_event_open,
                event.as_ptr(),
                -1,
                0,
                -1,
                CLOSE_ON_EXEC,
            )
        })?;
        const SET_BPF: libc::Ioctl = 0x4004_2408;
        // SAFETY: the ioctl takes a descriptor, and no pointer.
        checked(unsafe { libc::ioctl(event.as_raw_fd(), SET_BPF, program.as_raw_fd()) })?;
        Ok(event)
    }
}

/// Creates a BPF array of `words` 64-bit words, which can be mapped into memory.
pub fn word_array(words: usize) -> io::Result<OwnedFd> {
    // Before Linux 5.11, BPF maps count against RLIMIT_MEMLOCK.
    let _ = setrlimit(
        Resource::Memlock,
        Rlimit {
            current: None,
            maximum: None,
        },
    );
    const ARRAY: u64 = 2;
    const MAPPABLE: u64 = 1 << 10;
    bpf(0, &[ARRAY | 4 << 32, 8 | (words as u64) << 32, MAPPABLE])
}

/// Creates a BPF ring buffer of one page, which can be polled.
pub fn ring() -> io::Result<OwnedFd> {
    const RING: u64 = 27;
    bpf(0, &[RING, (rustix::param::page_size() as u64) << 32, 0])
}

fn bpf(command: i32, attributes: &[u64; 3]) -> io::Result<OwnedFd> {
    let attempt = || {
        // SAFETY: both commands only read the attributes and what our callers point them at.
        owned(unsafe {
            libc::syscall(
                libc::SYS_bpf,
                command,
                attributes.as_ptr(),
                size_of_val(attributes),
            )
        })
    };
    // Retry on EAGAIN. The verifier gives up whenever the thread is signalled, as happens when an io_uring is
    // closed.
    let interrupted = |result: &io::Result<_>| {
        result
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    };
    (0..8)
        .map(|_| attempt())
        .find(|result| !interrupted(result))
        .unwrap_or_else(attempt)
}

fn owned(result: libc::c_long) -> io::Result<OwnedFd> {
    // SAFETY: the kernel has just made the descriptor.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
