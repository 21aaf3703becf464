use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Usage, UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tokio::sync::Notify;

use crate::workload;

/// Checks that every message is handled, and times all but the first tenth, which hold the start-up.
pub struct Tally {
    seen: Vec<AtomicBool>,
    distinct: AtomicUsize,
    start: OnceLock<(Instant, nix::Result<Usage>)>,
    end: OnceLock<(Instant, nix::Result<Usage>)>,
    done: Notify,
}

#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub per_second: f64,
    /// Of the whole process, the client's threads included.
    pub cpu_micros: f64,
    pub peak_mib: f64,
}

impl Tally {
    pub fn leak(messages: u32) -> &'static Self {
        Box::leak(Box::new(Self {
            seen: (0..messages).map(|_| AtomicBool::new(false)).collect(),
            distinct: AtomicUsize::new(0),
            start: OnceLock::new(),
            end: OnceLock::new(),
            done: Notify::new(),
        }))
    }

    pub fn count(&self, payload: &[u8]) {
        if workload::id(payload).and_then(|id| self.seen.get(id)).is_some_and(|seen| !seen.swap(true, Relaxed)) {
            self.count_any();
        }
    }

    /// For a run that handles only some of the messages.
    pub fn count_any(&self) {
        let distinct = self.distinct.fetch_add(1, Relaxed) + 1;
        let now = || (Instant::now(), getrusage(UsageWho::RUSAGE_SELF));
        if distinct == self.seen.len() / 10 {
            self.start.get_or_init(now);
        } else if distinct == self.seen.len() {
            self.end.get_or_init(now);
            self.done.notify_one();
        }
    }

    pub fn is_complete(&self) -> bool {
        self.end.get().is_some()
    }

    pub async fn completed(&self) {
        self.done.notified().await;
    }

    pub fn measurement(&self) -> Result<Measurement> {
        let (&(began, before), &(ended, after)) =
            self.start.get().zip(self.end.get()).context("messages were missed")?;
        let cpu = |usage: Usage| (usage.user_time() + usage.system_time()).num_microseconds() as f64;
        let messages = (self.seen.len() - self.seen.len() / 10) as f64;
        Ok(Measurement {
            per_second: messages / (ended - began).as_secs_f64(),
            cpu_micros: (cpu(after?) - cpu(before?)) / messages,
            peak_mib: peak_mib()?,
        })
    }
}

/// `getrusage` would count the peak of the parent, from before the `exec`.
pub fn peak_mib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("the benchmark needs Linux")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.per_second, self.cpu_micros, self.peak_mib)
    }
}

impl FromStr for Measurement {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?[..] {
            [per_second, cpu_micros, peak_mib] => Ok(Self { per_second, cpu_micros, peak_mib }),
            _ => bail!("a run printed {text:?}, not a measurement"),
        }
    }
}
