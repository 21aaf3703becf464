//! Runs the engine on Tokio.

mod control;
mod driver;
mod queue;
mod router;
mod run;
mod runner;
mod signal;
mod solo;
mod stations;
mod work;
mod workers;

pub use control::{Control, Release};
pub use runner::Runner;
pub use signal::shutdown_signal;
pub(crate) use work::{work, work_batches};
pub(crate) use workers::Pool;
