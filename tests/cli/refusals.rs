//! Each mistake has its own message and exit status, and creates nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::sandbox::{MIB, Sandbox, assert_nothing_is_left, words};

#[test]
fn a_mistake_on_the_command_line_is_a_usage_error() {
    let sandbox = Sandbox::new();
    let long = format!("create {} --size 8M", "n".repeat(33));
    for (line, message) in [
        ("create ../up --size 8M", "not a device name"),
        ("create .hidden --size 8M", "not a device name"),
        (&long, "not a device name"),
        ("status a/b", "not a device name"),
        ("create", "--size"),
        ("create --size lots", "not a size"),
        ("create --size -1G", "not a size"),
        ("create --size 512", "a number with no unit is bytes"),
        ("create --size 5T", "from 1 MiB to 4 TiB"),
        ("create --size 8M --limit 1,5G", "not a size"),
        ("create --size 8M --algorithm gzip", "not an algorithm"),
        ("create --size 8M --algorithm zstd:20", "levels are 1 to 19"),
        ("create --size 8M --mount a --nbd b", "cannot be used with"),
        (
            "create --size 8M --attach fuse --nbd b",
            "cannot be used with",
        ),
        ("create --size 8M --priority 5", "--swap"),
        ("create --size 8M --write-budget 1G", "--backing"),
        ("create --size 8M --force", "--backing"),
        ("set disk", "--limit"),
        ("writeback disk --idle soon", "write it like 30s"),
        ("writeback disk --idle 1h --all", "cannot be used with"),
    ] {
        sandbox.refuse(&words(line), 2, message);
    }
    assert_eq!(sandbox.leftovers(), [""; 0]);
}

#[test]
fn a_name_or_path_in_use_is_refused_and_unharmed() {
    let sandbox = Sandbox::new();
    let device = sandbox.export("taken", &["--size", "2M"]);
    fs::write(sandbox.path("notes"), "mine").unwrap();
    let worker = device.figure("worker_pid");
    for (line, message) in [
        ("taken --nbd other.sock", "the name taken is taken"),
        ("other --nbd taken.sock --backing flash", "taken.sock"),
        ("other --nbd notes", "notes"),
        (
            "other --nbd other.sock --limit 1M",
            "leaves no room for data",
        ),
    ] {
        sandbox.refuse(&words(&format!("create --size 8M {line}")), 1, message);
    }
    assert_eq!(device.figure("size_bytes"), 2 * MIB);
    assert_eq!(device.figure("worker_pid"), worker);
    assert_eq!(fs::read_to_string(sandbox.path("notes")).unwrap(), "mine");
    for (file, stays) in [
        ("taken.sock", true),
        ("other.sock", false),
        ("flash", false),
    ] {
        assert_eq!(fs::exists(sandbox.path(file)).unwrap(), stays, "{file}");
    }
    device.run("remove", &[]);
    assert_nothing_is_left(&sandbox, "taken");
}

#[test]
fn a_runtime_directory_that_others_can_write_to_is_refused() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("run")).unwrap();
    fs::set_permissions(sandbox.path("run"), fs::Permissions::from_mode(0o777)).unwrap();
    let create = words("create --size 8M --nbd disk.sock");
    sandbox.refuse(&create, 1, "others can write to it");
    assert_eq!(sandbox.leftovers(), [""; 0]);
}
