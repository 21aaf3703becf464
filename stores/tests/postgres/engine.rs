//! Inbox handlers in a real consumer.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use steadfast::dedup::{Inbox, Key};
use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{Batch, Consumer, Dedup, Downstream, Failure, Handler, Message, Reason, Retry, Stats, decode};
use steadfast_stores::Postgres;
use steadfast_stores::postgres::Transaction;

use crate::database::{Database, assert_says, begin, eventually, write};

/// Each message is a JSON string, and that is its id too.
pub fn broker_with(ids: &[impl AsRef<str>]) -> MemoryBroker {
    let broker = MemoryBroker::queue();
    ids.iter().for_each(|id| publish(&broker, id.as_ref()));
    broker
}

pub fn publish(broker: &MemoryBroker, id: &str) {
    broker.publish(TestMessage::new(format!("{id:?}")).header("id", id));
}

/// With one attempt, any that is spent makes a dead letter.
pub fn consumer(broker: &MemoryBroker, attempts: u32) -> Consumer<MemoryBroker> {
    let retry = Retry::fixed(Duration::from_millis(10)).attempts(attempts);
    Consumer::new("billing", broker.clone()).dedup(Dedup::header("id")).retry(retry)
}

pub fn writer(inbox: Postgres) -> Handler {
    Handler::inbox(inbox, decode::json, async |id: Message<String>, transaction: Transaction| {
        write(&transaction, &id).await?;
        Ok(())
    })
}

pub async fn drain(consumer: Consumer<MemoryBroker>, handler: Handler, broker: &MemoryBroker) -> Stats {
    let run = consumer.handler(handler).run_until(broker.drained());
    tokio::time::timeout(Duration::from_secs(60), run).await.expect("it never drained").unwrap()
}

#[tokio::test]
async fn the_effect_and_the_mark_commit_together_or_not_at_all() {
    let database = Database::new().await;
    let ids = ["error", "fine", "ignored", "panic", "timeout"];
    let broker = broker_with(&[&ids[..], &ids, &["rejected"]].concat());
    let seen = Arc::new(Mutex::new(Vec::new()));
    let handler = async move |id: Message<String>, transaction: Transaction| {
        write(&transaction, &id).await?;
        let is_first = !seen.lock().unwrap().contains(&*id);
        seen.lock().unwrap().push(id.to_string());
        match id.as_str() {
            "rejected" => return Err(Failure::reject("no")),
            "error" if is_first => return Err(Failure::retry("not yet")),
            "ignored" if is_first => drop(transaction.execute("SELECT 1 / 0", &[]).await),
            "panic" if is_first => panic!("as the test intends"),
            "timeout" if is_first => drop(transaction.execute("SELECT pg_sleep(100)", &[]).await),
            _ => {}
        }
        Ok(())
    };
    let consumer = consumer(&broker, 5).downstream(Downstream::new("db").timeout(Duration::from_secs(1)));
    let stats = drain(consumer, Handler::inbox(database.store(), decode::json, handler), &broker).await;

    assert_eq!(database.effects().await, ids);
    assert_eq!((database.marks().await, stats.succeeded, stats.duplicates, stats.dead_lettered), (5, 5, 5, 1));
}

#[tokio::test]
async fn a_refused_commit_spends_attempts_and_ends_as_a_dead_letter() {
    let (database, broker) = (Database::new().await, broker_with(&["a"]));
    let handler = Handler::inbox(database.store(), decode::json, async |_: Message<String>, it: Transaction| {
        let _ = it.execute("SELECT 1 / 0", &[]).await;
        Ok(())
    });
    drain(consumer(&broker, 2), handler, &broker).await;
    let letter = &broker.dead_letters()[0];
    assert_says(&letter.error, &["ignored a failed statement"]);
    assert_eq!((letter.attempts, database.marks().await), (2, 0));
}

#[tokio::test]
async fn duplicates_get_the_result_and_messages_without_an_id_always_run() {
    let (database, broker) = (Database::new().await, broker_with(&["a", "a", "a"]));
    (0..2).for_each(|_| broker.publish(TestMessage::new(r#""nameless""#)));
    let results = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&results);
    let dedup = Dedup::header("id").on_duplicate(async move |_, result| {
        heard.lock().unwrap().push(result);
        Ok(())
    });
    let handler = Handler::inbox(database.store(), decode::json, async |id: Message<String>, it: Transaction| {
        write(&it, &id).await?;
        Ok(id.set_result("receipt")?)
    });
    drain(consumer(&broker, 1).dedup(dedup), handler, &broker).await;
    assert_eq!(database.effects().await, ["a", "nameless", "nameless"]);
    assert_eq!(*results.lock().unwrap(), vec![Some(b"receipt".to_vec()); 2]);
}

#[tokio::test]
async fn a_batch_sheds_its_poison_its_malformed_message_and_its_duplicates() {
    let database = Database::new().await;
    database.run("ALTER TABLE effects ADD CHECK (id <> 'poison')").await;
    let handler = || {
        let write_all = async |ids: Vec<Message<String>>, transaction: Transaction| {
            for id in ids {
                write(&transaction, &id).await?;
            }
            Ok(())
        };
        Handler::inbox_batch(database.store(), decode::json, Batch::new(20, Duration::from_millis(50)), write_all)
    };
    let broker = broker_with(&["a", "b", "a", "poison", "c", "b", "d"]);
    let stats = drain(consumer(&broker, 1), handler(), &broker).await;
    assert_eq!(database.effects().await, ["a", "b", "c", "d"]);
    assert_eq!((stats.duplicates, stats.dead_lettered), (2, 1));
    assert_says(&broker.dead_letters()[0].error, &["violates check constraint"]);

    // The malformed one's batch commits, and its id stays free for a corrected message.
    let broker = broker_with(&["a", "e"]);
    broker.publish(TestMessage::new("not JSON").header("id", "f"));
    drain(consumer(&broker, 1), handler(), &broker).await;
    assert_eq!((broker.dead_letters()[0].reason, database.marks().await), (Reason::Malformed, 5));
    publish(&broker, "f");
    drain(consumer(&broker, 1), handler(), &broker).await;
    assert_eq!(database.effects().await, ["a", "b", "c", "d", "e", "f"]);
}

#[tokio::test]
async fn waiting_for_a_connection_costs_no_attempt() {
    let (database, broker) = (Database::new().await, broker_with(&["a", "b"]));
    let (inbox, timeout) = (database.store().pool_size(1).unwrap(), Duration::from_secs(1));
    let taken = inbox.connect().await.unwrap();
    let consumer = consumer(&broker, 1).downstream(Downstream::new("db").timeout(timeout));
    let (stats, ()) = tokio::join!(drain(consumer, writer(inbox), &broker), async {
        tokio::time::sleep(timeout * 2).await;
        assert!(database.effects().await.is_empty());
        drop(taken);
    });
    assert_eq!((stats.succeeded, stats.failed, stats.deferred), (2, 0, 0));
}

#[tokio::test]
async fn a_duplicate_in_progress_elsewhere_waits_and_is_no_outage() {
    let (database, broker) = (Database::new().await, broker_with(&["a", "b", "c"]));
    let elsewhere = database.store();
    let (commits, ..) = begin(&elsewhere, &[Key::new("billing", b"a")]).await;
    let (fails, ..) = begin(&elsewhere, &[Key::new("billing", b"b")]).await;
    let runner = consumer(&broker, 1).handler(writer(database.store()));
    let monitor = runner.monitor();
    let script = async {
        eventually("they have asked again", async || {
            assert_eq!(monitor.status().problems.len(), 0);
            monitor.status().stats.deferred >= 4 && database.effects().await == ["c"]
        })
        .await;
        elsewhere.commit(commits, &[], &[]).await.unwrap();
        elsewhere.roll_back(fails).await.unwrap();
        broker.drained().await;
    };
    let stats = runner.run_until(script).await.unwrap();
    assert_eq!(database.effects().await, ["b", "c"]);
    assert_eq!((stats.duplicates, stats.failed), (1, 0));
}
