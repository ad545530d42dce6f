//! Trains a model for the word codec. Unlike the rest of the codec, training allocates.

use std::cmp::Reverse;

use zerocopy::FromZeros;

use super::classes::{self, EXACT, RANGES, SHAPES, SOURCES, shape_of};
use super::model::{
    CODE_BITS, CODED_OPS, CODES, COMMON_WORDS, CONTEXTS, DecodeEntry, MAGIC, OP_BITS, OPS,
    WordModel, WordOp, kind,
};
use super::parse::{OpChoice, Parser, Sink, Token};
use crate::page::Page;
use crate::page_words::{WORDS, hash_to_bits, word};

/// The number of the escape op.
const ESCAPE: usize = CODED_OPS - 1;
/// The smallest value that can be a common word. Smaller values are already cheap to encode.
const MIN_COMMON_WORD: u64 = 1 << 8;
/// The number of imaginary tokens added to each context's counts. They are divided among the ops in
/// proportion to each op's use over all contexts.
const SMOOTHING: f64 = 40.0;

/// Trains a model on `pages`. Any number of pages works, even zero.
pub fn train(pages: &[&Page]) -> Option<Box<WordModel>> {
    let (mut model, mut parser) = (
        WordModel::new_box_zeroed().ok()?,
        Parser::new_box_zeroed().ok()?,
    );
    model.magic = MAGIC;
    choose_common_words(pages, &mut model.common);

    // For the first parse, allow an op for every source and shape. Its cost is its operand bits plus a guess
    // at the length of its code.
    parser.set_common(&model.common);
    for (source, row) in parser.choices[..SOURCES].iter_mut().enumerate() {
        for (shape, choice) in row.iter_mut().enumerate() {
            let guess = if source < classes::NEAR { 5 } else { 8 };
            *choice = classes::op_for(source, shape).map_or(OpChoice::NONE, |op| {
                OpChoice::new(0, guess + u32::from(op.bits))
            });
        }
    }
    for _ in 0..2 {
        choose_ops(&Counts::of(pages, &parser, &model), &mut model);
        parser.load(&model).then_some(())?;
    }

    // Sort the ops by use, because only the first ops get a Huffman code and a context of their own.
    let uses = Counts::of(pages, &parser, &model).uses();
    let ops = model.ops.into_iter().zip(uses);
    set_ops(
        ops.filter(|(op, _)| op.kind != kind::ESCAPE).collect(),
        &mut model,
    );

    parser.load(&model).then_some(())?;
    fit_codes(&Counts::of(pages, &parser, &model), &mut model);
    Some(model)
}

/// Fills `common` with the words that occur in the most pages.
fn choose_common_words(pages: &[&Page], common: &mut [u64; COMMON_WORDS]) {
    #[derive(Clone, Copy, Default)]
    struct Seen {
        value: u64,
        pages: u32,
        last_page: u32,
    }
    const TABLE_BITS: u32 = 15;
    let mut table = vec![Seen::default(); 1 << TABLE_BITS];
    for (number, page) in (1..).zip(pages) {
        for value in (0..WORDS)
            .map(|index| word(page, index))
            .filter(|&value| value >= MIN_COMMON_WORD)
        {
            let seen = &mut table[hash_to_bits(value, TABLE_BITS)];
            if seen.value == value {
                seen.pages += u32::from(std::mem::replace(&mut seen.last_page, number) != number);
            } else if seen.pages <= 1 {
                *seen = Seen {
                    value,
                    pages: 1,
                    last_page: number,
                };
            }
        }
    }
    table.retain(|seen| seen.pages > 1);
    table.sort_unstable_by_key(|seen| (Reverse(seen.pages), seen.value));
    for (common, seen) in common.iter_mut().zip(table) {
        *common = seen.value;
    }
}

struct Counts {
    context_after: [u8; OPS],
    contexts: [u8; WORDS],
    by_class: Vec<[u32; SHAPES]>,
    by_context: Vec<[u32; OPS]>,
}

impl Counts {
    fn of(pages: &[&Page], parser: &Parser, model: &WordModel) -> Self {
        let mut counts = Self {
            context_after: model.ops.map(|op| op.context),
            contexts: [0; WORDS],
            by_class: vec![[0; SHAPES]; SOURCES + 1],
            by_context: vec![[0; OPS]; CONTEXTS],
        };
        for page in pages {
            counts.contexts.fill(0);
            parser.parse(page, &mut counts);
        }
        counts
    }

    fn uses(&self) -> Vec<u32> {
        (0..OPS)
            .map(|op| self.by_context.iter().map(|row| row[op]).sum())
            .collect()
    }
}

impl Sink for Counts {
    fn token(&mut self, index: usize, back: usize, token: Token) {
        let op = token.choice.op();
        self.by_class[token.source][shape_of(token.residual)] += 1;
        self.by_context[usize::from(self.contexts[back % WORDS])][op] += 1;
        self.contexts[index] = self.context_after[op];
    }

    fn literal(&mut self, _: u64) {}
}

/// Chooses the model's ops: first those that any page may need, and then the most used in the sample.
fn choose_ops(counts: &Counts, model: &mut WordModel) {
    let counting = [kind::RUN, kind::LITERALS]
        .into_iter()
        .flat_map(|kind| (0..RANGES).filter_map(move |range| classes::counting_op(kind, range)));
    let exact = [classes::ZERO, classes::STRIDE, classes::STEP]
        .map(|source| classes::op_for(source, EXACT));
    // Without these wide ops, a page that differs from the sample would become all literals.
    let either_sign = |kind, width, arguments| {
        [0, u64::MAX << width].map(|bias| WordOp::new(kind, (bias, 0, width), arguments))
    };
    let wide = [kind::ZERO, kind::STRIDE].into_iter().flat_map(|kind| {
        [8, 16, 24, 32, 48]
            .into_iter()
            .flat_map(move |width| either_sign(kind, width, (0, 0)))
    });
    let far = [kind::NEAR, kind::RESTRIDE].into_iter().flat_map(|kind| {
        let anywhere = (0, WORDS.ilog2());
        either_sign(kind, 16, anywhere)
            .into_iter()
            .chain([WordOp::new(kind, (0, 0, 0), anywhere)])
    });
    let needed = counting
        .chain(exact.into_iter().flatten())
        .chain(wide)
        .chain(far);
    let mut ops: Vec<_> = needed.map(|op| (op, 1)).collect();

    let classes = (0..SOURCES).flat_map(|source| (0..SHAPES).map(move |shape| (source, shape)));
    let mut seen: Vec<_> = classes
        .filter_map(|(source, shape)| {
            Some((
                classes::op_for(source, shape)?,
                counts.by_class[source][shape],
            ))
        })
        .collect();
    seen.sort_by_key(|&(_, count)| Reverse(count));
    for (op, count) in seen.into_iter().take(OPS) {
        match ops.iter().position(|&(other, _)| other == op) {
            Some(number) => ops[number].1 = count,
            None if ops.len() < OPS - 1 => ops.push((op, count)),
            None => {}
        }
    }
    set_ops(ops, model);
}

/// Stores `ops` in the model, most used first, and sets each op's cost and context.
fn set_ops(mut ops: Vec<(WordOp, u32)>, model: &mut WordModel) {
    ops.sort_by_key(|&(_, count)| Reverse(count));
    let total: u32 = ops.iter().map(|&(_, count)| count + 1).sum();
    ops.insert(ESCAPE, (WordOp::ESCAPE, 0));
    for (number, (op, count)) in ops.into_iter().enumerate() {
        // Context 0 is reserved for words at which no token starts.
        let context = (number + 1).min(CONTEXTS - 1) as u8;
        model.ops[number] = WordOp { context, ..op };
        model.costs[number] = (total / (count + 1)).ilog2().min(OP_BITS + 4) as u8;
    }
}

fn fit_codes(counts: &Counts, model: &mut WordModel) {
    let uses = counts.uses();
    let total = f64::from(uses.iter().sum::<u32>() + OPS as u32);
    for (table, row) in model.tables.iter_mut().zip(&counts.by_context) {
        let weight = |op: usize| f64::from(row[op]) + SMOOTHING * f64::from(uses[op] + 1) / total;
        let all: f64 = (0..OPS).map(weight).sum();
        // An op that is rarer than 1 in 700 gets no code. Its code would make the other codes longer by more
        // than the escape costs.
        let (coded, escaped): (Vec<_>, Vec<_>) =
            (0..OPS).partition(|&op| op < ESCAPE && weight(op) * 700.0 > all);
        let mut weights: Vec<_> = coded.into_iter().map(|op| (op, weight(op))).collect();
        weights.push((ESCAPE, escaped.into_iter().map(weight).sum()));
        fill_table(table, &weights);
    }
}

/// Assigns a prefix code to each op, and fills the decoding table. All codes start at the longest length.
/// Then, while table entries are free, the code that gains the most for each entry it takes is shortened by
/// one bit.
fn fill_table(table: &mut [DecodeEntry; CODES], weights: &[(usize, f64)]) {
    let mut codes: Vec<_> = weights
        .iter()
        .map(|&(op, weight)| (1_usize, op, weight))
        .collect();
    let mut free = CODES - codes.len();
    while let Some((entries, _, gain)) = codes
        .iter_mut()
        .filter(|(entries, ..)| *entries <= free && *entries < CODES / 2)
        .max_by(|one, other| one.2.total_cmp(&other.2))
    {
        free -= *entries;
        (*entries, *gain) = (2 * *entries, *gain / 2.0);
    }
    codes.sort_by_key(|&(entries, ..)| Reverse(entries));
    let mut next = 0_usize;
    for (entries, op, _) in codes {
        let length = CODE_BITS - entries.ilog2();
        // The decoder reads the lowest bit first, so the table is indexed by the reversed code.
        for code in next..next + entries {
            table[code.reverse_bits() >> (usize::BITS - CODE_BITS)] = DecodeEntry {
                op: op as u8,
                length: length as u8,
            };
        }
        next += entries;
    }
}
