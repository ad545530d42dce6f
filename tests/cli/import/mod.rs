//! `denseram import` on zram's files, as they are shipped and as people edit them.

mod defaults;
mod directories;
mod files;
mod systems;
mod zram_init;

use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::cargo::cargo_bin_cmd;
use serde_json::Value;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

fn tree(files: &[(&str, &str)]) -> TempDir {
    let root = TempDir::new().unwrap();
    for (name, content) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    root
}

fn link(root: &TempDir, name: &str, target: &str) {
    let path = root.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(target, path).unwrap();
}

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures/zram")
        .join(name)
}

fn toml_of(file: &Path) -> String {
    let output = cargo_bin_cmd!("denseram")
        .args(["import", "--ram=8G"])
        .arg(file)
        .unwrap();
    String::from_utf8(output.stdout).unwrap()
}

fn import_text(text: &str) -> Result<Value, String> {
    import_named("copy", text)
}

fn import_named(name: &str, text: &str) -> Result<Value, String> {
    import(&tree(&[(name, text)]).path().join(name))
}

/// Imports a file for a machine with 8 GiB of RAM. Returns the JSON output, or the error message.
fn import(file: &Path) -> Result<Value, String> {
    import_with(file, &[])
}

fn import_with(file: &Path, flags: &[&str]) -> Result<Value, String> {
    let mut command = cargo_bin_cmd!("denseram");
    let output = command
        .args(["import", "--ram=8G", "--json"])
        .args(flags)
        .arg(file)
        .output()
        .unwrap();
    if output.status.success() {
        return Ok(serde_json::from_slice(&output.stdout).unwrap());
    }
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    Err(String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
fn assert_old_sizes(imported: &Value, mebibytes: &[u64]) {
    let expected = Value::from_iter(mebibytes.iter().map(|count| count * MIB));
    assert_eq!(
        column(imported, "imported_size_bytes"),
        expected,
        "{imported:#}"
    );
}

fn column(imported: &Value, field: &str) -> Value {
    imported["devices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|device| device[field].clone())
        .collect()
}

fn assert_noted(imported: &Value, notes: &[&str]) {
    let all = imported["notes"].to_string();
    for note in notes {
        assert!(all.contains(note), "{note} is not in {all}");
    }
}
