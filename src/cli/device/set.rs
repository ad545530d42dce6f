//! `denseram set`: changes the settings of a running device.

use denseram_device::{self as device, Changes};
use denseram_store::Algorithm;

use super::arguments::{
    BudgetFlag, DeviceName, LimitFlag, parse_algorithm, parse_budget, parse_limit,
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct SetArgs {
    #[command(flatten)]
    device: DeviceName,
    /// Grow a mounted disk to this size, at most 8 times its original size
    #[arg(long, group = "change", value_parser = device::parse_size)]
    size: Option<u64>,
    /// How often to sync a kept directory, such as 30m, or never
    #[arg(long, group = "change", value_name = "DURATION", value_parser = device::parse_interval)]
    sync_interval: Option<std::time::Duration>,
    /// The most RAM that the device may use, or none
    #[arg(long, group = "change", value_name = "SIZE", value_parser = parse_limit)]
    limit: Option<LimitFlag>,
    /// The compression algorithm for new writes: auto, lz4, zstd or zstd:LEVEL
    #[arg(long, group = "change", value_parser = parse_algorithm)]
    algorithm: Option<Algorithm>,
    /// The most to write to the backing store in a day, or none
    #[arg(long, group = "change", value_name = "SIZE_PER_DAY", value_parser = parse_budget)]
    write_budget: Option<BudgetFlag>,
}

pub fn run(arguments: &SetArgs) -> anyhow::Result<()> {
    let changes = Changes {
        size: arguments.size,
        sync_interval: arguments.sync_interval,
        limit: arguments.limit.as_ref().map(|limit| limit.bytes),
        limit_formula: arguments.limit.clone().and_then(|limit| limit.formula),
        algorithm: arguments.algorithm,
        write_budget: arguments.write_budget.map(|budget| budget.0),
    };
    device::set(&arguments.device.name, &changes)
}
