//! What is worked out from generated code, or added to it, whichever generator wrote it.

mod cost;
mod guards;
mod prefetch;
mod resume;
mod rounding;

pub use cost::{Cost, cost};
pub use guards::add_guards;
pub use prefetch::split_loads;
pub use resume::{Budget, SavedState, add_resumable};
pub use rounding::add_rounding;
