//! Parses and formats human-readable sizes and counts.

/// Bytes in a kibibyte.
pub const KIB: u64 = 1 << 10;
/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// Bytes in a gibibyte.
pub const GIB: u64 = 1 << 30;

const UNITS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// This machine's RAM in bytes.
pub fn total_ram() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram as u64 * u64::from(info.mem_unit)
}

/// Parses `4096`, `1G`, `1GiB`, `1gb`, `1.5G` or `50%` (of this machine's RAM) to bytes. All units are powers
/// of 1024.
pub fn parse(text: &str) -> Result<u64, String> {
    parse_with_ram(text, total_ram())
}

/// Like [`parse`], with percentages taken of `ram` bytes.
pub fn parse_with_ram(text: &str, ram: u64) -> Result<u64, String> {
    let unreadable = || format!("{text:?} is not a size; write it like 512M, 1.5G or 50% (of RAM)");
    let trimmed = text.trim();
    let digits = trimmed
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let number: f64 = number.parse().map_err(|_| unreadable())?;
    let unit = unit.trim_start().to_ascii_uppercase();
    let scale = match unit.as_str() {
        "" | "B" if number.fract() == 0.0 => 1.0,
        "%" => ram as f64 / 100.0,
        _ => {
            let power = UNITS
                .iter()
                .position(|&letter| matches!(unit.strip_prefix(letter), Some("" | "B" | "IB")))
                .ok_or_else(unreadable)?;
            (KIB << (10 * power)) as f64
        }
    };
    let bytes = number * scale;
    if bytes >= (1u64 << 53) as f64 {
        return Err(format!("{text:?} is too large; a size must be under 8 PiB"));
    }
    Ok(bytes as u64)
}

/// Formats a size for display, as in `512 B`, `448 MiB` or `1.5 GiB`.
pub fn format(bytes: u64) -> String {
    if bytes < KIB {
        return format!("{bytes} B");
    }
    let power = (bytes.ilog2() as usize / 10).min(UNITS.len());
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}iB", number.trim_end_matches(".0"), UNITS[power - 1])
}

/// Formats a count with the words that agree with it: `1 file is`, `2 files are`.
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_is_singular() {
        let said = [0, 1, 2].map(|count| counted(count, "file", "files"));
        assert_eq!(said, ["0 files", "1 file", "2 files"]);
    }

    #[test]
    fn every_spelling_is_binary() {
        for text in [
            "1G",
            "1g",
            "1GiB",
            "1GB",
            "1 gib",
            "1024M",
            "1073741824",
            "25%",
        ] {
            assert_eq!(parse_with_ram(text, 4 * GIB), Ok(GIB), "{text}");
        }
        assert_eq!(parse("1.5G"), Ok(1536 * MIB));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in [
            "", "G", "-1G", "1X", "1.2.3M", "1,5G", "1.5", "1e9", "99999P",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_read_naturally() {
        let shown = [0, 1023, KIB, 448 * MIB, 1536 * MIB].map(format);
        assert_eq!(shown, ["0 B", "1023 B", "1 KiB", "448 MiB", "1.5 GiB"]);
    }
}
