//! Puts a count and its noun together, for messages.

/// Formats a count with the right noun: `1 file`, `2 files`.
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
