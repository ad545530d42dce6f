//! The compression algorithms that a user can choose for a store.

use std::fmt;
use std::str::FromStr;

/// How a store compresses pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Each write uses the fast codec that suits the page, or a dense one near the limit. Maintenance later
    /// recompresses idle pages, with a dictionary trained on the store's own data, and merges duplicates.
    #[default]
    Auto,
    /// Each page is compressed alone with lz4. This uses the most memory.
    Lz4,
    /// Each page is compressed alone with zstd at this level. The level is clamped to the range 1 to 19.
    Zstd(u8),
}

impl Algorithm {
    const MAX_LEVEL: u8 = denseram_codec::zstd::MAX_LEVEL;
    const DEFAULT_LEVEL: u8 = 3;
    const LZ4_CODE: u64 = 0x100;

    pub(super) fn to_code(self) -> u64 {
        match self {
            Self::Auto => 0,
            Self::Lz4 => Self::LZ4_CODE,
            Self::Zstd(level) => level.clamp(1, Self::MAX_LEVEL).into(),
        }
    }

    pub(super) fn from_code(code: u64) -> Self {
        match u8::try_from(code) {
            Ok(0) => Self::Auto,
            Ok(level) => Self::Zstd(level),
            Err(_) => Self::Lz4,
        }
    }
}

impl FromStr for Algorithm {
    type Err = String;

    /// Parses `auto`, `lz4`, `zstd` or `zstd:LEVEL`.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "lz4" => Ok(Self::Lz4),
            "zstd" => Ok(Self::Zstd(Self::DEFAULT_LEVEL)),
            "lzo" | "lzo-rle" => Err(format!("there is no {text}; lz4 is the closest")),
            other => match other.strip_prefix("zstd:").map(str::parse) {
                Some(Ok(level @ 1..=Self::MAX_LEVEL)) => Ok(Self::Zstd(level)),
                Some(_) => Err(format!("zstd's levels are 1 to {}", Self::MAX_LEVEL)),
                None => Err(format!(
                    "{text:?} is not an algorithm; choose auto, lz4, zstd or zstd:LEVEL"
                )),
            },
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Lz4 => formatter.write_str("lz4"),
            Self::Zstd(level) => write!(formatter, "zstd:{level}"),
        }
    }
}
