//! The whole process's log, for a test that has the process to itself.

use std::io;

use parking_lot::Mutex;

/// All that has been logged since [`capture`].
pub static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Capture;

impl io::Write for Capture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends every thread's log, at its fullest, to [`LOG`].
pub fn capture() {
    tracing_subscriber::fmt().with_env_filter("trace").with_writer(|| Capture).init();
}
