//! Codes a word that no guess got right, in one of four forms.

use super::choose::Spelling;
use super::history::{GUESSES, History, PLACES, kind};
use super::number::residual;
use super::odds::Odds;
use super::range::Channel;
use super::tables::{
    BASE, BYTE_FLAGS, BYTES, COPY, DISTANCE, FORM, HALVES, LITERAL, MOVE, NEAR, WAYS,
};

/// What is known about a word that no guess got right.
pub struct Miss {
    pub place: usize,
    pub guesses: [u64; GUESSES],
    pub last_way: usize,
    /// The kind of the reference's word, which roughly tells an object's fields apart.
    pub field: u64,
}

/// Codes a word that no guess got right. Returns the word, and its way plus 16 times its base. `above` is
/// that number for the word a stride earlier.
#[inline(always)]
pub fn spell(
    odds: &mut Odds,
    history: &mut History,
    channel: &mut impl Channel,
    miss: &Miss,
    above: usize,
    spelling: Spelling,
    actual: u64,
) -> (u64, usize) {
    let Miss { place, field, .. } = *miss;
    let first_kind = kind(miss.guesses[0]);
    let rows = (
        [FORM.row(first_kind * WAYS + miss.last_way)],
        [FORM.local(above as u64)],
    );
    let form = odds.symbol(channel, rows, 2, spelling.form);
    // `part` is 0 for a word, and 1 or 2 for a half.
    let base_rows = |part: usize| {
        let local = [BASE.local((above << 2 | part) as u64)];
        ([BASE.row(4 * part + first_kind)], local)
    };
    let class = |base: usize, from: u64| 4 * base.min(3) + kind(from);
    let (mut value, mut base) = (0, 0);
    match form {
        NEAR => {
            base = odds.symbol(channel, base_rows(0), 3, spelling.bases[0]);
            let from = history.bases(place, &miss.guesses)[base];
            let (field, distance) = (field << 5 | base as u64, actual.wrapping_sub(from) as i64);
            value = from.wrapping_add_signed(residual(
                odds,
                channel,
                false,
                class(base, from),
                field,
                distance,
            ));
        }
        HALVES => {
            let mut half = (history.at(place - 8) >> 32) as u32;
            for number in 0..2 {
                base = odds.symbol(channel, base_rows(1 + number), 3, spelling.bases[number]);
                let from = history.half_bases(&miss.guesses, number, half)[base];
                let field = field << 5 | (8 + 8 * number + base) as u64;
                let distance =
                    i64::from(((actual >> (32 * number)) as u32).wrapping_sub(from) as i32);
                let distance = residual(
                    odds,
                    channel,
                    true,
                    class(base, u64::from(from)),
                    field,
                    distance,
                );
                half = from.wrapping_add(distance as u32);
                value |= u64::from(half) << (32 * number);
            }
        }
        COPY => {
            let distance = place.wrapping_sub(spelling.source.unwrap_or(0)) % PLACES / 8;
            let rows = ([DISTANCE.row(0)], [DISTANCE.local(0)]);
            let length = odds.symbol(channel, rows, 4, (distance | 1).ilog2() as usize) as u32;
            let distance = 1 << length | channel.plain(length, distance as u64) as usize;
            history.copy = place.wrapping_sub(8 * distance) % PLACES;
            value = history.copied(history.copy);
        }
        _ => value = bytes(odds, history, channel, miss, spelling.source, actual),
    }
    (value, GUESSES + form + 16 * base)
}

/// Codes a word as bytes, each of which may be the copy cursor's.
#[inline(always)]
fn bytes(
    odds: &mut Odds,
    history: &mut History,
    channel: &mut impl Channel,
    miss: &Miss,
    source: Option<usize>,
    actual: u64,
) -> u64 {
    let moves = odds.decide(
        channel,
        ([MOVE.row(miss.last_way)], []),
        0,
        source.is_some(),
    );
    if moves {
        history.copy = channel.digit(PLACES.ilog2(), source.unwrap_or(0) as u64) as usize;
    }
    let expected = history.at(history.copy).to_le_bytes();
    let mut last = (history.at(miss.place - 8) >> 56) as u8;
    // Whether each of the last three bytes was the expected one.
    let mut hits = if miss.last_way == GUESSES + BYTES {
        0
    } else {
        1
    };
    let mut bytes = actual.to_le_bytes();
    for (byte, expected) in bytes.iter_mut().zip(expected) {
        let row = hits << 3
            | usize::from(moves) << 2
            | usize::from(last == 0) << 1
            | usize::from(expected == 0);
        let flags = (
            [BYTE_FLAGS.row(row)],
            [BYTE_FLAGS.local(u64::from(expected))],
        );
        let hit = odds.decide(channel, flags, 0, *byte == expected);
        *byte = if hit {
            expected
        } else if expected != 0 && odds.decide(channel, flags, 1, *byte == 0) {
            0
        } else {
            let rows = ([LITERAL.row(usize::from(last.is_ascii_lowercase()))], []);
            odds.symbol(channel, rows, 8, usize::from(*byte)) as u8
        };
        (last, hits) = (*byte, (hits << 1 | usize::from(hit)) % 8);
    }
    u64::from_le_bytes(bytes)
}
