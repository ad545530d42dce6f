//! Finds out which function of the running kernel to probe, and how the probe can recognise our swap area.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use anyhow::{Context, ensure};
use denseram_linux::btf::Btf;
use denseram_linux::{bpf, machine};

/// A kernel function that is called for freed swap slots, before the kernel can reuse them. Each variant
/// lists the function's arguments. The first variant that the kernel has in a known form is used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    /// Up to Linux 6.17: the swap type, the first slot and the last slot.
    ShadowRange,
    /// Linux 6.18 and 6.19: a swap entry and a count of slots.
    ShadowCount,
    /// From Linux 7.0, and only with BTF: the swap area, one of its clusters, the first slot within that
    /// cluster, and a count of slots.
    Cluster(ClusterLayout),
    /// Linux 6.9 to 7.3: one swap entry. It is called even with zswap off. Before Linux 6.15 it misses
    /// large folios.
    Zswap,
}

/// Offsets and sizes in the kernel's structures, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClusterLayout {
    pub area_type: u32,
    pub area_clusters: u32,
    pub cluster: u32,
    pub table: u32,
}

impl Hook {
    pub fn function(self) -> &'static CStr {
        match self {
            Self::ShadowRange => c"clear_shadow_from_swap_cache",
            Self::ShadowCount => c"__swap_cache_clear_shadow",
            Self::Cluster(_) => c"__swap_cluster_free_entries",
            Self::Zswap => c"zswap_invalidate",
        }
    }

    /// True if calls for one swap area never overlap on kernels whose BPF lacks an atomic OR. Those kernels
    /// hold the area's lock during this hook.
    pub fn is_serialised(self) -> bool {
        self == Self::ShadowRange
    }

    /// True if the function's parameter types, as BTF names them, are the ones that we expect. A pointer's
    /// type has an empty name.
    fn takes(self, parameters: &[&str]) -> bool {
        let is_long = |name| ["long unsigned int", "unsigned long"].contains(name);
        match (self, parameters) {
            (Self::ShadowRange, ["int", first, last]) => is_long(first) && is_long(last),
            (Self::ShadowCount, ["swp_entry_t", "int"])
            | (Self::Cluster(_), ["", "", "unsigned int", "unsigned int"])
            | (Self::Zswap, ["swp_entry_t"]) => true,
            _ => false,
        }
    }

    /// True if the kernel `version` alone proves that the function has the parameters that we expect. Linux
    /// 7.4 changes the parameters of zswap's function and calls it for live slots too, so it must never be
    /// used there.
    fn is_known_in(self, version: (u32, u32)) -> bool {
        match self {
            Self::ShadowRange => version < (6, 18),
            Self::ShadowCount => ((6, 18)..(7, 0)).contains(&version),
            Self::Cluster(_) => false,
            Self::Zswap => ((6, 9)..(7, 4)).contains(&version),
        }
    }
}

/// How the probe tells our swap area from others. The hook gets only a swap type (the area's index in the
/// kernel), and the kernel reuses those numbers.
#[derive(Clone, Copy)]
pub enum AreaIdentity {
    /// On every call, the probe follows pointers from the swap type to the area's block device. This needs
    /// BTF, and the address of the kernel's array of `areas`. `path` holds the offsets that lead from an
    /// area to its file, then its inode, then its device number.
    Followed { areas: u64, path: [u32; 3] },
    /// A second probe, on `function`, sees every swapon. Our swapon arms the first probe with our swap
    /// type. Any other swapon that takes the same type disarms it.
    Learned { function: &'static CStr },
}

/// Functions that swapon calls before the area has a slot in use. Each takes the swap type as its first
/// argument.
const SWAPON_FUNCTIONS: [&CStr; 3] = [
    c"init_swap_address_space",
    c"zswap_swapon",
    c"swap_cgroup_swapon",
];
const AREAS: &CStr = c"swap_info";

#[derive(Clone, Copy)]
pub struct Kernel {
    pub(super) arguments: [i16; 4],
    pub(super) hook: Hook,
    pub(super) identity: AreaIdentity,
}

impl Kernel {
    pub fn examine() -> anyhow::Result<Self> {
        let arguments =
            bpf::ARGUMENTS.context("the probe is written for x86-64 and aarch64 only")?;
        ensure!(
            std::fs::exists(bpf::KPROBE_SOURCE)?,
            "the kernel has no kprobes; use one with CONFIG_KPROBE_EVENTS and CONFIG_BPF_EVENTS"
        );
        let btf = Btf::of_kernel().ok();
        let cluster = btf.as_ref().and_then(cluster_layout).map(Hook::Cluster);
        let hooks = [
            Some(Hook::ShadowRange),
            Some(Hook::ShadowCount),
            cluster,
            Some(Hook::Zswap),
        ];
        let hooks = hooks.into_iter().flatten();
        let wanted = hooks
            .clone()
            .map(Hook::function)
            .chain(SWAPON_FUNCTIONS)
            .chain([AREAS]);
        let symbols = Symbols::read(&Vec::from_iter(wanted))
            .context("cannot read /proc/kallsyms; use a kernel with CONFIG_KALLSYMS")?;

        let is_known = |hook: &Hook| match &btf {
            Some(btf) => btf
                .parameters(&hook.function().to_string_lossy())
                .is_some_and(|found| hook.takes(&found)),
            None => hook.is_known_in(machine::kernel_version()),
        };
        let mut present = hooks.filter(|hook| symbols.address(hook.function()).is_some());
        let hook = present.find(is_known).context(
            "this kernel frees swap slots in a way that denseram does not know; use one with \
             CONFIG_DEBUG_INFO_BTF or CONFIG_ZSWAP, or try a newer denseram",
        )?;
        let followed = || {
            let areas = symbols.address(AREAS).filter(|&address| address != 0)?;
            let offset = |structure, member| btf.as_ref()?.offset_of(structure, member);
            let path = [
                offset("swap_info_struct", "swap_file")?,
                offset("file", "f_inode")?,
                offset("inode", "i_rdev")?,
            ];
            Some(AreaIdentity::Followed { areas, path })
        };
        let learned = || {
            let function = SWAPON_FUNCTIONS
                .into_iter()
                .find(|name| symbols.address(name).is_some())?;
            Some(AreaIdentity::Learned { function })
        };
        let identity = followed().or_else(learned).context(
            "the probe cannot tell this device from other swap areas; use a kernel with CONFIG_ZSWAP (zswap itself may stay off)",
        )?;
        Ok(Self {
            arguments,
            hook,
            identity,
        })
    }
}

fn cluster_layout(btf: &Btf) -> Option<ClusterLayout> {
    Some(ClusterLayout {
        area_type: btf.offset_of("swap_info_struct", "type")?,
        area_clusters: btf.offset_of("swap_info_struct", "cluster_info")?,
        cluster: btf.size_of("swap_cluster_info")?,
        table: btf.size_of("swap_table")?,
    })
}

/// The addresses of selected kernel symbols. They are 0 if `kernel.kptr_restrict` hides them.
struct Symbols(Vec<(&'static CStr, u64)>);

impl Symbols {
    fn read(wanted: &[&'static CStr]) -> io::Result<Self> {
        let mut table = BufReader::with_capacity(64 << 10, File::open("/proc/kallsyms")?);
        let (mut found, mut line) = (Vec::new(), Vec::new());
        while table.read_until(b'\n', &mut line)? > 0 {
            // A line has the address, a letter for the kind of symbol, and the name.
            if let Some((address, name)) = line
                .trim_ascii_end()
                .split_at_checked("0123456789abcdef T ".len())
                && let Some(&name) = wanted.iter().find(|wanted| wanted.to_bytes() == name)
                && let Ok(address) =
                    u64::from_str_radix(&String::from_utf8_lossy(&address[..16]), 16)
            {
                found.push((name, address));
            }
            line.clear();
        }
        Ok(Self(found))
    }

    /// The address of the symbol `name`. `None` if no symbol, or more than one, has that name.
    fn address(&self, name: &CStr) -> Option<u64> {
        let mut named = self.0.iter().filter(|(found, _)| *found == name);
        named
            .next()
            .filter(|_| named.next().is_none())
            .map(|&(_, address)| address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_zswap_function_of_linux_7_4_is_never_taken() {
        assert!(Hook::Zswap.takes(&["swp_entry_t"]) && Hook::Zswap.is_known_in((7, 3)));
        assert!(!Hook::Zswap.takes(&["int", "long unsigned int", "long unsigned int"]));
        let hooks = [
            Hook::ShadowRange,
            Hook::ShadowCount,
            Hook::Cluster(ClusterLayout::default()),
            Hook::Zswap,
        ];
        assert!(!hooks.iter().any(|hook| hook.is_known_in((7, 4))));
    }
}
