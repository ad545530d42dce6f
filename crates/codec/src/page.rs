//! The page, which is the unit of compression: its size, its checksum, and pages that repeat one pattern.

/// The size of a page in bytes. Data is compressed, and written atomically, in units of a page.
pub const PAGE: usize = 4096;
pub type Page = [u8; PAGE];

/// The checksum of a page, as stored in object headers.
pub fn check(page: &Page) -> u32 {
    xxhash_rust::xxh3::xxh3_64(page) as u32
}

/// If the page is one 4-byte pattern repeated, returns that pattern.
pub fn pattern(page: &Page) -> Option<u32> {
    let first = *page.first_chunk()?;
    (page[4..8] == first && page[..PAGE - 8] == page[8..]).then(|| u32::from_le_bytes(first))
}

pub fn fill(page: &mut Page, pattern: u32) {
    page.as_chunks_mut().0.fill(pattern.to_le_bytes());
}
