//! Encodes and decodes a *slot*: the 64-bit word that says where a page is stored. One atomic store to the
//! slot publishes a new version of the page.

/// How an object in RAM was compressed. `Hot` to `Densest` go from the fastest to read to the smallest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// One page, compressed by a fast codec when it was written.
    Hot = 0,
    /// One page, compressed densely: by a write while memory was short, or later by maintenance.
    Warm = 1,
    /// A cluster of pages that are compressed together.
    Cold = 2,
    /// A cluster that `compact` compressed at the highest effort.
    Densest = 3,
    /// One page that does not compress.
    Raw = 4,
    /// One user page, as its difference from a reference.
    Difference = 5,
    /// A shared page that only differences use. See [`references`](super::references).
    Reference = 6,
}

/// The location of an object: a slab's number, and the object's index in that slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlabAddress {
    pub slab: u32,
    pub index: u8,
}

/// The location of a page in RAM. Each page of an object is called a *member* of that object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RamPage {
    pub address: SlabAddress,
    pub tier: Tier,
    pub dictionary: u8,
    /// The index of this page within the object.
    pub number: u8,
    /// The number of pages in the object, including any that have since been overwritten or discarded.
    pub of: u8,
}

/// The location of an encrypted object on flash. `position` and the length, `units`, both count in
/// [`FlashRecord::UNIT`] bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlashRecord {
    pub position: u64,
    pub units: u16,
    pub dictionary: u8,
}

impl FlashRecord {
    pub const UNIT: usize = 16;

    pub fn offset(self) -> u64 {
        self.position * Self::UNIT as u64
    }

    pub fn bytes(self) -> usize {
        usize::from(self.units) * Self::UNIT
    }
}

/// Where a page's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Never written, or discarded.
    Empty,
    /// The page is these four bytes, repeated.
    Filled(u32),
    Ram(RamPage),
    Flash(FlashRecord),
    /// The page is a duplicate. Its data is in the shared page with this number.
    Link(u32),
    /// The data is gone, and reads fail. Its flash record was damaged, or recovery found its slot invalid.
    Lost,
}

/// A bit field of a slot, as (lowest bit, width in bits).
#[derive(Clone, Copy)]
struct SlotField(u32, u32);

const KIND: SlotField = SlotField(0, 3);
const AGE: SlotField = SlotField(3, 5);
const HEAT: SlotField = SlotField(8, 2);
const WATCHED: SlotField = SlotField(10, 1);
const LINKS: SlotField = SlotField(11, 7);
/// Only in the slot of a user page, which has no links.
const SEARCHED: SlotField = SlotField(11, 1);
const DICTIONARY: SlotField = SlotField(18, 3);
const TIER: SlotField = SlotField(21, 3);
const NUMBER: SlotField = SlotField(24, 3);
const OF: SlotField = SlotField(27, 3);
const INDEX: SlotField = SlotField(30, 8);
const SLAB: SlotField = SlotField(38, 26);
const UNITS: SlotField = SlotField(21, 9);
const POSITION: SlotField = SlotField(30, 34);
const VALUE: SlotField = SlotField(32, 32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u64);

impl Slot {
    pub const EMPTY: Self = Self(0);
    pub const MAX_HEAT: u8 = (1 << HEAT.1) - 1;
    pub const MAX_LINKS: u8 = (1 << LINKS.1) - 1;
    pub const MAX_SLAB: u32 = (1 << SLAB.1) - 1;
    pub const FLASH_BYTES: u64 = (FlashRecord::UNIT as u64) << POSITION.1;

    /// A slot for a page that was just written.
    pub fn new(place: Place) -> Self {
        let kind = |kind: u8| Self::EMPTY.with(KIND, kind);
        match place {
            Place::Empty => Self::EMPTY,
            Place::Filled(pattern) => kind(1).with(VALUE, pattern),
            Place::Ram(member) => kind(2)
                .with(DICTIONARY, member.dictionary)
                .with(TIER, member.tier as u8)
                .with(NUMBER, member.number)
                .with(OF, member.of - 1)
                .with(INDEX, member.address.index)
                .with(SLAB, member.address.slab),
            Place::Flash(record) => kind(3)
                .with(DICTIONARY, record.dictionary)
                .with(UNITS, record.units)
                .with(POSITION, record.position),
            Place::Link(page) => kind(4).with(VALUE, page),
            Place::Lost => kind(5),
        }
    }

    #[inline]
    pub fn place(self) -> Place {
        match self.get(KIND) {
            0 => Place::Empty,
            1 => Place::Filled(self.get(VALUE) as u32),
            2 => Place::Ram(RamPage {
                address: SlabAddress {
                    slab: self.get(SLAB) as u32,
                    index: self.get(INDEX) as u8,
                },
                tier: match self.get(TIER) {
                    0 => Tier::Hot,
                    1 => Tier::Warm,
                    2 => Tier::Cold,
                    3 => Tier::Densest,
                    5 => Tier::Difference,
                    6 => Tier::Reference,
                    _ => Tier::Raw,
                },
                dictionary: self.get(DICTIONARY) as u8,
                number: self.get(NUMBER) as u8,
                of: self.get(OF) as u8 + 1,
            }),
            3 => Place::Flash(FlashRecord {
                position: self.get(POSITION),
                units: self.get(UNITS) as u16,
                dictionary: self.get(DICTIONARY) as u8,
            }),
            4 => Place::Link(self.get(VALUE) as u32),
            _ => Place::Lost,
        }
    }

    #[inline]
    pub fn member(self) -> Option<RamPage> {
        match self.place() {
            Place::Ram(member) => Some(member),
            _ => None,
        }
    }

    #[inline]
    pub fn has_tier(self, tier: Tier) -> bool {
        self.member().is_some_and(|member| member.tier == tier)
    }

    #[inline]
    pub fn is_in(self, address: SlabAddress) -> bool {
        self.member()
            .is_some_and(|member| member.address == address)
    }

    /// The slot for this page after it has moved to `place`. The age, heat and link count are kept, and the
    /// watched bit is cleared. The searched bit is kept too, unless the page was a difference, and so deserves
    /// another search once it is whole.
    pub fn moved_to(self, place: Place) -> Self {
        let links = if self.has_tier(Tier::Difference) {
            0
        } else {
            self.links()
        };
        Self::new(place)
            .with_age(self.age())
            .with_heat(self.heat())
            .with_links(links)
    }

    /// The number of the dictionary that the page needs, or 0 if it needs none.
    pub fn dictionary(self) -> u8 {
        self.get(DICTIONARY) as u8
    }

    /// How long the page has been unused, on a logarithmic scale. See [`age`](super::maintain::age).
    pub fn age(self) -> u8 {
        self.get(AGE) as u8
    }

    pub fn with_age(self, age: u8) -> Self {
        self.with(AGE, age)
    }

    /// How often the page was read recently, from 0 to [`MAX_HEAT`](Self::MAX_HEAT).
    pub fn heat(self) -> u8 {
        self.get(HEAT) as u8
    }

    pub fn with_heat(self, heat: u8) -> Self {
        self.with(HEAT, heat)
    }

    /// True if maintenance has copied the page since it was last written. Only the slot table sets and reads
    /// this bit. See [`watch`](super::watch).
    pub fn is_watched(self) -> bool {
        self.get(WATCHED) != 0
    }

    pub fn with_watched(self, is_watched: bool) -> Self {
        self.with(WATCHED, is_watched)
    }

    /// For a shared page, the number of user pages that need it: duplicates, or differences.
    pub fn links(self) -> u8 {
        self.get(LINKS) as u8
    }

    pub fn with_links(self, links: u8) -> Self {
        self.with(LINKS, links)
    }

    /// For a whole user page, true if a reference has been looked for in vain since the page was written.
    pub fn is_searched(self) -> bool {
        self.get(SEARCHED) != 0
    }

    pub fn with_searched(self, is_searched: bool) -> Self {
        self.with(SEARCHED, is_searched)
    }

    #[inline]
    fn get(self, SlotField(shift, width): SlotField) -> u64 {
        self.0 >> shift & ((1 << width) - 1)
    }

    #[inline]
    fn with(self, SlotField(shift, width): SlotField, value: impl Into<u64>) -> Self {
        let (value, mask) = (value.into(), (1 << width) - 1);
        debug_assert!(value <= mask);
        Self(self.0 & !(mask << shift) | value << shift)
    }
}
