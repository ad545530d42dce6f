//! The size classes of slabs. They are 16 bytes apart up to 1 KiB. Above that, there are 32 classes for each
//! doubling of size.

use denseram_codec::PAGE;

use super::record::{HEADER_BYTES, MAX_OBJECTS, RAW_OBJECTS, SLAB_BYTES};

/// The bytes added to each class's size. This is one object header, so that a raw page fills its class
/// exactly.
const OFFSET: usize = HEADER_BYTES;
/// The number of size classes. The largest class holds a cluster that did not compress.
pub const CLASSES: usize = 225;

/// The class for an object of `length` bytes.
pub fn class_of(length: usize) -> usize {
    let last = length.saturating_sub(OFFSET + 1);
    if last < 512 {
        return last / 16;
    }
    let octave = last.ilog2() as usize;
    (octave - 9) * 32 + (last >> (octave - 5))
}

/// The bytes that each object of `class` takes.
pub fn size_of_class(class: usize) -> usize {
    match class {
        0..32 => OFFSET + (class + 1) * 16,
        _ => OFFSET + ((33 + class % 32) << (3 + class / 32)),
    }
}

/// The bytes that each object of `class` takes in the slab's frames. This is the class's size, except for raw
/// pages, whose header is kept in the slab's record.
pub fn stride_of(class: usize) -> usize {
    match size_of_class(class) {
        size if size == HEADER_BYTES + PAGE => PAGE,
        size => size,
    }
}

/// The number of objects in a slab of `class`. It is chosen to waste the least of the slab's last frame.
pub fn capacity_of(class: usize, frame_bytes: usize) -> usize {
    let size = size_of_class(class);
    if stride_of(class) < size {
        return RAW_OBJECTS;
    }
    let most = (SLAB_BYTES / size).min(MAX_OBJECTS);
    let bytes_each = |count: &usize| ((count * size).next_multiple_of(frame_bytes) << 8) / count;
    (most.div_ceil(2)..=most)
        .rev()
        .min_by_key(bytes_each)
        .unwrap_or(most)
}

#[cfg(test)]
mod tests {
    use denseram_codec::MAX_OBJECT;

    use super::*;

    #[test]
    fn sizes_and_capacities_are_those_of_format_1() {
        let table = (0..CLASSES).flat_map(|class| {
            let [small, medium, large] = [4, 16, 64].map(|kib| capacity_of(class, kib << 10));
            [size_of_class(class), stride_of(class), small, medium, large]
        });
        let bytes: Vec<_> = table
            .flat_map(|number| (number as u32).to_le_bytes())
            .collect();
        assert_eq!(
            xxhash_rust::xxh3::xxh3_64(&bytes),
            16_719_001_453_863_406_733
        );
    }

    #[test]
    fn every_length_gets_the_smallest_class_that_holds_it() {
        for length in 1..=MAX_OBJECT {
            let class = class_of(length);
            assert!(
                class < CLASSES && size_of_class(class) >= length,
                "{length}"
            );
            assert!(class == 0 || size_of_class(class - 1) < length, "{length}");
        }
    }
}
