//! Each test runs itself again as a child process, which writes to the file.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::*;

const PATH_VARIABLE: &str = "STEADFAST_TEST_CHILD_FILE";
const BATCH: u32 = 20;

struct Writer(Child);

impl Writer {
    fn start(test: &str, path: &Path, shell_setup: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{shell_setup} exec \"$0\" --exact crashes::{test} --nocapture")]);
        command.arg(std::env::current_exe().unwrap()).env(PATH_VARIABLE, path).stdout(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    /// How many ids have been answered, after each batch.
    fn progress(&mut self) -> impl Iterator<Item = u32> + use<> {
        let lines = BufReader::new(self.0.stdout.take().unwrap()).lines();
        lines.filter_map(|line| line.unwrap().split_once("answered ")?.1.parse().ok())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Returns the first id of the batch that failed, and why.
async fn write_until_failure(store: &File) -> (u32, String) {
    for first in (0..1_000_000).step_by(BATCH as usize) {
        store.apply(&batch(first..first + BATCH, 1, HOLD)).await.unwrap();
        match store.apply(&batch(first..first + BATCH, 1, COMPLETE)).await {
            Ok(_) => println!("answered {}", first + BATCH),
            Err(error) => return (first, error.to_string()),
        }
    }
    panic!("nothing stopped the writer");
}

async fn assert_done(store: &File, ids: u32) {
    let answers = store.apply(&batch(0..ids, 2, HOLD)).await.unwrap();
    assert_eq!(answers.iter().filter(|&answer| *answer == Done(None)).count(), ids as usize);
}

#[tokio::test]
async fn every_answered_completion_survives_kill_9() {
    if let Some(path) = std::env::var_os(PATH_VARIABLE) {
        panic!("{:?}", write_until_failure(&File::new(path)).await);
    }
    let (_folder, path) = place();
    // Each writer goes further than the last, and the final one beyond the point where the log starts over.
    let mut answered = 0;
    for batches in [1, 3, 10, 30, 300] {
        let mut writer = Writer::start("every_answered_completion_survives_kill_9", &path, "");
        let mut progress = writer.progress();
        let target = answered + batches * BATCH;
        answered = progress.find(|&ids| ids >= target).unwrap();
        let successor = File::new(&path);
        let error = successor.apply(&[]).await.unwrap_err().to_string();
        assert!(error.contains("is locked by another process; this one waits"), "{error}");
        drop(writer);
        answered = progress.last().unwrap_or(answered);
        assert_done(&successor, answered).await;
        close(successor, &path).await;
        std::fs::File::open(path.with_extension("db-lock")).unwrap().lock().unwrap();
    }
}

/// A limit on the size of files stands in for a full disk.
#[tokio::test]
async fn a_completion_that_cannot_be_written_is_an_error_and_stays_held() {
    if let Some(path) = std::env::var_os(PATH_VARIABLE) {
        let store = File::new(&path);
        let (first, error) = write_until_failure(&store).await;
        assert!(error.contains("disk is sound and has room"), "{error}");
        assert!(std::fs::File::open(Path::new(&path).with_extension("db-lock")).unwrap().try_lock().is_err());
        assert_eq!(ask(&store, first, 2, HOLD).await, Busy);
        return;
    }
    let (_folder, path) = place();
    let test = "a_completion_that_cannot_be_written_is_an_error_and_stays_held";
    let mut writer = Writer::start(test, &path, "trap '' XFSZ; ulimit -f 400;");
    let answered = writer.progress().last().unwrap();
    assert!(writer.0.wait().unwrap().success());
    assert_done(&File::new(path), answered).await;
}
