//! `steadfast run` as a child process.

use std::fs::{self, File};
use std::process::{Child, Command};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use steadfast_tests::eventually;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub struct Steadfast {
    child: Child,
    folder: TempDir,
}

impl Steadfast {
    /// Runs this config, with an admin server on a free port.
    pub fn run(config: &str) -> Self {
        Self::start("run", config)
    }

    pub fn start(action: &str, config: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("steadfast.toml");
        fs::write(&path, format!("admin = {{ listen = \"127.0.0.1:0\" }}\n{config}")).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_steadfast"));
        command.arg(action).arg(path).env_remove("RUST_LOG").env_remove("CLICOLOR_FORCE").stderr(log);
        Self { child: command.spawn().unwrap(), folder }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join("log")).unwrap()).into_owned()
    }

    /// The admin server's response, status line included.
    pub async fn ask(&self, method: &str, path: &str, json: &str) -> String {
        let address = || Some(self.log().split_once("/readyz at http://")?.1.split_once('\n')?.0.to_owned());
        eventually("the admin server listens", async || address().is_some()).await;
        let headers = format!("host: localhost\r\ncontent-type: application/json\r\ncontent-length: {}", json.len());
        let (mut stream, mut response) = (TcpStream::connect(address().unwrap()).await.unwrap(), String::new());
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{json}").as_bytes()).await.unwrap();
        stream.read_to_string(&mut response).await.unwrap();
        response
    }

    /// Waits until the response to a GET holds `text`.
    pub async fn shows(&self, path: &str, text: &str) -> String {
        let mut response = String::new();
        eventually(&format!("{path} shows `{text}`"), async || {
            response = self.ask("GET", path, "").await;
            response.contains(text)
        })
        .await;
        response
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().try_into().unwrap()), signal).unwrap();
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually("the process exits", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap().code()
    }

    pub async fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        assert_eq!(self.exit_code().await, Some(0));
    }
}

impl Drop for Steadfast {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("steadfast's log:\n{}", self.log());
        }
    }
}
