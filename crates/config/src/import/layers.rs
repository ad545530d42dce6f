//! Finds a tool's main file and drop-ins in several directories, as systemd's tools do.

use std::collections::BTreeMap;
use std::fs;
use std::path::{self, Path, PathBuf};

use super::notes::ImportNotes;
use crate::text::{self, FileLocation, Text};

/// Where one tool looks for its configuration.
pub struct Layers {
    /// The path of the main file, relative to each directory in `homes`.
    file: &'static str,
    /// The directories that the tool searches, relative to the root, from lowest to highest precedence.
    homes: &'static [&'static str],
    /// True if the tool reads drop-ins that are symbolic links.
    follows_links: bool,
}

pub const GENERATOR: Layers = Layers {
    file: "systemd/zram-generator.conf",
    homes: &["usr/lib", "usr/local/lib", "etc", "run"],
    follows_links: false,
};
pub const RPI_SWAP: Layers = Layers {
    file: "rpi/swap.conf",
    homes: &["usr/lib", "usr/local/lib", "run", "etc"],
    follows_links: true,
};
pub const SYSTEMD_SWAP: Layers = Layers {
    file: "systemd/swap.conf",
    homes: &["usr/lib", "run", "etc"],
    follows_links: true,
};

/// If `path` is a drop-in or a drop-in directory, returns its main file. Any other path is returned
/// unchanged.
pub fn main_file_of(path: &Path) -> PathBuf {
    let full = path::absolute(path).unwrap_or_else(|_| path.into());
    let is_drop_in = |_: &&Path| path.extension().is_some_and(|it| it == "conf" || it == "d");
    let is_directory = |it: &&Path| {
        ["zram-generator.conf.d", "swap.conf.d"]
            .iter()
            .any(|name| it.ends_with(name))
    };
    let directory = full
        .ancestors()
        .take(2)
        .find(is_directory)
        .filter(is_drop_in);
    directory.map_or(path.into(), |directory| directory.with_extension(""))
}

impl Layers {
    /// The root directory of the system that holds `main`. `None` if `main` is not in a standard location.
    pub fn root_of(&self, main: &Path) -> Option<PathBuf> {
        let full = path::absolute(main).ok()?;
        // On systems with a merged /usr, users may write /lib for /usr/lib.
        self.homes.iter().chain(&["lib"]).find_map(|home| {
            let tail = Path::new(home).join(self.file);
            let root = full.ancestors().nth(tail.iter().count());
            root.filter(|_| full.ends_with(&tail)).map(PathBuf::from)
        })
    }

    /// The main file's path in each of `homes`, or just `main` if it is not in a standard location.
    fn peers(&self, main: &Path) -> Vec<PathBuf> {
        let below = |root: PathBuf| {
            let peers = self
                .homes
                .iter()
                .map(|home| root.join(home).join(self.file));
            peers.collect()
        };
        self.root_of(main).map_or_else(|| vec![main.into()], below)
    }

    /// The existing main file with the highest precedence. `None` if no main file exists.
    pub fn file_in_force(&self, main: &Path) -> Option<PathBuf> {
        self.peers(main).into_iter().rfind(|peer| peer.exists())
    }

    /// True if the tool has a main file in any location, or any drop-in.
    pub fn has_files(&self, main: &Path) -> anyhow::Result<bool> {
        let drop_ins = self.drop_ins(main, &mut ImportNotes::default())?;
        Ok(self.file_in_force(main).is_some() || !drop_ins.is_empty())
    }

    /// Lists the drop-ins, sorted by name. Of files with the same name, the one with the highest precedence
    /// is used. A link to `/dev/null` disables that name.
    fn drop_ins(&self, main: &Path, notes: &mut ImportNotes) -> anyhow::Result<Vec<PathBuf>> {
        let mut files = BTreeMap::new();
        for peer in self.peers(main) {
            for file in text::drop_ins(&[peer.with_added_extension("d")], "conf")? {
                let name = file.file_name().unwrap_or_default().to_owned();
                if fs::read_link(&file).is_ok_and(|target| target == Path::new("/dev/null")) {
                    files.remove(&name);
                } else if file.is_file() && (self.follows_links || !file.is_symlink()) {
                    files.insert(name, file);
                } else {
                    let note =
                        "this is not a plain file, so it is skipped, as the old tool skips it";
                    notes.add(&FileLocation::whole(&file), note);
                }
            }
        }
        Ok(files.into_values().collect())
    }

    /// Calls `read` on the main file and then on each drop-in. `main` is the text at `path`, or `None` if
    /// that file is missing.
    pub fn read_each(
        &self,
        path: &Path,
        mut main: Option<Text>,
        notes: &mut ImportNotes,
        mut read: impl FnMut(&Text, &mut ImportNotes) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let is_another = |file: &PathBuf| file.canonicalize().ok() != path.canonicalize().ok();
        if let Some(other) = self.file_in_force(path).filter(is_another) {
            let mut outcome = "import that to match it";
            if main.is_none() {
                (main, outcome) = (Some(Text::read(&other)?), "so that is imported");
            }
            let note = format!("the old tool reads {} instead; {outcome}", other.display());
            notes.add(&FileLocation::whole(path), note);
        }
        if let Some(main) = main {
            read(&main, notes)?;
        }
        for file in self.drop_ins(path, notes)? {
            read(&Text::read(&file)?, notes)?;
        }
        Ok(())
    }
}
