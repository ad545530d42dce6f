//! Tells the caller how far an estimate has come.

#[derive(Clone, Copy, PartialEq)]
pub enum EstimateStage {
    Listing,
    Reading,
    Recompressing,
}

/// A callback that receives the current stage, and the fraction of that stage that is done (0 to 1).
pub type ProgressCallback<'a> = &'a dyn Fn(EstimateStage, f64);
