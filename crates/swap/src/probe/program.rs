//! Assembles the probe's BPF programs.
//!
//! In BPF, register 1 starts as the context, registers 1 to 5 carry a call's arguments, and register 0
//! holds its result. Only registers 6 to 9 keep their values across a call.

use std::os::fd::BorrowedFd;

use denseram_linux::bpf::{self, BpfHelper, BpfOp, FRAME, If, Program};
use rustix::param::page_size;

use super::bitmap::{ARMED, BITS, PENDING};
use super::kernel::{AreaIdentity, Hook, Kernel};

/// A swap entry holds the slot's offset in this many low bits, and the swap type above them.
const TYPE_SHIFT: i32 = 58;
/// Every swap type is below this number.
const TYPES: i32 = 32;
/// The length of the arming thread's name. With its terminating zero, the name fills one 64-bit word.
pub const NAME_BYTES: usize = 7;

// The registers for the first freed slot, the swap type, temporary values, and the last freed slot.
const FIRST: u8 = 6;
const TYPE: u8 = 7;
const SCRATCH: u8 = 8;
const LAST: u8 = 9;

/// The atomic instruction with which the program sets bits.
#[derive(Clone, Copy)]
pub enum Atomic {
    Or,
    /// For kernels whose BPF has no atomic OR: add the bits that are seen to be clear. Only the probe sets
    /// bits, so they stay clear until the add, provided that no two calls run at once.
    Add,
}

/// The program for the kernel's hook. It marks the freed slots if they are in our swap area, and below slot
/// number `slots`.
pub fn marking(
    kernel: &Kernel,
    atomic: Atomic,
    slots: u64,
    array: BorrowedFd,
    ring: BorrowedFd,
) -> Program {
    let mut code = Program::default();
    take_arguments(&mut code, kernel);
    code.exit_if(TYPE, If::AtLeast, TYPES)
        .exit_if(LAST, If::AtLeast, slots as i32);
    code.register(BpfOp::Move, 1, LAST)
        .register(BpfOp::Subtract, 1, FIRST)
        .exit_if(1, If::AtLeast, slots as i32);
    exit_unless_ours(&mut code, kernel.identity, array);
    mark(&mut code, atomic, array);
    // The first mark since the last sweep wakes the worker.
    look_up(code.constant(BpfOp::Move, 1, PENDING as i32), array);
    code.load(1, 0, 0)
        .exit_if(1, If::Differs, 0)
        .constant(BpfOp::Move, 1, 1)
        .store(0, 0, 1);
    code.map(1, ring)
        .stack(2)
        .constant(BpfOp::Move, 3, 8)
        .constant(BpfOp::Move, 4, 0)
        .call(BpfHelper::RingOutput);
    code
}

/// The program for a function that swapon calls. It arms the probe if the calling thread is named
/// `thread_name`, and disarms the probe if another swap area takes our swap type.
pub fn learning(thread_name: &str, array: BorrowedFd) -> Program {
    let mut name = [0; 8];
    name[..NAME_BYTES].copy_from_slice(thread_name.as_bytes());
    let mut code = Program::default();
    code.load(TYPE, 1, bpf::ARGUMENTS.unwrap_or_default()[0])
        .low_half(TYPE)
        .constant(BpfOp::Add, TYPE, 1);
    code.stack(1)
        .constant(BpfOp::Move, 2, 8)
        .call(BpfHelper::ThreadName)
        .load(SCRATCH, FRAME, -8);
    look_up(code.constant(BpfOp::Move, 1, ARMED as i32), array);
    code.wide(1, u64::from_ne_bytes(name))
        .register(BpfOp::Xor, 1, SCRATCH);
    let is_ours = code.jump_if(1, If::Equal, 0);
    code.load(1, 0, 0)
        .register(BpfOp::Xor, TYPE, 1)
        .exit_if(TYPE, If::Differs, 0);
    code.land(is_ours).store(0, 0, TYPE);
    code
}

/// Emits code that fills the registers `TYPE`, `FIRST` and `LAST` from the hook's arguments.
fn take_arguments(code: &mut Program, kernel: &Kernel) {
    let load = |code: &mut Program, registers: &[u8]| {
        for (&register, offset) in registers.iter().zip(kernel.arguments) {
            code.load(register, 1, offset);
        }
    };
    let split_entry = |code: &mut Program| {
        code.register(BpfOp::Move, FIRST, TYPE)
            .constant(BpfOp::Right, TYPE, TYPE_SHIFT);
        code.constant(BpfOp::Left, FIRST, 64 - TYPE_SHIFT).constant(
            BpfOp::Right,
            FIRST,
            64 - TYPE_SHIFT,
        );
    };
    let count_to_last = |code: &mut Program| {
        code.low_half(LAST)
            .register(BpfOp::Add, LAST, FIRST)
            .constant(BpfOp::Add, LAST, -1);
    };
    match kernel.hook {
        Hook::ShadowRange => {
            load(code, &[TYPE, FIRST, LAST]);
            code.low_half(TYPE);
        }
        Hook::ShadowCount => {
            load(code, &[TYPE, LAST]);
            split_entry(code);
            count_to_last(code);
        }
        Hook::Zswap => {
            load(code, &[TYPE]);
            split_entry(code);
            code.register(BpfOp::Move, LAST, FIRST);
        }
        Hook::Cluster(layout) => {
            let (area, cluster, start) = (TYPE, FIRST, SCRATCH);
            load(code, &[area, cluster, start, LAST]);
            read_kernel(code.register(BpfOp::Move, 3, area), layout.area_clusters);
            code.register(BpfOp::Subtract, cluster, 3).constant(
                BpfOp::Divide,
                cluster,
                layout.cluster as i32,
            );
            code.constant(BpfOp::Multiply, cluster, layout.table as i32 / 8)
                .low_half(start)
                .register(BpfOp::Add, FIRST, start);
            count_to_last(code);
            read_kernel(code.register(BpfOp::Move, 3, area), layout.area_type);
            code.register(BpfOp::Move, TYPE, 3)
                .constant(BpfOp::And, TYPE, 0xff);
        }
    }
}

fn exit_unless_ours(code: &mut Program, identity: AreaIdentity, array: BorrowedFd) {
    // Turn `TYPE` into the value that the `ARMED` word holds if this swap area is ours.
    match identity {
        AreaIdentity::Followed { areas, path } => {
            code.constant(BpfOp::Left, TYPE, 3)
                .wide(3, areas)
                .register(BpfOp::Add, 3, TYPE);
            for offset in [0].into_iter().chain(path) {
                read_kernel(code, offset);
            }
            code.register(BpfOp::Move, TYPE, 3).low_half(TYPE)
        }
        AreaIdentity::Learned { .. } => code.constant(BpfOp::Add, TYPE, 1),
    };
    look_up(code.constant(BpfOp::Move, 1, ARMED as i32), array);
    code.load(0, 0, 0)
        .exit_if(0, If::Equal, 0)
        .register(BpfOp::Xor, TYPE, 0)
        .exit_if(TYPE, If::Differs, 0);
}

/// Emits code that sets the bits from `FIRST` to `LAST`, starting with the last word. If the range is
/// longer than a swap cluster, only some of its bits are set.
fn mark(code: &mut Program, atomic: Atomic, array: BorrowedFd) {
    let (mask, word) = (SCRATCH, LAST);
    let set_bits = |code: &mut Program| {
        look_up(
            code.register(BpfOp::Move, 1, word)
                .constant(BpfOp::Add, 1, BITS as i32),
            array,
        );
        match atomic {
            Atomic::Or => code.fetch_or(0, mask),
            Atomic::Add => code
                .load(1, 0, 0)
                .constant(BpfOp::Xor, 1, -1)
                .register(BpfOp::And, mask, 1)
                .atomic_add(0, mask),
        };
    };
    code.register(BpfOp::Move, 1, LAST)
        .constant(BpfOp::And, 1, 63)
        .constant(BpfOp::Xor, 1, 63);
    code.constant(BpfOp::Move, mask, -1)
        .register(BpfOp::Right, mask, 1)
        .constant(BpfOp::Right, word, 6);
    let words_of_a_cluster = page_size() / size_of::<u64>() / 64;
    let mut at_first_word = Vec::new();
    for _ in 0..words_of_a_cluster {
        code.register(BpfOp::Move, 1, FIRST)
            .constant(BpfOp::Right, 1, 6)
            .register(BpfOp::Xor, 1, word);
        at_first_word.push(code.jump_if(1, If::Equal, 0));
        set_bits(code);
        code.constant(BpfOp::Add, word, -1)
            .constant(BpfOp::Move, mask, -1);
    }
    for jump in at_first_word {
        code.land(jump);
    }
    code.constant(BpfOp::And, FIRST, 63)
        .constant(BpfOp::Move, 1, -1)
        .register(BpfOp::Left, 1, FIRST)
        .register(BpfOp::And, mask, 1);
    set_bits(code);
}

/// Emits code that replaces the address in register 3 with the kernel's word at that address plus `offset`.
fn read_kernel(code: &mut Program, offset: u32) {
    code.constant(BpfOp::Add, 3, offset as i32)
        .stack(1)
        .constant(BpfOp::Move, 2, 8);
    code.call(BpfHelper::ReadKernel)
        .exit_if(0, If::Differs, 0)
        .load(3, FRAME, -8);
}

/// Emits code that points register 0 at the array's word whose index is in register 1.
fn look_up(code: &mut Program, array: BorrowedFd) {
    code.store(FRAME, -8, 1).map(1, array).stack(2);
    code.call(BpfHelper::Lookup).exit_if(0, If::Equal, 0);
}
