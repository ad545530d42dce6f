//! What the running kernel offers a probe.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader};

use anyhow::{Context, ensure};

use crate::sys::btf::Btf;
use crate::sys::{bpf, machine};

/// A function that the kernel calls for slots that it frees, before it can use them again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    /// Up to Linux 6.17: the type, the first slot and the last.
    ShadowRange,
    /// Linux 6.18 and 6.19: a swap entry and a count.
    ShadowCount,
    /// From Linux 7.0: the area, a cluster of it, the first slot in that, and a count.
    Cluster(ClusterLayout),
    /// One swap entry, even with zswap off. Before Linux 6.15 it misses large folios.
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

    /// Whether, on kernels that lack an atomic or, the area's lock is held over each call.
    pub fn is_serialised(self) -> bool {
        self == Self::ShadowRange
    }

    /// Whether BTF shows the form that we know. Pointers have no name there.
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

    /// Whether that form is certain without BTF. Linux 7.4 gives zswap's function other
    /// parameters, and calls it for live slots too.
    fn is_known_in(self, version: (u32, u32)) -> bool {
        match self {
            Self::ShadowRange => version < (6, 18),
            Self::ShadowCount => ((6, 18)..(7, 0)).contains(&version),
            Self::Cluster(_) => false,
            Self::Zswap => ((6, 9)..(7, 4)).contains(&version),
        }
    }
}

/// How the probe knows our swap type, since the numbers are reused.
#[derive(Clone, Copy)]
pub enum Identity {
    /// At each call it follows the type to the area's block device. This needs BTF and the address
    /// of the array of `areas`. The `path` leads from an area to its file, inode and device number.
    Followed { areas: u64, path: [u32; 3] },
    /// A second probe sees every swapon. Ours arms the first, and another that takes the type
    /// disarms it.
    Learned { function: &'static CStr },
}

/// Each takes the type first, and runs in swapon before the area has a slot in use.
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
    pub(super) identity: Identity,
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
            Some(Identity::Followed { areas, path })
        };
        let learned = || {
            let function = SWAPON_FUNCTIONS
                .into_iter()
                .find(|name| symbols.address(name).is_some())?;
            Some(Identity::Learned { function })
        };
        let identity = followed().or_else(learned).context(
            "the probe cannot tell our swap from others'; use a kernel with CONFIG_ZSWAP (zswap itself may stay off)",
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

/// Some of the kernel's own symbols. Their addresses are 0 if `kernel.kptr_restrict` hides them.
struct Symbols(Vec<(&'static CStr, u64)>);

impl Symbols {
    fn read(wanted: &[&'static CStr]) -> io::Result<Self> {
        let mut table = BufReader::with_capacity(64 << 10, File::open("/proc/kallsyms")?);
        let (mut found, mut line) = (Vec::new(), Vec::new());
        while table.read_until(b'\n', &mut line)? > 0 {
            // The address, a letter for the kind, and the name.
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

    /// `None` unless exactly one has that name.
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
