//! Runs the benchmark as another user (`-u` and `-g`).

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Group, Uid, User};

use super::usage_error::usage_error;

/// The group ID for a numeric user ID that has no account. It is `nogroup` on Debian.
const NO_GROUP: u32 = 65534;

pub struct UserAndGroup {
    pub uid: Uid,
    pub gid: Gid,
}

impl UserAndGroup {
    /// Looks up the values of `-u` and `-g`. `user` is `USER` or `USER:GROUP`, each a name or a number.
    /// `None` if neither flag was given.
    pub fn look_up(user: Option<&str>, group: Option<&str>) -> Result<Option<Self>> {
        let (user, group) = match (user.and_then(|user| user.split_once(':')), group) {
            (Some(_), Some(_)) => return usage_error("-u and -g both name a group; drop one"),
            (Some((user, group)), None) => (Some(user), Some(group)),
            (None, None) if user.is_none() => return Ok(None),
            (None, _) => (user, group),
        };
        let (uid, primary) = match user {
            Some(user) => find_user(user)?,
            None => (Uid::current(), Gid::current()),
        };
        let gid = group.map_or(Ok(primary), find_group)?;
        Ok(Some(Self { uid, gid }))
    }

    pub fn assume(&self) -> Result<()> {
        let Self { uid, gid } = *self;
        let switch = || {
            // Drop root's supplementary groups, which `setuid` would keep.
            if Uid::effective().is_root() && !uid.is_root() {
                unistd::setgroups(&[gid])?;
            }
            unistd::setgid(gid)?;
            unistd::setuid(uid)
        };
        switch().with_context(|| format!("cannot become uid {uid}, gid {gid}; that needs root"))
    }
}

fn find_user(user: &str) -> Result<(Uid, Gid)> {
    if let Ok(uid) = user.parse().map(Uid::from_raw) {
        let account = User::from_uid(uid).ok().flatten();
        let fallback = Gid::from_raw(if uid.is_root() { 0 } else { NO_GROUP });
        return Ok((uid, account.map_or(fallback, |account| account.gid)));
    }
    let account = User::from_name(user).ok().flatten();
    let account = account.with_context(|| format!("there is no user {user:?}"))?;
    Ok((account.uid, account.gid))
}

fn find_group(group: &str) -> Result<Gid> {
    let by_name = || Some(Group::from_name(group).ok()??.gid);
    (group.parse().ok().map(Gid::from_raw).or_else(by_name))
        .with_context(|| format!("there is no group {group:?}"))
}
