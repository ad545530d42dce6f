//! The verbs that make, change and end a device, through the real program.

#[path = "../common/mod.rs"]
mod common;
mod control;
mod create;
mod directories;
mod doubt;
mod estimate;
mod full;
mod kept;
mod limits;
mod live;
mod mounts;
mod refusals;
mod revival;
mod trainer;
mod upgrade;

use std::fs;

use common::Sandbox;

/// Fails if a device called `name` has left a file, a process, a mount or a loop device.
/// Loop devices are the machine's, so no other test may use that name.
#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox, name: &str) {
    assert_eq!(sandbox.leftovers(), [""; 0]);
    let mentions = |directory, file, words: &str| {
        let entries = fs::read_dir(directory).unwrap().flatten();
        entries
            .flat_map(|entry| fs::read(entry.path().join(file)))
            .any(|text| String::from_utf8_lossy(&text).contains(words))
    };
    let label = format!("denseram-{name}-");
    assert!(!mentions("/sys/block", "loop/backing_file", &label));
    assert!(!mentions("/proc", "cmdline", &sandbox.path("run")));
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(!mounts.contains(&sandbox.path("")), "{mounts}");
}
