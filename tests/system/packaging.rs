//! The package's units and scripts, on machines that are imitated in a private mount namespace.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use crate::support::installed::require_program;
use crate::support::program::succeed;
use crate::support::root::require_root;

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");

/// Runs `script` with an empty `/run`, apart from the directory that shows that systemd is running.
fn on_imitated_machine(script: &str) -> Command {
    require_root();
    let script = format!("mount -t tmpfs none /run; mkdir -p /run/systemd/system; {script}");
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", &script, "sh"]);
    command
}

#[test]
fn the_units_start_on_wsl_but_in_no_other_container_as_root() {
    require_program("systemd-analyze");
    let script = r#"echo "$KIND" >/run/systemd/container
        if systemd-analyze condition "$@"; then echo starts; else echo skipped; fi"#;
    for unit in ["denseram.service", "denseram-swap.service"] {
        let text = fs::read_to_string(format!("{PACKAGING}/systemd/{unit}")).unwrap();
        let conditions = Vec::from_iter(text.lines().filter(|it| it.starts_with("Condition")));
        for (kind, expected) in [("wsl", "starts"), ("lxc", "skipped"), ("docker", "skipped")] {
            let said = succeed(
                on_imitated_machine(script)
                    .env("KIND", kind)
                    .args(&conditions),
            );
            assert!(said.ends_with(expected), "{unit} in {kind}: {said}");
        }
    }
}

#[test]
fn removing_the_package_stops_the_services_through_debians_helper_as_root() {
    let mocks = TempDir::new().unwrap();
    for name in ["systemctl", "deb-systemd-invoke"] {
        let path = mocks.path().join(name);
        fs::write(&path, format!("#!/bin/sh\necho {name} \"$@\"\n")).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }
    let calls = |action| {
        let mut prerm = on_imitated_machine(r#"PATH=$1 /bin/sh "$2/debian/prerm" "$3""#);
        succeed(prerm.arg(mocks.path()).args([PACKAGING, action]))
    };
    assert_eq!(
        calls("remove"),
        "deb-systemd-invoke stop denseram.service denseram-swap.service"
    );
    assert_eq!(calls("upgrade"), "");
}

#[test]
fn removing_the_package_after_a_switch_holds_the_old_directories_back_as_root() {
    let script = r#"mount -t tmpfs none /etc; mkdir /etc/denseram.switch; eval "$2"
        PATH=/none /bin/sh "$1/debian/prerm" remove; find /run -name 'denseram*'"#;
    let in_run = |prepare| succeed(on_imitated_machine(script).args([PACKAGING, prepare]));
    assert_eq!(in_run("true"), "");
    assert_eq!(
        in_run("ln -s /usr/bin/denseram /etc/denseram.switch/on"),
        "/run/denseram.switch-awaits-reboot"
    );
}
