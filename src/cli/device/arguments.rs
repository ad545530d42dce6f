//! Parses the arguments that several device verbs take: the name, the limit, the budget and the algorithm.

use denseram_device::parse_name;
use denseram_store::Algorithm;

use crate::cli::output::print_message;

#[derive(clap::Args)]
pub struct DeviceName {
    /// The device's name
    #[arg(value_parser = parse_name)]
    pub name: String,
}

/// The value of `--write-budget`, in bytes a day. `None` means no budget.
#[derive(Clone, Copy)]
pub struct BudgetFlag(pub Option<u64>);

/// The value of `--limit`: its bytes, and its original text if it depends on the machine's RAM.
#[derive(Clone, Default)]
pub struct LimitFlag {
    pub bytes: Option<u64>,
    pub formula: Option<String>,
}

pub fn parse_limit(text: &str) -> Result<LimitFlag, String> {
    if text == "none" {
        return Ok(LimitFlag::default());
    }
    Ok(LimitFlag {
        // As for zram, a limit of 0 is no limit.
        bytes: Some(denseram_size::parse(text)?).filter(|&bytes| bytes > 0),
        formula: denseram_device::amount::formula(text),
    })
}

pub fn parse_budget(text: &str) -> Result<BudgetFlag, String> {
    match text.strip_suffix("/day").unwrap_or(text) {
        "none" => Ok(BudgetFlag(None)),
        amount => denseram_size::parse(amount).map(|bytes| BudgetFlag(Some(bytes))),
    }
}

pub fn parse_algorithm(text: &str) -> Result<Algorithm, String> {
    if matches!(text, "lzo" | "lzo-rle") {
        print_message(format!("there is no {text}; using lz4, which is closest"));
        return Ok(Algorithm::Lz4);
    }
    text.parse()
}
