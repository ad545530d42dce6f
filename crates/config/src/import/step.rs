//! The steps that turn an old tool off, and the shell commands that perform them.

use std::path::{Path, PathBuf};

use crate::text::printable;

const GENERATORS: &str = "/etc/systemd/system-generators";

/// One change to the system. No step unmounts anything, and only `DeleteSwapFile` cannot be undone.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Disables a systemd unit, and stops it too if `stops` is true.
    DisableUnit {
        name: &'static str,
        stops: bool,
    },
    /// Takes the OpenRC service of this name out of every runlevel.
    DisableInitScript(&'static str),
    /// Masks the systemd generator of this name.
    MaskGenerator(&'static str),
    AppendLine {
        file: PathBuf,
        line: &'static str,
    },
    /// Adds `.off` to the name of a file.
    SetAside(PathBuf),
    /// Comments out the zram lines of `/etc/fstab`, and keeps the old file as `/etc/fstab.zram`.
    CommentOutFstab,
    SwapOff(PathBuf),
    /// Turns off every zram swap device. It is for tools whose device numbers are not fixed.
    SwapOffAllZram,
    /// Turns a swap file off and deletes it, because denseram refuses a backing store that holds other data.
    DeleteSwapFile(PathBuf),
}

impl Step {
    /// The step to take if a reboot follows anyway. Turning swap off is then needless, and could use up RAM.
    pub(super) fn before_a_reboot(&self) -> Option<Self> {
        match *self {
            Self::DisableUnit { name, .. } => Some(Self::DisableUnit { name, stops: false }),
            Self::SwapOff(_) | Self::SwapOffAllZram => None,
            _ => Some(self.clone()),
        }
    }

    /// The shell commands that perform this step, one line each.
    pub fn commands(&self) -> Vec<String> {
        let command = match self {
            Self::DisableUnit { name, stops: true } => format!("systemctl disable --now {name}"),
            Self::DisableUnit { name, .. } => format!("systemctl disable {name}"),
            Self::DisableInitScript(name) => format!("rc-update --all delete {name}"),
            Self::MaskGenerator(name) => {
                return vec![
                    format!("mkdir -p {GENERATORS}"),
                    format!("ln -sf /dev/null {GENERATORS}/{name}"),
                ];
            }
            Self::AppendLine { file, line } => {
                // The file may lack its last line break.
                format!(r"printf '\n{line}\n' >>{}", quoted(file))
            }
            Self::SetAside(file) => format!("mv {0} {0}.off", quoted(file)),
            Self::CommentOutFstab => {
                r"sed -i.zram -E 's,^\s*(/dev/|LABEL=)zram,#&,' /etc/fstab".into()
            }
            Self::SwapOff(device) => format!("swapoff {}", quoted(device)),
            Self::SwapOffAllZram => "swapoff $(grep -o '^/dev/zram[0-9]*' /proc/swaps)".into(),
            Self::DeleteSwapFile(file) => {
                format!("swapoff {0} 2>/dev/null; rm -f {0}", quoted(file))
            }
        };
        vec![command]
    }
}

/// Quotes `path` as one shell word on one line.
pub fn quoted(path: &Path) -> String {
    shlex::try_quote(&printable(&path.to_string_lossy())).map_or_else(|_| "''".into(), String::from)
}
