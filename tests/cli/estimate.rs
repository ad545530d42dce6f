//! `denseram estimate` on a directory tree.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::Value;

use crate::support::noise::noise;
use crate::support::sandbox::{MIB, Sandbox};

#[test]
fn a_tree_counts_each_page_once_and_random_data_saves_no_ram() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("tree/deep")).unwrap();
    let sparse = File::create(sandbox.path("tree/deep/sparse")).unwrap();
    sparse.write_all_at(&noise(4 * MIB), 1 << 30).unwrap();
    fs::hard_link(sandbox.path("tree/deep/sparse"), sandbox.path("tree/again")).unwrap();
    std::os::unix::fs::symlink("..", sandbox.path("tree/up")).unwrap();
    fs::write(sandbox.path("tree/small"), "x").unwrap();
    let estimated: Value =
        serde_json::from_str(&sandbox.run(&["estimate", "--json", "tree"])).unwrap();
    assert_eq!(estimated["data_bytes"], 4 * MIB + 4096);
    assert!(estimated["notes"].to_string().contains("1 GiB of holes"));
    let shown = sandbox.run(&["estimate", "tree"]);
    assert!(shown.ends_with("neither would save RAM."), "{shown}");

    sandbox.refuse(&["estimate", "absent"], 1, "cannot read absent");
    sandbox.refuse(&["estimate", "/dev/zero"], 1, "is not a file");
    sandbox.refuse(&["estimate", "tree", "--size", "1M"], 1, "raise --size");
    sandbox.refuse(&["estimate", "--pid", "4194305"], 1, "no process 4194305");
    sandbox.refuse(
        &["estimate", "--cgroup", "absent.slice"],
        1,
        "absent.slice; `systemctl show",
    );
    sandbox.refuse(&["estimate", "--ram", "8"], 2, "--ram");
}
