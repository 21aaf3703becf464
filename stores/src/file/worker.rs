//! The one thread that serves each file. It takes jobs in order and finishes each, whatever becomes of the caller.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use steadfast::dedup::{Answer, Request};
use tokio::sync::{mpsc, oneshot};

use super::fault::Fault;
use super::records::Records;

const QUEUED_JOBS: usize = 16;

/// By each file's real path.
static THREADS: Mutex<BTreeMap<PathBuf, Thread>> = Mutex::new(BTreeMap::new());

struct Thread {
    jobs: mpsc::WeakSender<Job>,
    handle: JoinHandle<()>,
}

pub(super) type Reply<T> = oneshot::Sender<Result<T, Fault>>;

pub(super) enum Job {
    Apply(Vec<Request>, Reply<Vec<Answer>>),
    Sweep(Reply<bool>),
}

/// The thread closes the file and ends when the last of these is dropped.
pub(super) struct Worker(mpsc::Sender<Job>);

impl Worker {
    pub async fn of(path: PathBuf) -> Result<Self, Fault> {
        let found = tokio::task::spawn_blocking(move || Self::find_or_start(real_path(&path)?));
        found.await.map_err(|_| Fault::Stopped)?
    }

    pub async fn send(&self, job: Job) -> Result<(), Fault> {
        self.0.send(job).await.map_err(|_| Fault::Stopped)
    }

    fn find_or_start(path: PathBuf) -> Result<Self, Fault> {
        let mut threads = THREADS.lock();
        threads.retain(|_, thread| !thread.handle.is_finished());
        if let Some(jobs) = threads.get(&path).and_then(|thread| thread.jobs.upgrade()) {
            return Ok(Self(jobs));
        }
        let (closing, records) = (threads.remove(&path), Records::new(path.clone()));
        let (jobs, queue) = mpsc::channel(QUEUED_JOBS);
        let handle = thread::Builder::new().name("steadfast-dedup".to_owned()).spawn(move || {
            if let Some(closing) = closing {
                _ = closing.handle.join();
            }
            serve(records, queue);
        })?;
        threads.insert(path, Thread { jobs: jobs.downgrade(), handle });
        Ok(Self(jobs))
    }
}

/// The same for every spelling of the path, whether or not the file exists yet.
fn real_path(path: &Path) -> Result<PathBuf, Fault> {
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { break };
        path.pop();
        path.push(target);
    }
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Fault::Foreign)?;
    Ok(folder.canonicalize()?.join(name))
}

fn serve(mut records: Records, mut queue: mpsc::Receiver<Job>) {
    let mut jobs = Vec::new();
    while queue.blocking_recv_many(&mut jobs, QUEUED_JOBS) > 0 {
        let (mut batches, mut replies, mut sweeps) = (Vec::new(), Vec::new(), Vec::new());
        for job in jobs.drain(..) {
            match job {
                Job::Apply(batch, reply) => {
                    batches.push(batch);
                    replies.push(reply);
                }
                Job::Sweep(reply) => sweeps.push(reply),
            }
        }
        match records.apply(&batches) {
            Ok(answers) => replies.into_iter().zip(answers).for_each(|(reply, answers)| _ = reply.send(Ok(answers))),
            Err(fault) => replies.into_iter().for_each(|reply| _ = reply.send(Err(fault.clone()))),
        }
        sweeps.into_iter().for_each(|reply| _ = reply.send(records.sweep()));
    }
    records.close();
}
