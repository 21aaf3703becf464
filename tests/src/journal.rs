//! A record of handler calls that several processes share, and that outlives them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use steadfast::testing::{Call, TestMessage};
use tokio::time::Instant;

/// What happened in a process.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// A call began. The id is the process's own.
    Began { id: u64, payload: String, attempt: u32 },
    /// A call returned.
    Ended { id: u64, succeeded: bool },
    /// The process died or was frozen, which ends its calls as far as order goes.
    Halted,
}

/// A file of events, one on each line.
pub struct Journal {
    path: PathBuf,
    file: File,
    opened: (SystemTime, Instant),
}

impl Journal {
    /// Opens or creates it.
    pub fn open(path: &Path) -> Self {
        let file = File::options().create(true).append(true).open(path).unwrap();
        Self { path: path.to_owned(), file, opened: (SystemTime::now(), Instant::now()) }
    }

    /// Appends in one write, so that the lines of different processes do not mix.
    pub fn record(&self, process: u32, event: Event) {
        let line = serde_json::to_string(&(process, SystemTime::now(), event)).unwrap() + "\n";
        (&self.file).write_all(line.as_bytes()).unwrap();
    }

    /// Every call since it was opened, with its process, in the order in which they started.
    pub fn calls(&self) -> Vec<(u32, Call)> {
        let text = fs::read_to_string(&self.path).unwrap();
        let (mut calls, mut running) = (Vec::new(), HashMap::new());
        // The last line may still be being written, and a kill can cut one short at the end of a page.
        let lines = text.lines().filter_map(|line| serde_json::from_str(&line[line.rfind('[')?..]).ok());
        for (process, at, event) in lines {
            let at = self.opened.1 + SystemTime::duration_since(&at, self.opened.0).unwrap();
            match event {
                Event::Began { id, payload, attempt } => {
                    running.insert((process, id), calls.len());
                    let message = TestMessage::new(payload);
                    calls.push((process, Call { message, attempt, started: at, ended: None, succeeded: false }));
                }
                Event::Ended { id, succeeded } => {
                    if let Some(index) = running.remove(&(process, id)) {
                        (calls[index].1.ended, calls[index].1.succeeded) = (Some(at), succeeded);
                    }
                }
                Event::Halted => {
                    for (_, index) in running.extract_if(|&(owner, _), _| owner == process) {
                        calls[index].1.ended = Some(at);
                    }
                }
            }
        }
        calls
    }
}
