//! Tests that a saved store of each released format opens with all its data.
//!
//! Never regenerate the fixtures. A change that fails here needs a new format version and a migration.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use denseram_codec::Codec;
use denseram_linux::memory::SharedMemory;
use xxhash_rust::xxh3::xxh3_64;

use super::*;
use crate::region::{FORMAT_VERSION, Region, Word};

const PAGES: usize = 192;
const TODAY: u64 = 20_000;

struct SavedStore {
    region: Vec<u8>,
    backing: Vec<u8>,
    /// The checksum of all the data in the store.
    checksum: u64,
}

impl SavedStore {
    fn path(version: u64) -> PathBuf {
        format!(
            "{}/../../tests/fixtures/formats/store-{version}",
            env!("CARGO_MANIFEST_DIR")
        )
        .into()
    }

    /// Writes the fixture file, compressed with lz4. It holds the checksum, the region's length, and then
    /// each nonzero page, preceded by its number. The backing store's pages are numbered after the region's.
    fn save(&self, version: u64) {
        let mut bytes = [self.checksum, self.region.len() as u64]
            .map(u64::to_le_bytes)
            .concat();
        let pages = self.region.chunks(PAGE).chain(self.backing.chunks(PAGE));
        for (number, page) in (0_u64..).zip(pages).filter(|(_, page)| **page != [0; PAGE]) {
            bytes.extend(number.to_le_bytes().iter().chain(page));
        }
        std::fs::write(Self::path(version), lz4_flex::compress_prepend_size(&bytes)).unwrap();
    }

    fn load(version: u64) -> Self {
        let bytes =
            lz4_flex::decompress_size_prepended(&std::fs::read(Self::path(version)).unwrap())
                .unwrap();
        let number = |bytes: &[u8]| u64::from_le_bytes(*bytes.first_chunk().unwrap());
        let length = number(&bytes[8..]) as usize;
        let mut region = vec![0; length + MIN_BACKING as usize];
        for page in bytes[16..].chunks(8 + PAGE) {
            region[number(page) as usize * PAGE..][..PAGE].copy_from_slice(&page[8..]);
        }
        Self {
            backing: region.split_off(length),
            region,
            checksum: number(&bytes),
        }
    }

    /// A store with every kind of slot and object in it.
    fn make() -> Self {
        let random = &mut Rng::with_seed(1);
        let mut fixture =
            TestStore::with_flash(Options::new((PAGES * PAGE) as u64), MIN_BACKING as usize);
        install(&fixture.store, &dictionary(&assorted(random, 32)));
        fixture.write(0, &assorted(random, 24)).unwrap();
        fixture.run_job(Job::WriteBack(Duration::ZERO)).unwrap();
        fixture.write(24 * PAGE, &assorted(random, 48)).unwrap();
        fixture.write(96 * PAGE, &like_heaps(random, 3, 4)).unwrap();
        fixture.maintainer.compact();
        fixture.write(80 * PAGE, &heap(random, 0, 8)).unwrap();
        fixture.wait(40);
        for (number, algorithm) in [Algorithm::Lz4, Algorithm::Zstd(3), Algorithm::Auto]
            .into_iter()
            .enumerate()
        {
            fixture.store.set_algorithm(algorithm);
            fixture
                .write((128 + 16 * number) * PAGE, &assorted(random, 8))
                .unwrap();
        }
        let mut backing = vec![0; MIN_BACKING as usize];
        fixture
            .backing
            .as_ref()
            .unwrap()
            .read_exact_at(&mut backing, 0)
            .unwrap();
        Self {
            region: Vec::from_iter(
                fixture
                    .shared_region
                    .0
                    .all_words()
                    .iter()
                    .flat_map(|word| word.load(SeqCst).to_ne_bytes()),
            ),
            checksum: xxh3_64(&fixture.read(0, PAGES * PAGE)),
            backing,
        }
    }

    fn backing_file(&self) -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&self.backing, 0).unwrap();
        file
    }

    fn open(&self) -> TestStore {
        let segment = SharedMemory::create(self.region.len()).unwrap();
        Region::restore(&segment, &self.region);
        TestStore::open(
            SharedRegion::attach(segment.id()).unwrap(),
            Some(self.backing_file()),
        )
    }
}

/// The distinct codecs that the objects in RAM use.
fn codecs(fixture: &TestStore) -> Vec<Codec> {
    let (core, mut found) = (&fixture.store.0.core, Vec::new());
    core.table.for_each_window(|leaf, first| {
        for member in leaf.window(first).filter_map(|(_, slot)| slot.member()) {
            let mut header = [0; codec::MAX_HEADER];
            core.slabs.load(member.address, &mut header);
            found.extend(codec::Object(&header).codec());
        }
    });
    found.sort_by_key(|&codec| codec as u8);
    found.dedup();
    found
}

#[test]
fn a_store_of_an_older_format_gets_only_lz4_until_it_is_raised() {
    let mut fixture = TestStore::new(Options::new(8 * MIB as u64));
    fixture.shared_region.0.set(Word::Version, 1);
    let model = pointers(&mut Rng::with_seed(1), 1024);
    for (written, compacted, dictionaries) in
        [(Codec::Lz4, Codec::Lz4, 0), (Codec::Stride, Codec::Word, 1)]
    {
        fixture.write(0, &model).unwrap();
        assert_eq!(codecs(&fixture), [written]);
        fixture.wait(300);
        fixture.maintainer.compact();
        assert_eq!(
            (codecs(&fixture), fixture.store.dictionaries()),
            (vec![compacted], dictionaries)
        );
        fixture.expect(&model);
        fixture.shared_region.raise_format();
    }
}

#[test]
fn a_store_of_every_released_format_opens_whole() {
    if !SavedStore::path(FORMAT_VERSION).exists() {
        SavedStore::make().save(FORMAT_VERSION);
        panic!("format {FORMAT_VERSION} had no fixture; commit the new one");
    }
    for version in 1..=FORMAT_VERSION {
        let saved = SavedStore::load(version);
        let mut fixture = saved.open();
        assert_eq!(codecs(&fixture).len(), [3, 5, 6][version as usize - 1]);
        let kinds = PageKind::ALL.map(|kind| fixture.pages(kind));
        let duplicates =
            fixture.store.stats().data_bytes as usize / PAGE - kinds.iter().sum::<usize>();
        let absent = kinds.iter().filter(|&&pages| pages == 0).count();
        assert!(
            absent == usize::from(version < 3) && duplicates > 0,
            "{kinds:?}"
        );
        for _ in 0..3 {
            assert_eq!(xxh3_64(&fixture.read(0, PAGES * PAGE)), saved.checksum);
            fixture.maintainer.compact();
            fixture.shared_region.raise_format();
            install(
                &fixture.store,
                &dictionary(&heap(&mut Rng::with_seed(2), 0, 16)),
            );
        }
        fixture.expect_no_leak();

        let next = TestStore::on_backing(Options::new(MIB as u64), saved.backing_file());
        assert_eq!(next.shared_region.0.get(Word::LedgerDay), TODAY);
        assert!(next.store.flash_figures(TODAY).written_today > 0);
    }
}
