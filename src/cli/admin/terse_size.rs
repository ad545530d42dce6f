//! Formats sizes for the tables of `list` and `top`.

use denseram_size as size;

/// Formats a size for a narrow column, as util-linux does: `0B`, `448M`, `1.5G`.
pub fn terse_size(bytes: u64) -> String {
    size::format(bytes).replace(' ', "").replace("iB", "")
}
