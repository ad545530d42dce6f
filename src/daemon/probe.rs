//! The free-slot probe. The kernel tells a swap device of freed slots only in whole clusters, but
//! it tells zswap of each one, even with zswap off. A kprobe there marks the slot in a bitmap.
//!
//! Swap type numbers are reused, so the probe follows the number to the area's file on every
//! call, and marks only slots of our own block device.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::{Context, bail, ensure};
use rustix::param::page_size;

use crate::store::Marks;
use crate::sys::bpf::{self, FRAME, Helper, If, Op, Program};
use crate::sys::btf::Btf;
use crate::sys::memory::KernelWords;

const FUNCTION: &std::ffi::CStr = c"zswap_invalidate";
/// A swap entry is the type above this many bits of offset.
const TYPE_SHIFT: i32 = 58;
const TYPES: i32 = 32;

/// The array's words: whether any mark is new, our device's number, then a bit for each slot.
const PENDING: usize = 0;
const DEVICE: usize = 1;
const BITS: usize = 2;

/// What the probe needs to know about the running kernel.
pub struct Kernel {
    arguments: [i16; 2],
    /// Whether the function takes one swap entry (since Linux 6.9), or a type and an offset.
    takes_entry: bool,
    /// The address of the array of swap areas.
    areas: u64,
    /// From an area to its file, to the inode, to the device number.
    path: [u32; 3],
}

/// Fails, with the cause and the remedy, unless the kernel can be probed. It loads nothing.
pub fn check() -> anyhow::Result<()> {
    Kernel::examine().map(drop)
}

impl Kernel {
    pub fn examine() -> anyhow::Result<Self> {
        let arguments =
            bpf::ARGUMENTS.context("the probe is written for x86-64 and aarch64 only")?;
        let btf = Btf::of_kernel()
            .context("the kernel's BTF is not readable; use a kernel with CONFIG_DEBUG_INFO_BTF")?;
        let takes_entry = match btf.parameters(FUNCTION.to_str()?).as_deref() {
            Some(["swp_entry_t"]) => true,
            Some(["int", "long unsigned int" | "unsigned long"]) => false,
            Some(other) => bail!(
                "this kernel's zswap_invalidate takes {other:?}, a form that denseram does not know; try a newer denseram"
            ),
            None => bail!(
                "the kernel has no zswap_invalidate; use Linux 6.6 or later with CONFIG_ZSWAP (zswap itself may stay off)"
            ),
        };
        let offset = |structure, member| {
            btf.offset_of(structure, member).with_context(|| {
                format!("the kernel's {structure} has no {member}; try a newer denseram")
            })
        };
        let path = [
            offset("swap_info_struct", "swap_file")?,
            offset("file", "f_inode")?,
            offset("inode", "i_rdev")?,
        ];
        drop(btf);
        let areas = address_of_data("swap_info").context(
            "/proc/kallsyms does not list swap_info; use a kernel with CONFIG_KALLSYMS_ALL",
        )?;
        ensure!(
            areas != 0,
            "/proc/kallsyms hides its addresses; as root, run `sysctl kernel.kptr_restrict=1`"
        );
        Ok(Self {
            arguments,
            takes_entry,
            areas,
            path,
        })
    }

    /// Attaches a probe for a device of `bytes`, which marks nothing before [`set_device`].
    /// Returns the array, the ring, and the descriptor that keeps it attached.
    pub fn attach(&self, bytes: u64) -> anyhow::Result<[OwnedFd; 3]> {
        let (array, ring) = (bpf::word_array(words_for(bytes) as u32)?, bpf::ring()?);
        let (slot, area) = (6, 7);
        let mut code = Program::default();
        code.load(area, 1, self.arguments[0]);
        if self.takes_entry {
            code.register(Op::Move, slot, area)
                .constant(Op::Right, area, TYPE_SHIFT);
            code.constant(Op::Left, slot, 64 - TYPE_SHIFT).constant(
                Op::Right,
                slot,
                64 - TYPE_SHIFT,
            );
        } else {
            code.load(slot, 1, self.arguments[1])
                .constant(Op::Left, area, 32)
                .constant(Op::Right, area, 32);
        }
        code.exit_if(area, If::AtLeast, TYPES).exit_if(
            slot,
            If::AtLeast,
            (bytes / page_size() as u64) as i32,
        );

        code.constant(Op::Left, area, 3)
            .wide(3, self.areas)
            .register(Op::Add, 3, area);
        for offset in [0].into_iter().chain(self.path) {
            code.constant(Op::Add, 3, offset as i32)
                .stack(1)
                .constant(Op::Move, 2, 8);
            code.call(Helper::ReadKernel)
                .exit_if(0, If::Differs, 0)
                .load(3, FRAME, -8);
        }
        // Points register 0 at the word whose number is in register 1.
        let look_up = |code: &mut Program| {
            code.store(FRAME, -8, 1).map(1, array.as_fd()).stack(2);
            code.call(Helper::Lookup).exit_if(0, If::Equal, 0);
        };
        look_up(
            code.register(Op::Move, 8, 3)
                .constant(Op::Move, 1, DEVICE as i32),
        );
        code.load(0, 0, 0)
            .exit_if(0, If::Equal, 0)
            .register(Op::Xor, 8, 0)
            .exit_if(8, If::Differs32, 0);

        look_up(
            code.register(Op::Move, 1, slot)
                .constant(Op::Right, 1, 6)
                .constant(Op::Add, 1, BITS as i32),
        );
        code.constant(Op::And, slot, 63)
            .constant(Op::Move, 8, 1)
            .register(Op::Left, 8, slot)
            .fetch_or(0, 8);
        // The first mark since the last sweep wakes the worker.
        look_up(code.constant(Op::Move, 1, PENDING as i32));
        code.constant(Op::Move, 8, 1).fetch_or(0, 8);
        code.exit_if(8, If::Differs, 0)
            .map(1, ring.as_fd())
            .stack(2);
        code.constant(Op::Move, 3, 8)
            .constant(Op::Move, 4, 0)
            .call(Helper::RingOutput);

        let attached = code.attach(FUNCTION).context("the kernel refused the probe; it needs CONFIG_KPROBE_EVENTS, CONFIG_BPF_EVENTS and no lockdown")?;
        Ok([array, ring, attached])
    }
}

/// The address of a variable, if exactly one has that name.
fn address_of_data(name: &str) -> Option<u64> {
    let endings = ["b", "B", "d", "D"].map(|kind| format!(" {kind} {name}\n"));
    let (mut symbols, mut line) = (
        BufReader::with_capacity(64 << 10, File::open("/proc/kallsyms").ok()?),
        Vec::new(),
    );
    let mut found = Vec::new();
    while symbols.read_until(b'\n', &mut line).ok()? > 0 {
        if let Some(address) = endings
            .iter()
            .find_map(|ending| line.strip_suffix(ending.as_bytes()))
        {
            found.push(u64::from_str_radix(str::from_utf8(address).ok()?, 16).ok()?);
        }
        line.clear();
    }
    (found.len() == 1).then(|| found[0])
}

/// Tells the probe which block device is ours.
pub fn set_device(array: BorrowedFd, device: u64) -> io::Result<()> {
    let as_the_kernel_has_it = rustix::fs::major(device) << 20 | rustix::fs::minor(device);
    KernelWords::map(array, 0, BITS, true)?[DEVICE].store(as_the_kernel_has_it.into(), SeqCst);
    Ok(())
}

fn words_for(bytes: u64) -> usize {
    BITS + (bytes / page_size() as u64).div_ceil(64) as usize
}

/// The probe's array, as a worker sees it.
pub struct Bitmap(KernelWords);

impl Bitmap {
    pub fn map(array: BorrowedFd, bytes: u64) -> io::Result<Self> {
        KernelWords::map(array, 0, words_for(bytes), true).map(Self)
    }
}

impl Marks for Bitmap {
    fn bits(&self) -> &[AtomicU64] {
        &self.0[BITS..]
    }

    fn pending(&self) -> &AtomicU64 {
        &self.0[PENDING]
    }
}

/// The probe's ring. It is readable when there are new marks; what it carries means nothing.
pub struct Ring {
    pub fd: BorrowedFd<'static>,
    consumed: KernelWords,
    produced: KernelWords,
}

impl Ring {
    pub fn map(fd: BorrowedFd<'static>) -> io::Result<Self> {
        let (page, words) = (page_size() as u64, page_size() / 8);
        Ok(Self {
            fd,
            consumed: KernelWords::map(fd, 0, words, true)?,
            produced: KernelWords::map(fd, page, words, false)?,
        })
    }

    pub fn drain(&self) {
        self.consumed[0].store(self.produced[0].load(Relaxed), SeqCst);
    }
}
