//! A PostgreSQL server that one test has to itself, and so may crash.

use std::net::TcpListener;
use std::process::Command;

pub struct OwnServer {
    port: u16,
}

impl OwnServer {
    pub async fn start() -> Self {
        // Below the ports of outgoing connections, one of which could take it during a restart.
        let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
        let server = Self { port: std::iter::repeat_with(|| fastrand::u16(20_000..28_000)).find(is_free).unwrap() };
        server.run(&["up", "postgres"]).await;
        server
    }

    pub fn url(&self) -> String {
        format!("postgres://steadfast@127.0.0.1:{}/postgres", self.port)
    }

    /// Stops it without a checkpoint, and returns when it has recovered.
    pub async fn crash_and_restart(&self) {
        self.run(&["restart-postgres"]).await;
    }

    async fn run(&self, arguments: &[&str]) {
        let output = tokio::process::Command::from(self.script(arguments)).output().await.unwrap();
        assert!(output.status.success(), "{arguments:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    }

    fn script(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/brokers"));
        // PostgreSQL has the seventh of the script's ports.
        command.args(arguments).env("STEADFAST_BROKERS_PORT", (self.port - 6).to_string());
        command
    }
}

impl Drop for OwnServer {
    fn drop(&mut self) {
        let _ = self.script(&["down", "postgres"]).output();
    }
}
