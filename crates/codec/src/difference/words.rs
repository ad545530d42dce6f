//! Codes a page word by word. The same code writes and reads, so the two cannot disagree.

use zerocopy::{FromBytes, FromZeros, IntoBytes, KnownLayout};

use super::choose::{self, Finder, Spelling};
use super::forms::{Miss, spell};
use super::history::{COPY_GUESS, GUESSES, History, kind};
use super::odds::Odds;
use super::range::Channel;
use super::tables::{BY_AGREEMENT, BY_WAYS, COPY, RUN, STRIDES, WAYS};
use crate::page::{PAGE, Page};
use crate::page_words::{WORDS, word};

/// The words in a run.
const RUN_WORDS: usize = 8;

#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct State {
    pub odds: Odds,
    pub history: History,
    finder: Finder,
    /// For each word, its way, plus 16 times its base. The first `STRIDES` entries stay 0.
    ways: [u8; STRIDES + WORDS],
}

/// Sums up a word so that the same field of like objects has the same shape.
#[inline(always)]
fn shape(word: u64) -> u64 {
    std::hint::select_unpredictable(
        word >> 8 == 0,
        word,
        (word >> 24).wrapping_mul(0x9e37_79b9) | 256,
    )
}

impl State {
    /// Codes `page` into the history, after `odds` has been reset. A reader ignores `page` and `alignment`.
    /// Stops early if the channel overruns.
    #[inline(always)]
    pub fn code<C: Channel>(
        &mut self,
        channel: &mut C,
        page: &Page,
        reference: &Page,
        alignment: usize,
    ) {
        let stride = if C::WRITES { choose::stride(page) } else { 1 };
        let stride = channel.digit(STRIDES.ilog2(), stride as u64 - 1) as usize + 1;
        let bits = WORDS.ilog2() * channel.digit(1, u64::from(alignment != 0)) as u32;
        let alignment = channel.plain(bits, alignment as u64) as usize;
        self.history.reset(reference, alignment, stride);
        self.ways.fill(0);
        if C::WRITES {
            self.finder.zero();
        }

        // `recent` has the ways of the last 8 words, the latest in its low 4 bits.
        let (mut index, mut recent, mut runs) = (0, 0_u32, 0);
        while index < WORDS && !channel.overran() {
            if index % RUN_WORDS == 0 && recent == 0 {
                if self.run(channel, page, index, runs) {
                    (index, runs) = (index + RUN_WORDS, (runs + 1).min(3));
                    continue;
                }
                runs = 0;
            }
            let way = self.word(channel, page, index, stride, recent as usize & 15);
            self.ways[STRIDES + index] = way as u8;
            (index, recent) = (index + 1, recent << 4 | way as u32 & 15);
        }
    }

    /// Codes whether the first guess is right for a whole run, and appends the run if so.
    #[inline(always)]
    fn run<C: Channel>(&mut self, channel: &mut C, page: &Page, index: usize, runs: usize) -> bool {
        let history = &mut self.history;
        let guess =
            |step: usize| history.translate(history.at((history.aligned + 8 * step) % PAGE));
        let right = C::WRITES && (0..RUN_WORDS).all(|step| guess(step) == word(page, index + step));
        let right = self.odds.decide(channel, ([RUN.row(runs)], []), 0, right);
        if right {
            for index in index..index + RUN_WORDS {
                history.push(
                    PAGE + 8 * index,
                    history.translate(history.at(history.aligned)),
                );
            }
        }
        right
    }

    /// Codes and appends one word. Returns its entry for `ways`.
    #[inline(always)]
    fn word<C: Channel>(
        &mut self,
        channel: &mut C,
        page: &Page,
        index: usize,
        stride: usize,
        last_way: usize,
    ) -> usize {
        let (history, place) = (&self.history, PAGE + 8 * index);
        let actual = if C::WRITES { word(page, index) } else { 0 };
        let old = history.at(history.aligned);
        let (first, copied, back) = (
            history.translate(old),
            history.copied(history.copy),
            history.back(place),
        );
        let above = usize::from(self.ways[STRIDES + index - stride]);

        let by_ways = BY_WAYS.row(last_way * WAYS + above % 16);
        let local = [BY_WAYS.local(shape(old) << 1 | u64::from(last_way == 0))];
        let rows = |guess: u64, also: bool| {
            let agreement = usize::from(guess == back)
                | usize::from(guess == copied) << 1
                | usize::from(also) << 2
                | usize::from(kind(guess) == kind(back)) << 3;
            (
                [by_ways, BY_AGREEMENT.row(agreement << 2 | kind(guess))],
                local,
            )
        };
        let first_rows = rows(first, first == old);
        if self.odds.decide(channel, first_rows, 0, actual == first) {
            self.history.push(place, first);
            return 0;
        }

        let guesses = history.guesses(place, first, copied, back);
        let mut right = 0_u32;
        if C::WRITES {
            each!(number < GUESSES => right |= u32::from(guesses[number] == actual) << number);
        }
        let (mut value, mut way) = (0, 0);
        // The last guess needs no decision, so its column is free for this one.
        if self
            .odds
            .decide(channel, first_rows, GUESSES - 1, right != 0)
        {
            way = 1;
            while way < GUESSES - 1 {
                let (guess, mut same) = (guesses[way], 0_u32);
                each!(number < GUESSES => same |= u32::from(guesses[number] == guess) << number);
                let is_new = same & ((1 << way) - 1) == 0;
                if is_new
                    && self.odds.decide(
                        channel,
                        rows(guess, same >> way >> 1 > 0),
                        way,
                        guess == actual,
                    )
                {
                    break;
                }
                way += 1;
            }
            value = guesses[way];
        }
        if way == 0 {
            let spelling = match C::WRITES {
                true => self
                    .finder
                    .spell(history, page, place, &guesses, above / 16),
                false => Spelling::default(),
            };
            let miss = Miss {
                place,
                guesses,
                last_way,
                field: kind(old) as u64,
            };
            (value, way) = spell(
                &mut self.odds,
                &mut self.history,
                channel,
                &miss,
                above,
                spelling,
                actual,
            );
        }

        let history = &mut self.history;
        // A copy that goes on in the reference shows that the pages now line up differently.
        if way == COPY_GUESS && history.copy < PAGE && value != 0 {
            std::mem::swap(&mut history.aligned, &mut history.copy);
        } else {
            history.learn(
                place,
                value,
                way == COPY_GUESS || way % 16 >= GUESSES + COPY,
            );
        }
        history.push(place, value);
        way
    }
}
