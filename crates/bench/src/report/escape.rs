//! Makes imported text harmless to a terminal or a spreadsheet.

/// Replaces control characters, so that imported text cannot send commands to the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Prefixes an apostrophe if a spreadsheet would otherwise run `text` as a formula.
pub fn as_spreadsheet_text(text: &str) -> String {
    match text.trim_start().starts_with(['=', '+', '-', '@']) {
        true => format!("'{text}"),
        false => text.into(),
    }
}
