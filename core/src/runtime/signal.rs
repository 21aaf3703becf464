use std::future::Future;

use crate::Error;

/// Listens from now on for SIGTERM and Ctrl-C, and returns a future that ends at the first.
///
/// From then on neither signal ends the process by itself. It must be called on a Tokio runtime with I/O enabled.
pub fn shutdown_signal() -> Result<impl Future<Output = ()> + Send, Error> {
    #[cfg(unix)]
    let listeners = {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::interrupt()).and_then(|interrupt| Ok((interrupt, signal(SignalKind::terminate())?)))
    };
    #[cfg(windows)]
    let listeners = {
        use tokio::signal::windows::{ctrl_c, ctrl_shutdown};
        ctrl_c().and_then(|interrupt| Ok((interrupt, ctrl_shutdown()?)))
    };
    let (mut interrupt, mut terminate) = listeners.map_err(|error| {
        Error::Runtime(format!("cannot listen for signals: {error}; use `run_until` to stop in another way"))
    })?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
