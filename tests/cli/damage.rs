//! Exports whose processes are dead, or whose files in the runtime directory are damaged or missing.

use std::fs;

use crate::support::sandbox::{Sandbox, assert_nothing_is_left, eventually, has_segment};

#[test]
fn a_damaged_record_frees_its_name_only_once_the_device_has_ended() {
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let path = sandbox.path("run/disk.json");
    let record = fs::read(&path).unwrap();
    fs::write(&path, "").unwrap();
    sandbox.refuse(&["remove", "disk"], 1, "record is damaged");
    sandbox.refuse(
        &["create", "disk", "--size", "8M", "--nbd", "b.sock"],
        1,
        "is taken",
    );
    fs::write(&path, &record).unwrap();
    device.run("remove", &[]);

    for remains in [&b""[..], &record[..40], &[0; 300], &[0xff; 9]] {
        fs::write(&path, remains).unwrap();
        sandbox.refuse(
            &["status", "disk"],
            1,
            "`denseram remove disk` frees the name",
        );
        sandbox.run(&["remove", "disk"]);
        assert_eq!(sandbox.leftovers(), [""; 0]);
        fs::write(&path, remains).unwrap();
        sandbox.export("disk", &["--size", "8M"]).run("remove", &[]);
    }
}

#[test]
fn remove_refuses_if_it_cannot_ask_an_export_about_its_clients() {
    let sandbox = Sandbox::new();
    let device = sandbox.export("disk", &["--size", "8M"]);
    let [socket, aside] = ["run/disk.ctl", "aside"].map(|name| sandbox.path(name));
    fs::rename(&socket, &aside).unwrap();
    sandbox.refuse(&["remove", "disk"], 1, "cannot tell whether disk is in use");
    fs::rename(&aside, &socket).unwrap();
    assert_eq!(device.figure("restarts"), 0);
}

#[test]
fn a_dead_device_is_shown_and_can_be_freed() {
    let sandbox = Sandbox::new();
    let device = sandbox.export("shown", &["--size", "8M"]);
    let region = device.region();
    device.kill_all();
    let printed =
        |verb| String::from_utf8(sandbox.command(&[verb]).output().unwrap().stdout).unwrap();
    assert!(
        printed("list").contains("shown auto            8M"),
        "{}",
        printed("list")
    );
    assert!(printed("doctor").contains("denseram recover shown"));

    let [record, aside] = ["run/shown.json", "aside"].map(|name| sandbox.path(name));
    fs::rename(&record, &aside).unwrap();
    assert!(printed("doctor").contains(&format!("ipcrm -m {region}\n")));
    fs::rename(&aside, &record).unwrap();
    device.run("remove", &[]);
    eventually("the region is freed", || !has_segment(&region));
    assert_nothing_is_left(&sandbox, "shown");
}

#[test]
fn a_dead_devices_backing_store_is_not_given_to_another() {
    let sandbox = Sandbox::new();
    sandbox
        .export("first", &["--size=8M", "--backing=flash"])
        .kill_all();
    let second = [
        "create",
        "second",
        "--size=8M",
        "--nbd=second.sock",
        "--backing=flash",
    ];
    sandbox.refuse(&second, 1, "in use by the denseram device first");
}
