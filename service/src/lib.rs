//! Runs Steadfast consumers as a service, with a config file, health checks and metrics.
//!
//! [`Config`] reads the file that `steadfast run` takes. A [`Service`] runs consumers together, whether they come
//! from that file or from your own code. [`HttpHandler`] POSTs each message to a URL.
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let shutdown = steadfast::shutdown_signal()?;
//! let config = steadfast_service::Config::load("steadfast.toml")?;
//! config.into_service().run_until(shutdown).await?;
//! # Ok(())
//! # }
//! ```

mod admin;
mod config;
mod http;
mod service;
mod text;

pub use config::{Config, ConfigError};
pub use http::{HttpHandler, StatusClass};
pub use service::{Service, ServiceError};
