//! The buffer that the word encoder fills with tokens, and that the word decoder reads.

use crate::page::PAGE;

/// A buffer for one page's tokens. The bytes after the tokens may be anything. The fixed length lets the
/// compiler drop the bounds checks.
pub type Tokens = [u8; PAGE + 8];
