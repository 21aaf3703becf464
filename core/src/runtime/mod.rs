//! Runs the engine on Tokio.

mod driver;
mod queue;
mod runner;
mod signal;
mod solo;
mod workers;

pub use runner::Runner;
pub use signal::shutdown_signal;
