//! Pictures of the running node, for `ps`, `/metrics` and the status page.
//!
//! All three are drawn from one list of the fleet, so they cannot disagree.

mod fleet;
mod metrics;
mod overview;

pub use self::{
    fleet::{Member, Standing, fleet},
    metrics::metrics,
    overview::overview,
};
