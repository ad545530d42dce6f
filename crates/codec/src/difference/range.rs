//! A range coder, which turns decisions of known probability into bytes and back.
//!
//! The payload is a big-endian fraction, followed by implied zeros. The range starts at `u64::MAX`, and is
//! multiplied by 2^32 whenever it falls below 2^32.

use std::hint::select_unpredictable;

const LEAST_RANGE: u64 = 1 << 32;

/// One direction of the coder. Each method returns the value that was coded: a writer returns its argument,
/// and a reader ignores its argument. So one function can describe the format for both directions.
pub trait Channel {
    const WRITES: bool;

    /// Codes a decision that is true with a probability of `chance` in 65536. `chance` is not 0.
    fn decision(&mut self, chance: u16, value: bool) -> bool;

    /// Codes the low `bits` bits of `value`, at most 22, with all values equally likely.
    fn digit(&mut self, bits: u32, value: u64) -> u64;

    /// True once the coder has run past the end of its bytes.
    fn overran(&self) -> bool;

    /// Like `digit`, for up to 64 bits. The highest bits go first.
    #[inline(always)]
    fn plain(&mut self, mut bits: u32, value: u64) -> u64 {
        let mut result = 0;
        while bits > 0 {
            let step = bits.min(22);
            bits -= step;
            result = result << step | self.digit(step, value >> bits);
        }
        result
    }
}

pub struct Writer<'a> {
    out: &'a mut [u8],
    /// Counts the bytes that did not fit too.
    length: usize,
    low: u64,
    range: u64,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut [u8]) -> Self {
        Self {
            out,
            length: 0,
            low: 0,
            range: u64::MAX,
        }
    }

    #[inline(always)]
    fn narrow(&mut self, start: u64, range: u64) {
        let carry;
        (self.low, carry) = self.low.overflowing_add(start);
        self.range = range;
        if carry {
            for byte in self.out.iter_mut().take(self.length).rev() {
                *byte = byte.wrapping_add(1);
                if *byte != 0 {
                    break;
                }
            }
        }
        if range < LEAST_RANGE {
            self.emit(4);
            self.range <<= 32;
        }
    }

    #[inline(always)]
    fn emit(&mut self, bytes: usize) {
        if let Some(room) = self.out.get_mut(self.length..self.length + bytes) {
            room.copy_from_slice(&self.low.to_be_bytes()[..bytes]);
        }
        self.length += bytes;
        self.low <<= 8 * bytes;
    }

    /// Ends the payload with as few bytes as identify the range. `None` if the payload does not fit.
    pub fn finish(mut self) -> Option<usize> {
        let bytes = self.range.leading_zeros() as usize / 8 + 1;
        self.narrow(self.low.wrapping_neg() & u64::MAX >> (8 * bytes), u64::MAX);
        self.emit(bytes);
        (!self.overran()).then_some(self.length)
    }
}

impl Channel for Writer<'_> {
    const WRITES: bool = true;

    #[inline(always)]
    fn decision(&mut self, chance: u16, value: bool) -> bool {
        let split = (self.range >> 16) * u64::from(chance);
        let (start, range) = select_unpredictable(value, (0, split), (split, self.range - split));
        self.narrow(start, range);
        value
    }

    #[inline(always)]
    fn digit(&mut self, bits: u32, value: u64) -> u64 {
        let (value, step) = (value & ((1 << bits) - 1), self.range >> bits);
        self.narrow(value * step, step);
        value
    }

    #[inline(always)]
    fn overran(&self) -> bool {
        self.length > self.out.len()
    }
}

pub struct Reader<'a> {
    payload: &'a [u8],
    /// Counts the implied zeros too.
    taken: usize,
    /// The fraction's distance from the start of the range. Only damage can put it beyond the range.
    offset: u64,
    range: u64,
}

/// The four bytes at `start`, with zeros for those beyond the end.
fn padded(payload: &[u8], start: usize) -> u64 {
    let byte = |index| u64::from(payload.get(start + index).copied().unwrap_or(0));
    byte(0) << 24 | byte(1) << 16 | byte(2) << 8 | byte(3)
}

impl<'a> Reader<'a> {
    pub fn new(payload: &'a [u8]) -> Self {
        let offset = padded(payload, 0) << 32 | padded(payload, 4);
        Self {
            payload,
            taken: 8,
            offset,
            range: u64::MAX,
        }
    }

    #[inline(always)]
    fn narrow(&mut self, start: u64, range: u64) {
        (self.offset, self.range) = (self.offset - start, range);
        if range < LEAST_RANGE {
            self.offset = self.offset << 32 | padded(self.payload, self.taken);
            self.taken += 4;
            self.range <<= 32;
        }
    }

    /// True if a writer would have ended the payload exactly here.
    pub fn is_at_end(&self) -> bool {
        self.payload.len() == self.taken - 7 + self.range.leading_zeros() as usize / 8
    }
}

impl Channel for Reader<'_> {
    const WRITES: bool = false;

    #[inline(always)]
    fn decision(&mut self, chance: u16, _: bool) -> bool {
        let split = (self.range >> 16) * u64::from(chance);
        let value = self.offset < split;
        let (start, range) = select_unpredictable(value, (0, split), (split, self.range - split));
        self.narrow(start, range);
        value
    }

    #[inline(always)]
    fn digit(&mut self, bits: u32, _: u64) -> u64 {
        let step = self.range >> bits;
        let value = (self.offset / step).min((1 << bits) - 1);
        self.narrow(value * step, step);
        value
    }

    #[inline(always)]
    fn overran(&self) -> bool {
        self.taken > self.payload.len() + 8
    }
}
