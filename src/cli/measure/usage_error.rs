//! Marks an error as a mistake in the command line, so that the exit status says so.

use anyhow::Result;

/// A usage error that clap cannot detect, such as an invalid combination of flags. The exit status is 2.
#[derive(Debug)]
pub struct UsageError(String);

impl std::fmt::Display for UsageError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

pub fn usage_error<T>(message: impl Into<String>) -> Result<T> {
    Err(UsageError(message.into()).into())
}
