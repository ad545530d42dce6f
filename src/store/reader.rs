//! Reading one page, wherever it is. The object is copied under the lock and decoded outside it.

use std::io;

use super::core::Core;
use super::flash::READ_AHEAD;
use super::flash::Window;
use super::region::Word;
use super::slot::{Member, Place, Slot};
use super::table::Leaf;
use super::{Error, PAGE, Page};
use crate::codec::zstd::{DDict, Decompressor};
use crate::codec::{self, CLUSTER, Decoder, MAX_OBJECT, Object};
use crate::sys::memory::Buffer;

/// What a read leaves in the slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trace {
    None,
    /// A user read it, in a request so large that a cluster costs nothing extra.
    Streamed,
    /// A user read it.
    Picked,
    /// Maintenance means to replace it; see [`Slot::is_watched`].
    Watched,
}

/// What a read found.
#[derive(Clone, Copy)]
pub struct Seen {
    /// The version of the page that was asked for.
    pub version: u32,
    /// The page that holds the bytes (another one for a duplicate), its slot and its version.
    pub holder: u32,
    pub slot: Slot,
    pub holder_version: u32,
}

/// A decoded cluster. It is known by its compressed bytes, so it can never be stale.
struct Cached {
    object: Buffer,
    length: usize,
    pages: Buffer,
}

pub struct Reader {
    decoder: Decoder,
    object: Buffer,
    /// The latest first.
    clusters: [Cached; 2],
    /// `None` if this reader must not wait for flash.
    flash: Option<Window>,
}

impl Reader {
    pub fn new(with_flash: bool) -> io::Result<Self> {
        let cached = || -> io::Result<_> {
            Ok(Cached {
                object: Buffer::new(MAX_OBJECT)?,
                length: 0,
                pages: Buffer::new(CLUSTER * PAGE)?,
            })
        };
        Ok(Self {
            decoder: Decoder::new()?,
            object: Buffer::new(MAX_OBJECT)?,
            clusters: [cached()?, cached()?],
            flash: with_flash.then(Window::new).transpose()?,
        })
    }

    /// The memory that it takes if all of it is touched.
    pub fn bytes(with_flash: bool) -> usize {
        let buffers = 3 * MAX_OBJECT.next_multiple_of(PAGE) + 2 * CLUSTER * PAGE;
        Decompressor::bytes() + buffers + if with_flash { READ_AHEAD } else { 0 }
    }

    pub fn keep_off_flash(&mut self) {
        self.flash = None;
    }

    pub fn release(&mut self) {
        self.decoder.release();
        self.object.release();
        for cached in &mut self.clusters {
            cached.length = 0;
            cached.object.release();
            cached.pages.release();
        }
        self.flash.iter_mut().for_each(Window::release);
    }

    pub fn read(
        &mut self,
        core: &Core,
        page: u32,
        trace: Trace,
        out: &mut Page,
    ) -> Result<Seen, Error> {
        loop {
            match self.attempt(core, page, trace, out) {
                Ok(Some(seen)) => return Ok(seen),
                Ok(None) => {}
                Err(error) => {
                    if error == Error::Damaged && matches!(trace, Trace::Streamed | Trace::Picked) {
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
        trace: Trace,
        out: &mut Page,
    ) -> Result<Option<Seen>, Error> {
        let mut leaf = core.table.lock(page);
        let (version, mut holder) = (leaf.version(page), page);
        if let Place::Link(shared) = leaf.get(page).place() {
            (leaf, holder) = (core.table.lock(shared), shared);
        }
        let place = leaf.get(holder).place();
        if matches!(place, Place::Flash(_)) && self.flash.is_none() {
            return Err(Error::WouldBlock);
        }
        let slot = leave_trace(&mut leaf, holder, trace);
        let seen = Seen {
            version,
            holder,
            slot,
            holder_version: leaf.version(holder),
        };
        let entry = core.dictionaries.entry(slot.dictionary());
        let key = entry.as_ref().map(|entry| &entry.ddict);
        match (place, &core.flash, &mut self.flash) {
            (Place::Empty, ..) => out.fill(0),
            (Place::Filled(pattern), ..) => codec::fill(out, pattern),
            (Place::Ram(member), ..) => {
                let length = core.slabs.load(member.address, &mut self.object);
                drop(leaf);
                self.decode(length, member, key, out)?;
            }
            (Place::Flash(record), Some(flash), Some(window)) => {
                let generation = flash.generation(record);
                drop(leaf);
                let opened = flash.read(window, holder, record, generation, &mut self.object);
                let moved = || {
                    core.table.lock(holder).get(holder).place() != place
                        || flash.generation(record) != generation
                };
                if opened.is_err() && moved() {
                    return Ok(None);
                }
                let object = Object(&self.object[..opened?]);
                self.decoder.unpack(object, key, out)?;
                object.finish(0, out)?;
            }
            _ => return Err(Error::Damaged),
        }
        Ok(Some(seen))
    }

    fn decode(
        &mut self,
        length: usize,
        member: Member,
        key: Option<&DDict>,
        out: &mut Page,
    ) -> Result<(), Error> {
        let object = Object(&self.object[..length]);
        if member.of == 1 {
            self.decoder.unpack(object, key, out)?;
            return Ok(object.finish(0, out)?);
        }
        let holds = |cached: &Cached| cached.object[..cached.length] == *object.0;
        if !holds(&self.clusters[0]) {
            self.clusters.swap(0, 1);
            let cached = &mut self.clusters[0];
            if !holds(cached) {
                cached.length = 0;
                self.decoder.unpack(
                    object,
                    key,
                    &mut cached.pages[..usize::from(member.of) * PAGE],
                )?;
                cached.object[..length].copy_from_slice(object.0);
                cached.length = length;
            }
        }
        *out = self.clusters[0].pages.as_chunks().0[usize::from(member.number)];
        Ok(object.finish(member.number, out)?)
    }
}

fn leave_trace(leaf: &mut Leaf, page: u32, trace: Trace) -> Slot {
    let slot = leaf.get(page);
    let heated = slot
        .with_age(0)
        .with_heat((slot.heat() + 1).min(Slot::MAX_HEAT));
    let traced = match (slot.place(), trace) {
        (Place::Ram(_) | Place::Flash(_), Trace::Watched) => slot.watched(),
        (Place::Ram(_), Trace::Streamed) => slot.with_age(0),
        (Place::Ram(_), Trace::Picked) | (Place::Flash(_), Trace::Picked | Trace::Streamed) => {
            heated
        }
        _ => slot,
    };
    if traced != slot {
        leaf.set(page, traced);
    }
    traced
}
