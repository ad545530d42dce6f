//! Reads one page, from RAM or from flash. An object in RAM is copied while its leaf is locked, and is
//! decoded after the lock is released.

use std::io;

use denseram_codec::dictionary::DecodingDictionary;
use denseram_codec::difference::DifferenceCoder;
use denseram_codec::{
    self as codec, CLUSTER, Decoder, MAX_DIFFERENCE, MAX_OBJECT, Object, PAGE, Page,
};
use denseram_linux::memory::Buffer;

use super::core::Core;
use super::error::Error;
use super::flash::backing::{READ_AHEAD, ReadAhead};
use super::region::Word;
use super::slot::{Place, RamPage, Slot, Tier};
use super::table::Leaf;
use super::watch::Watch;

/// Why a page is being read. This decides how the read updates the page's age and heat.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    None,
    /// A user's request that is at least as large as a cluster, so that decoding whole clusters wastes
    /// nothing.
    Sequential,
    /// A user's request that is smaller than a cluster.
    Random,
    /// Maintenance is copying the page in order to replace its object. The read returns a [`Watch`].
    Watched,
}

/// The state of a page at the time that it was read.
#[derive(Clone, Copy)]
pub struct PageSnapshot {
    /// The change counter of the requested page. See [`Leaf::version`].
    pub version: u32,
    /// The page that holds the data: the shared page if the requested page is a duplicate. `slot` and
    /// `resolved_version` describe this page.
    pub resolved_page: u32,
    pub slot: Slot,
    pub resolved_version: u32,
    /// Set only for [`Access::Watched`], and only if the requested page's own slot points to an object in
    /// RAM.
    pub watch: Option<Watch>,
}

/// A decompressed cluster. The cache key is the cluster's compressed bytes, so an entry can never be stale.
struct Cached {
    object: Buffer,
    length: usize,
    unpacked: Buffer,
}

pub struct PageReader {
    decoder: Decoder,
    object: Buffer,
    /// The cached clusters, most recently used first.
    clusters: Box<[Cached]>,
    /// `None` if this reader must not wait for flash.
    flash: Option<ReadAhead>,
}

impl PageReader {
    /// The number of clusters that a handle's reader caches. A process with locked memory caches fewer,
    /// because its buffers stay resident for ever.
    pub fn clusters_for(is_locked: bool) -> usize {
        if is_locked { 1 } else { 2 }
    }

    /// Creates a reader that caches `clusters` decompressed clusters, which must be one or two.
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

    /// The size of a reader's scratch memory in bytes, when all of it is resident.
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
    ) -> Result<PageSnapshot, Error> {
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

    /// Tries the read once. `Ok(None)` means that the page moved while flash was being read, so the caller
    /// must retry.
    fn attempt(
        &mut self,
        core: &Core,
        page: u32,
        access: Access,
        out: &mut Page,
    ) -> Result<Option<PageSnapshot>, Error> {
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
        let seen = PageSnapshot {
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
            (Place::Ram(member), ..) if member.tier == Tier::Difference => {
                self.read_difference(core, leaf, member, out)?;
            }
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

    /// A coder that works in this reader's buffer, which is free between reads.
    pub fn difference_coder(&mut self) -> DifferenceCoder<'_> {
        const { assert!(DifferenceCoder::BYTES <= MAX_OBJECT) };
        DifferenceCoder::within(&mut self.object)
    }

    /// Locks the reference before it releases the difference's `leaf`, so the reference cannot be freed between
    /// the two copies. Never inlined, to keep its buffers off the stack of other reads.
    #[inline(never)]
    fn read_difference(
        &mut self,
        core: &Core,
        leaf: Leaf,
        member: RamPage,
        out: &mut Page,
    ) -> Result<(), Error> {
        let mut difference = [0; MAX_DIFFERENCE];
        let length = core.slabs.load(member.address, &mut difference);
        let difference = Object(&difference[..length]);
        let shared = core.reference_in(difference).ok_or(Error::Damaged)?;
        let shared_leaf = core.table.lock(shared);
        drop(leaf);
        let stored = shared_leaf
            .get(shared)
            .member()
            .filter(|stored| stored.tier == Tier::Reference);
        let stored = stored.ok_or(Error::Damaged)?;
        let entry = core.dictionaries.entry(stored.dictionary);
        let length = core.slabs.load(stored.address, &mut self.object);
        drop(shared_leaf);

        let mut reference = [0; PAGE];
        let dictionary = entry.as_ref().map(|entry| &entry.decoding);
        self.decode(length, stored, dictionary, &mut reference)?;
        Ok(self.difference_coder().page(difference, &reference, out)?)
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
