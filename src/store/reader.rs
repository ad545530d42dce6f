//! Reading one page, wherever it is. The object is copied under the lock and decoded outside it.

use std::io;

use super::core::Core;
use super::flash::READ_AHEAD;
use super::flash::ReadAhead;
use super::region::Word;
use super::slot::{Place, RamPage, Slot};
use super::table::Leaf;
use super::watch::Watch;
use super::{Error, PAGE, Page};
use crate::codec::dictionary::DecodingDictionary;
use crate::codec::{self, CLUSTER, Decoder, MAX_OBJECT, Object};
use crate::sys::memory::Buffer;

/// Why a page is read, which decides what the read notes in its slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    None,
    /// A user read it, in a request so large that a cluster costs nothing extra.
    Sequential,
    /// A user read it.
    Random,
    /// Maintenance means to replace it; the read gives a [`Watch`].
    Watched,
}

/// What a read found.
#[derive(Clone, Copy)]
pub struct Found {
    /// The version of the page that was asked for.
    pub version: u32,
    /// The page that holds the bytes (another one for a duplicate), its slot and its version.
    pub resolved_page: u32,
    pub slot: Slot,
    pub resolved_version: u32,
    /// With [`Access::Watched`], for a page whose own slot points into RAM.
    pub watch: Option<Watch>,
}

/// An unpacked cluster. It is known by its compressed bytes, so it can never be stale.
struct Cached {
    object: Buffer,
    length: usize,
    unpacked: Buffer,
}

pub struct Reader {
    decoder: Decoder,
    object: Buffer,
    /// The latest first.
    clusters: Box<[Cached]>,
    /// `None` if this reader must not wait for flash.
    flash: Option<ReadAhead>,
}

impl Reader {
    /// How many clusters a reader of requests keeps. Locked memory costs RAM for good.
    pub fn clusters_for(is_locked: bool) -> usize {
        if is_locked { 1 } else { 2 }
    }

    /// It keeps the last one or two `clusters` unpacked.
    pub fn new(clusters: usize, with_flash: bool) -> io::Result<Self> {
        let cached = |_| -> io::Result<_> {
            Ok(Cached {
                object: Buffer::scratch(MAX_OBJECT)?,
                length: 0,
                unpacked: Buffer::scratch(CLUSTER * PAGE)?,
            })
        };
        Ok(Self {
            decoder: Decoder::new()?,
            object: Buffer::scratch(MAX_OBJECT)?,
            clusters: (0..clusters).map(cached).collect::<io::Result<_>>()?,
            flash: with_flash.then(ReadAhead::new).transpose()?,
        })
    }

    /// The memory that it takes if all of it is touched.
    pub fn bytes(clusters: usize, with_flash: bool) -> usize {
        let buffers = (1 + clusters) * Buffer::bytes_for(MAX_OBJECT)
            + clusters * Buffer::bytes_for(CLUSTER * PAGE);
        Decoder::bytes() + buffers + if with_flash { READ_AHEAD } else { 0 }
    }

    pub fn release(&mut self) {
        self.decoder.release();
        self.object.release();
        for cached in &mut self.clusters {
            cached.length = 0;
            cached.object.release();
            cached.unpacked.release();
        }
        self.flash.iter_mut().for_each(ReadAhead::release);
    }

    pub fn read(
        &mut self,
        core: &Core,
        page: u32,
        access: Access,
        out: &mut Page,
    ) -> Result<Found, Error> {
        loop {
            match self.attempt(core, page, access, out) {
                Ok(Some(seen)) => return Ok(seen),
                Ok(None) => {}
                Err(error) => {
                    if error == Error::Damaged
                        && matches!(access, Access::Sequential | Access::Random)
                    {
                        core.region.add(Word::Damaged, 1);
                    }
                    return Err(error);
                }
            }
        }
    }

    /// `None` if the page moved while flash was being read.
    fn attempt(
        &mut self,
        core: &Core,
        page: u32,
        access: Access,
        out: &mut Page,
    ) -> Result<Option<Found>, Error> {
        let mut leaf = core.table.lock(page);
        let (version, mut resolved_page) = (leaf.version(page), page);
        if let Place::Link(shared) = leaf.get(page).place() {
            (leaf, resolved_page) = (core.table.lock(shared), shared);
        }
        let place = leaf.get(resolved_page).place();
        if matches!(place, Place::Flash(_)) && self.flash.is_none() {
            return Err(Error::WouldBlock);
        }
        let slot = mark_accessed(&mut leaf, resolved_page, access);
        let is_watchable = resolved_page == page && matches!(place, Place::Ram(_));
        let seen = Found {
            watch: (access == Access::Watched && is_watchable).then(|| leaf.watch(page)),
            version,
            resolved_page,
            slot,
            resolved_version: leaf.version(resolved_page),
        };
        let is_request = matches!(access, Access::Sequential | Access::Random);
        let entry = core.dictionaries.entry(slot.dictionary());
        let dictionary = entry.as_ref().map(|entry| &entry.decoding);
        match (place, &core.flash, &mut self.flash) {
            (Place::Empty, ..)
                if is_request && core.dead.as_ref().is_some_and(|dead| dead.was_swept(page)) =>
            {
                return Err(Error::Swept);
            }
            (Place::Empty, ..) => out.fill(0),
            (Place::Filled(pattern), ..) => codec::fill(out, pattern),
            (Place::Ram(member), ..) => {
                let length = core.slabs.load(member.address, &mut self.object);
                drop(leaf);
                self.decode(length, member, dictionary, out)?;
            }
            (Place::Flash(record), Some(flash), Some(read_ahead)) => {
                let generation = flash.generation(record);
                drop(leaf);
                let opened = flash.read(
                    read_ahead,
                    resolved_page,
                    record,
                    generation,
                    &mut self.object,
                );
                let moved = || {
                    core.table.lock(resolved_page).get(resolved_page).place() != place
                        || flash.generation(record) != generation
                };
                if opened.is_err() && moved() {
                    return Ok(None);
                }
                let object = Object(&self.object[..opened?]);
                self.decoder.page(object, dictionary, out)?;
            }
            _ => return Err(Error::Damaged),
        }
        Ok(Some(seen))
    }

    fn decode(
        &mut self,
        length: usize,
        member: RamPage,
        dictionary: Option<&DecodingDictionary>,
        out: &mut Page,
    ) -> Result<(), Error> {
        let object = Object(&self.object[..length]);
        if member.of == 1 {
            return Ok(self.decoder.page(object, dictionary, out)?);
        }
        let holds = |cached: &Cached| cached.object[..cached.length] == *object.0;
        if !holds(&self.clusters[0]) {
            self.clusters.reverse();
            let cached = &mut self.clusters[0];
            if !holds(cached) {
                cached.length = 0;
                self.decoder
                    .unpack(object, dictionary, &mut cached.unpacked)?;
                cached.object[..length].copy_from_slice(object.0);
                cached.length = length;
            }
        }
        Ok(self.decoder.extract(
            object,
            dictionary,
            &self.clusters[0].unpacked,
            member.number,
            out,
        )?)
    }
}

fn mark_accessed(leaf: &mut Leaf, page: u32, access: Access) -> Slot {
    let slot = leaf.get(page);
    let heated = slot
        .with_age(0)
        .with_heat((slot.heat() + 1).min(Slot::MAX_HEAT));
    let marked = match (slot.place(), access) {
        (Place::Ram(_), Access::Sequential) => slot.with_age(0),
        (Place::Ram(_), Access::Random)
        | (Place::Flash(_), Access::Random | Access::Sequential) => heated,
        _ => slot,
    };
    if marked != slot {
        leaf.set(page, marked);
    }
    marked
}
