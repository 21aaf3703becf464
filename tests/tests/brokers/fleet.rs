//! Consumers as processes of their own; see `src/bin/member.rs`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use steadfast::testing::Call;
use steadfast::testing::guarantees::Evidence;
use steadfast_tests::journal::{Event, Journal};
use steadfast_tests::{Broker, eventually};
use tempfile::TempDir;

use crate::scene::Scene;

pub struct Fleet {
    journal: Journal,
    folder: TempDir,
}

pub struct Member<'a> {
    fleet: &'a Fleet,
    child: Child,
    log: PathBuf,
}

impl Fleet {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { journal: Journal::open(&folder.path().join("journal")), folder }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Starts a process with one consumer for each of these settings.
    pub fn start(&self, consumers: &[&Value]) -> Member<'_> {
        let log = self.file(&format!("log-{}", fastrand::u64(..)));
        let mut command = Command::new(env!("CARGO_BIN_EXE_member"));
        command.arg(self.file("journal")).args(consumers.iter().map(ToString::to_string));
        let child = command.stdin(Stdio::piped()).stderr(File::create(&log).unwrap()).spawn().unwrap();
        Member { fleet: self, child, log }
    }

    pub fn calls(&self) -> Vec<Call> {
        self.journal.calls().into_iter().map(|(_, call)| call).collect()
    }

    pub async fn evidence(&self, scene: &Scene<impl Broker>) -> Evidence {
        Evidence { calls: self.calls(), ..scene.evidence().await }
    }
}

impl Member<'_> {
    pub fn calls(&self) -> Vec<Call> {
        let calls = self.fleet.journal.calls().into_iter();
        calls.filter_map(|(process, call)| (process == self.child.id()).then_some(call)).collect()
    }

    pub fn successes(&self) -> usize {
        self.calls().iter().filter(|call| call.succeeded).count()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        self.fleet.journal.record(self.child.id(), Event::Halted);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", async || self.has_exited()).await;
        self.child.wait().unwrap()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub async fn stop(mut self) {
        self.child.stdin = None;
        assert_eq!(self.exit().await.code(), Some(0));
    }

    /// `kill -9`.
    pub fn kill(mut self) {
        assert!(!self.has_exited(), "it had already ended");
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.fleet.journal.record(self.child.id(), Event::Halted);
        println!("the log of process {}:\n{}", self.child.id(), self.log());
    }
}
