//! Fills a new file system in RAM with the files of the directory underneath, and writes the first index.
//!
//! The *index* describes the tree at the last sync, with one *row* for each inode in RAM. The loaded files
//! become the *copies* that later syncs update. A *stamp* is a hash of a ctime, by which a sync notices a
//! change on either side. A *passed* path stays underneath, and gets only an empty mount point in RAM.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use denseram_linux::inode_table::Inode;
use rustix::fs::{AtFlags, CWD, OFlags, linkat};

use super::contents::Contents;
use super::freeze::wait_for_tick;
use super::index::{Link, Synced};
use super::inode::{Attributes, Template};
use super::ram::Ram;
use super::table::Table;
use super::tree::{Node, Visit, find_in, path_to, reopen, walk};
use super::underneath::{Disk, RenameDomain};

/// How many times room is made for one operation before the load gives up.
const ROOM_ATTEMPTS: usize = 4;

pub struct Loader<'a> {
    pub disk: &'a Disk,
    pub ram: &'a Ram,
    pub seed: u64,
    pub index: Table<Synced>,
    /// The paths that stay underneath. The load adds each directory in another [`RenameDomain`], because a
    /// sync could not move files into it.
    pub passed: BTreeSet<PathBuf>,
    /// Has the data written so far compressed, and the free space counted again. The argument is true before
    /// the last try.
    pub make_room: &'a dyn Fn(bool) -> anyhow::Result<()>,
}

impl Loader<'_> {
    pub fn load(&mut self) -> anyhow::Result<()> {
        let (disk, top) = (&self.disk.root.0, RenameDomain::of(&self.disk.root.0)?);
        ensure!(
            !top.ignores_case,
            "it ignores the case of names, so two files in RAM could have one copy; choose another directory"
        );
        let root = Inode::of(self.ram.top.as_fd())?;
        self.index.put(root, 0, &Synced::top(), &[])?;
        // `directory` is the directory in RAM that is being filled, and `above` has its ancestors.
        let (mut above, mut directory) = (Vec::new(), (root, self.ram.top.try_clone()?));
        // The files with hard links, by their device and inode number underneath. The value is the inode in
        // RAM, and its names after the first.
        let mut shared = BTreeMap::<_, (Inode, Vec<Link>)>::new();
        walk(disk, |visit, path| {
            let mut take = || match visit {
                Visit::Leave {
                    directory: left, ..
                } => {
                    // Set a directory's attributes last. Otherwise its files would inherit its default ACL,
                    // and creating them would change its times again.
                    self.copy_attributes(left, &directory.1)?;
                    let inode = above.pop().unwrap_or(root);
                    directory = (inode, self.find(&inode)?);
                    anyhow::Ok(false)
                }
                Visit::Entry { parent, name, node } => {
                    let link = Link {
                        parent: directory.0.number,
                        name: name.into(),
                    };
                    let found = find_in(parent, name, OFlags::empty())?;
                    if node.is_directory() && RenameDomain::of(&found)? != top {
                        self.passed.insert(path.into());
                    }
                    let is_passed = self.passed.contains(Path::new(path));
                    if let Some((inode, links)) = shared
                        .get_mut(&(node.device, node.number))
                        .filter(|_| !is_passed)
                    {
                        let first = self.find(inode)?;
                        self.retrying(|| {
                            Ok(linkat(
                                CWD,
                                path_to(&first),
                                &directory.1,
                                name,
                                AtFlags::SYMLINK_FOLLOW,
                            )?)
                        })?;
                        links.push(link);
                        return Ok(false);
                    }
                    let (inode, made) = self.copy(&found, node, &directory.1, link, is_passed)?;
                    let is_entered = node.is_directory() && !is_passed;
                    if is_entered {
                        above.push(std::mem::replace(&mut directory, (inode, made)).0);
                    } else if node.links > 1 && !is_passed {
                        shared.insert((node.device, node.number), (inode, Vec::new()));
                    }
                    Ok(is_entered)
                }
            };
            take().with_context(|| format!("cannot copy {path:?}"))
        })?;
        self.copy_attributes(disk, &self.ram.top)?;
        for (inode, links) in shared.into_values().filter(|(_, links)| !links.is_empty()) {
            let mut row = self
                .index
                .get(inode.number)?
                .context("a file was not copied")?;
            row.value.links.extend(links);
            // On an overlay, these hard links may become separate files at the first write. A stamp of 0
            // makes the audit have the file written anew.
            let copy_stamp = if self.disk.is_overlay() {
                0
            } else {
                row.copy_stamp
            };
            self.index
                .put(inode, copy_stamp, &row.value, &self.index.tail(&row)?)?;
        }
        rustix::fs::syncfs(&self.ram.top).context("the disk in RAM gave an error")?;
        // The inodes in RAM have their final ctimes only now, so fill in their stamps.
        let now = self.ram.inodes()?;
        for row in self.index.rows() {
            let row = row?;
            let inode = now
                .get(row.inode.number)
                .context("a file is missing from the inode tables")?;
            self.index
                .set_stamps(inode.number, inode.stamp, row.copy_stamp)?;
        }
        wait_for_tick();
        Ok(())
    }

    fn find(&self, inode: &Inode) -> anyhow::Result<OwnedFd> {
        self.ram.find(inode)?.context("it has gone from RAM")
    }

    /// Copies the inode `found` into `directory` in RAM, and adds its row to the index. Returns the new
    /// inode, and an `O_PATH` descriptor for it.
    fn copy(
        &mut self,
        found: &OwnedFd,
        node: &Node,
        directory: &OwnedFd,
        link: Link,
        is_passed: bool,
    ) -> anyhow::Result<(Inode, OwnedFd)> {
        ensure!(
            is_passed || !node.is_locked,
            "it is immutable or append-only; clear that with `chattr -ia`"
        );
        let template = Template::of(found, node)?;
        self.retrying(|| template.create(directory, &link.name))?;
        let (made, mut tail) = (find_in(directory, &link.name, OFlags::empty())?, Vec::new());
        if node.is_file() {
            let (file, copy) = (
                reopen(found, OFlags::RDONLY)?,
                reopen(&made, OFlags::WRONLY)?,
            );
            let (mut contents, size) = (Contents::default(), if is_passed { 0 } else { node.size });
            contents.update(&file, size, self.seed, |edit, _| {
                self.retrying(|| edit.apply(&copy))
            })?;
            copy.set_len(size)?;
            tail = contents.encode()?;
        }
        if !node.is_directory() && !is_passed {
            self.copy_attributes(found, &made)?;
        }
        let inode = Inode::of(made.as_fd())?;
        let synced = Synced {
            shape: template.shape(),
            links: vec![link],
            is_passed,
        };
        self.index.put(inode, node.stamp(), &synced, &tail)?;
        Ok((inode, made))
    }

    /// Copies all attributes, and fails if ext4 cannot hold one of them. Otherwise a later sync would delete
    /// that attribute underneath.
    fn copy_attributes(&self, from: &OwnedFd, to: &OwnedFd) -> anyhow::Result<()> {
        let attributes = Attributes::of(from)?;
        match self.retrying(|| attributes.apply(to))?.first() {
            Some(why) => bail!("ext4 cannot hold {why}"),
            None => Ok(()),
        }
    }

    /// Runs `step`, and makes room and tries again if the file system is full. Data counts at its full size
    /// until it has been compressed, so a file system that seems full may not be.
    fn retrying<T>(&self, step: impl Fn() -> io::Result<T>) -> anyhow::Result<T> {
        for tries in 1..=ROOM_ATTEMPTS {
            match step() {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    (self.make_room)(tries == ROOM_ATTEMPTS)?
                }
                done => return Ok(done?),
            }
        }
        Ok(step()?)
    }
}
