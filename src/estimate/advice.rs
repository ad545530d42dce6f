//! Turns an estimate into a recommendation: a sentence or two, and a command to run next.

use denseram_size as size;

use super::report::{Advice, Cost, Estimate, EstimatedUse, Recommendation};

/// denseram is recommended only if it needs less than this fraction of zram's RAM. A smaller saving is within
/// the estimate's error, and zram is faster.
const WORTHWHILE_RAM_RATIO: f64 = 0.9;
/// The least data, in bytes, whose compression can be judged. With less, partly filled pages distort the
/// result.
const MIN_MEANINGFUL_BYTES: u64 = 2 * size::MIB;

/// `command` sets denseram up as it was estimated.
pub fn advise(estimate: &Estimate, command: String) -> Advice {
    let Estimate {
        denseram,
        zram_lz4,
        zram_zstd,
        data_bytes,
        ..
    } = *estimate;
    let (codec, zram) = match has_more_room(zram_zstd, zram_lz4) {
        true => ("zstd", zram_zstd),
        false => ("lz4", zram_lz4),
    };
    let growing = |cost: Cost| cost.memory_bytes - cost.fixed_bytes;
    let (choice, text) = if data_bytes < MIN_MEANINGFUL_BYTES {
        let data = size::format(data_bytes);
        let text = format!(
            "With only {data} there is too little to judge by, and no reason to leave zram."
        );
        (Recommendation::Zram, text)
    } else if estimate.usage == EstimatedUse::Mount
        && denseram.memory_bytes.min(zram.memory_bytes) > estimate.ram_bytes
    {
        let ram = size::format(estimate.ram_bytes);
        (
            Recommendation::Neither,
            format!("Even compressed, this data does not fit in {ram} of RAM."),
        )
    } else if growing(denseram).min(growing(zram)) as f64 > WORTHWHILE_RAM_RATIO * data_bytes as f64
    {
        let text = "zram is the better choice, if any: this data hardly compresses, so neither would save RAM.";
        (Recommendation::Zram, text.into())
    } else {
        match estimate.usage {
            EstimatedUse::Swap => for_swap(estimate, codec, zram),
            EstimatedUse::Mount => for_a_disk(denseram, codec, zram),
        }
    };
    Advice {
        choice,
        text,
        command: (choice == Recommendation::Denseram).then_some(command),
    }
}

fn has_more_room(one: Cost, other: Cost) -> bool {
    match one
        .half_of_ram_holds_bytes
        .zip(other.half_of_ram_holds_bytes)
    {
        Some((one, other)) => one > other,
        None => one.memory_bytes < other.memory_bytes,
    }
}

/// Swap matters when RAM is full. So this goes by what the devices would hold then, not by today's amount of data.
fn for_swap(estimate: &Estimate, codec: &str, zram: Cost) -> (Recommendation, String) {
    let holds = [estimate.denseram, estimate.denseram_under_pressure, zram]
        .map(|cost| cost.half_of_ram_holds_bytes.unwrap_or(0));
    let ([at_rest, pressed, theirs], ram) =
        (holds.map(size::format), size::format(estimate.ram_bytes));
    let figures = format!(
        "In half of {ram} of RAM, denseram would hold {at_rest} of such memory once idle, and {pressed} under \
         pressure. zram with {codec} would hold {theirs}."
    );
    conclude(figures, holds[2] as f64 / holds[0].max(1) as f64)
}

fn for_a_disk(own: Cost, codec: &str, zram: Cost) -> (Recommendation, String) {
    let [ours, theirs] = [own, zram].map(|cost| size::format(cost.memory_bytes));
    let figures = format!("denseram would need {ours} of RAM, and zram with {codec} {theirs}.");
    conclude(figures, own.memory_bytes as f64 / zram.memory_bytes as f64)
}

/// `ratio` is the RAM that denseram needs for some data, divided by the RAM that zram needs.
fn conclude(figures: String, ratio: f64) -> (Recommendation, String) {
    let (choice, conclusion) = if ratio < WORTHWHILE_RAM_RATIO {
        (
            Recommendation::Denseram,
            format!(
                "denseram is the better choice: it has {:.1} times the room.",
                1.0 / ratio
            ),
        )
    } else if ratio < 1.0 {
        (
            Recommendation::Zram,
            "So small a gain is within the estimate's error. Choose zram, which is faster.".into(),
        )
    } else {
        (
            Recommendation::Zram,
            "zram is the better choice: it has as much room or more, and is faster.".into(),
        )
    };
    (choice, format!("{figures} {conclusion}"))
}
