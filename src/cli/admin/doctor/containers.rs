//! Looks for containers and services whose memory limit does not cover their swap.
//!
//! The kernel charges a compressed page to our device, and not to the cgroup that it came from. So only a limit on
//! swap keeps a cgroup from filling the machine's RAM.

use std::path::Path;

use denseram_linux::cgroup;

use super::finding::{Finding, Grade};

/// `None` if every memory limit in the cgroup tree at `top` comes with a limit on swap.
pub fn examine(top: &Path) -> Option<Finding> {
    let has = |directory: &Path, limit| cgroup::read_number(directory, limit).is_some();
    let mut unbounded = cgroup::descendants(top);
    unbounded.retain(|directory| {
        has(directory, "memory.max") && !directory.ancestors().any(|it| has(it, "memory.swap.max"))
    });
    let first = unbounded.first()?.strip_prefix(top).ok()?.display();
    let others = match unbounded.len() - 1 {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    let text =
        format!("/{first}{others} has no limit on swap, so its compressed pages can fill RAM");
    let remedy = "Give a container --memory-swap, and a service MemorySwapMax=.";
    Some(Finding::new("memory limits", Grade::Warning, text).remedy(remedy))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_memory_limit_needs_a_swap_limit_beside_or_above_it() {
        let top = tempfile::tempdir().unwrap();
        let report_with = |cgroup: &str, memory, swap| {
            let directory = top.path().join(cgroup);
            fs::create_dir(&directory).unwrap();
            fs::write(directory.join("memory.max"), memory).unwrap();
            fs::write(directory.join("memory.swap.max"), swap).unwrap();
            examine(top.path()).map(|finding| finding.text)
        };
        assert_eq!(report_with("free", "max\n", "max\n"), None);
        assert_eq!(report_with("pod", "8192\n", "0\n"), None);
        assert_eq!(report_with("pod/inner", "4096\n", "max\n"), None);
        let said = report_with("free/job", "4096\n", "max\n").unwrap();
        assert!(said.starts_with("/free/job has no limit"), "{said}");
    }
}
