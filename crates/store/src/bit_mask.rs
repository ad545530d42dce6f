//! Converts between a set of a window's pages and a 64-bit mask.

/// The mask whose bits, from the lowest, are `flags`.
pub fn mask(flags: impl IntoIterator<Item = bool>) -> u64 {
    (0..)
        .zip(flags)
        .fold(0, |all, (number, flag)| all | u64::from(flag) << number)
}

/// The positions of the bits that are set, in rising order.
pub fn bits(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}
