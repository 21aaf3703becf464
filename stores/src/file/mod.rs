//! A dedup store in a SQLite file.

mod database;
mod fault;
mod lock;
mod records;
mod worker;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use steadfast::dedup::{Answer, Request, Store, StoreError, StoreFuture};
use tokio::sync::{OnceCell, oneshot};

use self::fault::Fault;
use self::worker::{Job, Reply, Worker};

/// A dedup store in a local file, which survives `kill -9`. One process has it at a time, and any other waits.
///
/// Clones share it, and so do stores that are made from the same path.
#[derive(Clone)]
pub struct File {
    path: PathBuf,
    worker: Arc<OnceCell<Worker>>,
}

impl File {
    /// The file is opened, or created, on first use. Its folder must exist.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), worker: Arc::default() }
    }

    async fn ask<T>(&self, job: impl FnOnce(Reply<T>) -> Job) -> Result<T, StoreError> {
        let answered = async {
            let worker = self.worker.get_or_try_init(|| Worker::of(self.path.clone())).await?;
            let (reply, answer) = oneshot::channel();
            worker.send(job(reply)).await?;
            answer.await.map_err(|_| Fault::Stopped)?
        };
        answered.await.map_err(|fault| format!("the file {} {fault}", self.path.display()).into())
    }
}

impl Store for File {
    fn apply<'a>(&'a self, requests: &'a [Request]) -> StoreFuture<'a, Vec<Answer>> {
        Box::pin(self.ask(|reply| Job::Apply(requests.to_vec(), reply)))
    }

    fn sweep(&self) -> StoreFuture<'_, bool> {
        Box::pin(self.ask(Job::Sweep))
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("File").field(&self.path).finish()
    }
}
