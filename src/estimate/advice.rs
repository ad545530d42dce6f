//! Turns an estimate into a recommendation: one sentence, and a command to run next.

use denseram_device::amount;
use denseram_size as size;

use super::report::{Advice, Cost, Estimate, EstimatedUse, Recommendation};

/// denseram is recommended only if it needs less than this fraction of zram's RAM. A smaller saving is within
/// the estimate's error, and zram is faster.
const WORTHWHILE_RAM_RATIO: f64 = 0.9;
/// The least data, in bytes, whose compression can be judged. With less, partly filled pages distort the
/// result.
const MIN_MEANINGFUL_BYTES: u64 = 2 * size::MIB;

/// The advice for a machine with `ram` bytes of RAM.
pub fn advise(estimate: &Estimate, ram: u64) -> Advice {
    let Estimate {
        zram_lz4,
        zram_zstd,
        ..
    } = *estimate;
    let own = Cost {
        memory_bytes: estimate.denseram.memory_bytes + estimate.program_bytes,
        fixed_bytes: estimate.denseram.fixed_bytes + estimate.program_bytes,
        ..estimate.denseram
    };
    let (codec, zram) = match zram_zstd.memory_bytes < zram_lz4.memory_bytes {
        true => ("zstd", zram_zstd),
        false => ("lz4", zram_lz4),
    };
    let [ours, theirs] = [own, zram].map(|cost| size::format(cost.memory_bytes));
    let data = size::format(estimate.data_bytes);
    let with_text = match estimate.program_bytes {
        0 => "",
        _ => " with its program text",
    };
    let command = Some(command(estimate, ram));
    let advice = |choice, text, command| Advice {
        choice,
        text,
        command,
    };

    if own.memory_bytes.min(zram.memory_bytes) > ram {
        let ram = size::format(ram);
        let text = format!("Even compressed, this data does not fit this machine's {ram} of RAM.");
        return advice(Recommendation::Neither, text, None);
    }
    if (own.memory_bytes as f64) < WORTHWHILE_RAM_RATIO * zram.memory_bytes as f64 {
        let percent = 100 - (100 * own.memory_bytes).div_ceil(zram.memory_bytes);
        let text = format!(
            "denseram would hold these {data} in {ours} of RAM{with_text}, {percent}% less \
             than zram with {codec}."
        );
        return advice(Recommendation::Denseram, text, command);
    }
    if estimate.data_bytes < MIN_MEANINGFUL_BYTES {
        let text = format!(
            "For only {data} zram is the better choice, if any: it has the lower fixed costs."
        );
        return advice(Recommendation::Zram, text, None);
    }
    // The bytes of RAM that each device needs for one more byte of such data.
    let [own_rate, zram_rate] = [own, zram]
        .map(|cost| (cost.memory_bytes - cost.fixed_bytes) as f64 / estimate.data_bytes as f64);
    if own_rate.min(zram_rate) > WORTHWHILE_RAM_RATIO {
        let text = "zram is the better choice, if any: this data hardly compresses, so neither \
                    would save RAM.";
        return advice(Recommendation::Zram, text.into(), None);
    }
    let handicap = own.fixed_bytes as f64 - WORTHWHILE_RAM_RATIO * zram.fixed_bytes as f64;
    let even = handicap / (WORTHWHILE_RAM_RATIO * zram_rate - own_rate);
    let verdict = format!("zram with {codec} is the better choice");
    if handicap > 0.0 && (0.0..ram as f64).contains(&even) {
        let text = format!(
            "For so little data {verdict}, at {theirs} against {ours}; denseram pays from \
             about {} of such data on.",
            size::format(even as u64)
        );
        return advice(Recommendation::Zram, text, command);
    }
    let text = format!(
        "{verdict} here: it is faster, and needs {theirs} where denseram needs {ours}{with_text}."
    );
    advice(Recommendation::Zram, text, None)
}

fn command(estimate: &Estimate, ram: u64) -> String {
    let size = estimate.denseram.size_bytes;
    match estimate.usage {
        EstimatedUse::Swap if size == 2 * ram => "sudo denseram create swap --swap".into(),
        EstimatedUse::Swap => format!(
            "sudo denseram create swap --size {} --swap",
            amount::write(size)
        ),
        EstimatedUse::Mount => format!(
            "sudo denseram create scratch --size {} --mount /mnt/scratch",
            amount::write(size)
        ),
    }
}
