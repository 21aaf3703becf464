//! The file store, on real files and with real processes.
#![allow(clippy::unwrap_used, clippy::panic, reason = "these are tests")]

mod crashes;
mod refusals;

use std::path::{Path, PathBuf};
use std::time::Duration;

use steadfast::dedup::Answer::{Busy, Done, Granted};
use steadfast::dedup::{Action, Answer, Key, Request, Store};
use steadfast::testing::store_contract;
use steadfast_stores::File;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

const LONG: Duration = Duration::from_secs(600);
const HOLD: Action = Action::Hold(LONG);
const COMPLETE: Action = Action::Complete { ttl: LONG, result: None };
/// The ids 0, 1 and 2, done for good, with no result, an empty one and `receipt`; and 3, which has expired.
const FORMAT_1: &[u8] = include_bytes!("samples/format-1.db");

fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("dedup.db");
    (folder, path)
}

fn batch(ids: impl IntoIterator<Item = u32>, token: u64, action: Action) -> Vec<Request> {
    let request = |id: u32| Request { key: Key::new("billing", &id.to_be_bytes()), token, action: action.clone() };
    ids.into_iter().map(request).collect()
}

async fn ask(store: &File, id: u32, token: u64, action: Action) -> Answer {
    store.apply(&batch([id], token, action)).await.unwrap().remove(0)
}

async fn poll_once_and_drop(future: impl Future) {
    tokio::select! {
        biased;
        _ = tokio::task::unconstrained(future) => {}
        () = std::future::ready(()) => {}
    }
}

fn log_of(path: &Path) -> PathBuf {
    path.with_extension("db-wal")
}

/// The log goes when the store has closed the file.
async fn close(store: File, path: &Path) {
    drop(store);
    let closed = async {
        while log_of(path).exists() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(Duration::from_secs(30), closed).await.unwrap();
}

#[tokio::test]
async fn it_keeps_the_contract_between_two_spellings_of_its_path() {
    let (folder, path) = place();
    let link = folder.path().join("link");
    std::os::unix::fs::symlink("./dedup.db", &link).unwrap();
    let (first, second) = (File::new(link), File::new(&path));
    assert!(!path.exists());
    store_contract::check(&first, &second).await.unwrap();
}

#[tokio::test]
async fn a_file_of_format_1_opens() {
    let (_folder, path) = place();
    std::fs::write(&path, FORMAT_1).unwrap();
    let answers = File::new(path).apply(&batch(0..5, 1, HOLD)).await.unwrap();
    assert_eq!(answers, [Done(None), Done(Some(Vec::new())), Done(Some(b"receipt".into())), Granted, Granted]);
}

#[tokio::test]
async fn only_completions_are_written() {
    let (_folder, path) = place();
    let store = File::new(&path);
    ask(&store, 0, 1, COMPLETE).await;
    let on_disk = || [&path, &log_of(&path)].map(|path| std::fs::read(path).unwrap());
    let before = on_disk();
    for action in [HOLD, Action::Release] {
        store.apply(&batch(0..100, 1, action)).await.unwrap();
    }
    store.sweep().await.unwrap();
    assert!(on_disk() == before);
    ask(&store, 1, 1, COMPLETE).await;
    assert!(on_disk() != before);
}

#[tokio::test]
async fn it_can_be_opened_again_as_soon_as_it_is_dropped() {
    let (_folder, path) = place();
    for id in 0..10 {
        let answers = File::new(&path).apply(&batch(0..=id, 1, COMPLETE)).await.unwrap();
        assert_eq!(answers, [vec![Done(None); id as usize], vec![Granted]].concat());
    }
}

#[tokio::test]
async fn a_batch_whose_future_is_dropped_keeps_its_turn() {
    let (_folder, path) = place();
    let store = File::new(path);
    store.apply(&[]).await.unwrap();
    for id in 0..50 {
        poll_once_and_drop(store.apply(&batch([id], 1, HOLD))).await;
        assert_eq!(ask(&store, id, 2, HOLD).await, Busy);
        poll_once_and_drop(store.apply(&batch([id], 1, COMPLETE))).await;
        assert_eq!(ask(&store, id, 2, HOLD).await, Done(None));
    }
}

#[tokio::test]
async fn sweeps_go_in_steps_and_keep_the_size_steady() {
    let (_folder, path) = place();
    let mut sizes = Vec::new();
    for round in 0..6 {
        let store = File::new(&path);
        for first in [0, 750].map(|offset| round * 1500 + offset) {
            let action = Action::Complete { ttl: Duration::from_millis(1), result: Some(vec![7; 100]) };
            store.apply(&batch(first..first + 750, 1, action)).await.unwrap();
        }
        sleep(Duration::from_millis(5)).await;
        assert_eq!([store.sweep().await.unwrap(), store.sweep().await.unwrap()], [true, false]);
        close(store, &path).await;
        sizes.push(path.metadata().unwrap().len());
    }
    assert!(sizes[5] < sizes[0] * 5 / 4, "{sizes:?}");
}
