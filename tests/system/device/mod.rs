//! The verbs that create, change and remove a device.

mod control;
mod create;
mod doubt;
mod estimate;
mod full;
mod kept;
mod limits;
mod live;
mod mounts;
mod refusals;
mod revival;
mod trainer;
mod upgrade;
