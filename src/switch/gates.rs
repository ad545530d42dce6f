//! The files that make a boot start either the old tools or denseram, depending on the mark.

use std::path::{Path, PathBuf};

use super::change::{Change, Content};

/// denseram starts while this exists, and the old tools start while it does not. It is a link to the program,
/// and the gates follow links, so the old tools also come back if the program is removed. It is in `/etc`
/// because generators run before `/var` is mounted.
pub const MARK: &str = "/etc/denseram.switch/on";

/// While this exists, no service that mounts directories may start. It lasts until the next boot.
///
/// Starting any service also starts whatever the early boot targets want. Without this file, one set-up could
/// therefore mount its `/var/log` on top of the other's.
pub const AWAITS_REBOOT: &str = "/run/denseram.switch-awaits-reboot";

pub const GENERATORS: &str = "/etc/systemd/system-generators";
const HEADING: &str = "# Written by `denseram switch`. `denseram switch --undo` takes it away.";

/// The gates of denseram's own services.
pub fn of_denseram() -> [Change; 2] {
    [
        of_unit("denseram-swap.service", MARK, false),
        of_unit("denseram.service", MARK, true),
    ]
}

pub fn of_old_unit(unit: &str, has_directories: bool) -> Change {
    of_unit(unit, &format!("!{MARK}"), has_directories)
}

fn of_unit(unit: &str, condition: &str, has_directories: bool) -> Change {
    let mut text = format!("{HEADING}\n[Unit]\nConditionPathExists={condition}\n");
    if has_directories {
        text += &format!("ConditionPathExists=!{AWAITS_REBOOT}\n");
    }
    let path = format!("/etc/systemd/system/{unit}.d/denseram-switch.conf");
    Change::new_file(path, text, 0o644)
}

/// systemd runs a generator in `/etc` instead of the `packaged` one of the same name.
pub fn of_generator(name: &str, packaged: &Path) -> Change {
    let packaged = packaged.display();
    let text = format!(
        "#!/bin/sh\n{HEADING}\n[ -e {MARK} ] || [ ! -x {packaged} ] || exec {packaged} \"$@\"\n"
    );
    Change::new_file(format!("{GENERATORS}/{name}"), text, 0o755)
}

/// `file` is read by a shell, and `assignment` turns the old tool's swap off.
pub fn of_shell_file(file: PathBuf, assignment: &str) -> Change {
    let text = format!("\n{HEADING}\ntest ! -e {MARK} || {assignment}\n");
    Change {
        path: file,
        content: Content::Appended { text },
    }
}
