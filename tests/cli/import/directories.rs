//! folder2ram and anything-sync-daemon, whose directories become kept directories.

use serde_json::json;

use super::{
    assert_noted, assert_old_sizes, column, import, import_text, link, sample, toml_of, tree,
};

#[test]
fn folder2ram_gives_kept_directories() {
    let imported = import(&sample("folder2ram.conf")).unwrap();
    assert_eq!(
        column(&imported, "mount_point"),
        json!(["/var/log", "/var/lib/graphs"])
    );
    assert_eq!(column(&imported, "persist"), json!([true, true]));
    assert_old_sizes(&imported, &[120, 5120]);
    let commands = ["startup", "shutdown"].map(|it| format!("systemctl disable folder2ram_{it}"));
    assert_eq!(imported["commands"], json!(commands));
}

#[test]
fn folder2rams_rows_are_read_as_people_write_them() {
    for (text, directory, size, note) in [
        ("tmpfs\t\t/a b\t\t\tsize=25%", "/a b", 2560, ""),
        ("tmpfs   /a   size=8m # logs", "/a", 10, "without two tabs"),
        (
            "tmpfs\t\t/a\t\tsize=0,mode=755",
            "/a",
            10240,
            "mode=755 is not needed",
        ),
        (
            "tmpfs\t\t/a\t\tsize=4k\ntmpfs\t\t/a/",
            "/a",
            2,
            "named twice",
        ),
        ("zram\t\t/b\ntmpfs\t\t/a", "/a", 5120, "/b is left out"),
    ] {
        let imported = import_text(text).expect(text);
        assert_eq!(column(&imported, "mount_point"), json!([directory]));
        assert_old_sizes(&imported, &[size]);
        assert_noted(&imported, &[note]);
    }
    let root = tree(&[("copy", "tmpfs\t\t/a\t\tnoexec,nr_inodes=1k,size=8M")]);
    assert!(toml_of(&root.path().join("copy")).contains("mount-options = \"defaults,noexec\"\n"));
    for (text, error) in [
        ("tmpfs\t\t/a\ntmpfs", "copy:2: this is not a row"),
        ("tmpfs\t\t/a\t\tsize=big", "copy:1: \"big\" is not a size"),
        ("tmpfs /tmp tmpfs defaults 0 0", "no settings of a tool"),
        (
            "tmpfs\t\t/tmp\t\ttmpfs defaults 0 0",
            "no settings of a tool",
        ),
    ] {
        assert!(import_text(text).unwrap_err().contains(error), "{text}");
    }
}

#[test]
fn anything_sync_daemon_gives_kept_directories() {
    let expected = json!(["/srv/wiki", "/var/lib/meter"]);
    let imported = import(&sample("asd.conf")).unwrap();
    assert_eq!(column(&imported, "mount_point"), expected);
    assert_eq!(column(&imported, "persist"), json!([true, true]));
    assert_eq!(imported["commands"][0], "systemctl disable asd");
    for text in [
        "WHATTOSYNC=(\n  '/srv/wiki' # it's (very) busy\n#'/old'\n  \"/var/lib/meter/\"\n)\nUSE_BACKUPS=no",
        "WHATTOSYNC=(/srv/wiki \\\n /var/lib/meter) # two",
        "TOP=/srv\nWHATTOSYNC=(/old)\nWHATTOSYNC=(${TOP}/wiki)\nWHATTOSYNC+=('/var/lib/meter')",
    ] {
        assert_eq!(
            column(&import_text(text).expect(text), "mount_point"),
            expected
        );
    }
    assert_old_sizes(&import_text("WHATTOSYNC=()").unwrap(), &[]);
    for (text, error) in [
        ("WHATTOSYNC=(/home/*/.cache)", "only a shell"),
        ("WHATTOSYNC=(\"$HOME/a\")", "only a shell"),
        (
            "WHATTOSYNC=('/a'\n'/b'",
            "copy:1: WHATTOSYNC: the list's bracket",
        ),
        ("WHATTOSYNC=('/a', '/b')", "without commas"),
    ] {
        assert!(import_text(text).unwrap_err().contains(error), "{text}");
    }
}

#[test]
fn only_an_enabled_tools_directories_are_imported() {
    let root = tree(&[
        ("run/systemd/system/.keep", ""),
        ("etc/folder2ram/folder2ram.conf", "tmpfs\t\t/a"),
        ("etc/asd.conf", "WHATTOSYNC=(/b)"),
    ]);
    for (service, expected) in [
        ("folder2ram_startup", json!(["/a"])),
        ("asd", json!(["/a", "/b"])),
    ] {
        link(
            &root,
            &format!("etc/systemd/system/basic.target.wants/{service}.service"),
            "/some.service",
        );
        assert_eq!(
            column(&import(root.path()).unwrap(), "mount_point"),
            expected
        );
    }
}
