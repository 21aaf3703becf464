//! Batches and sweeps.

use std::time::Duration;

use futures_util::future::try_join_all;
use steadfast::dedup::Answer::{Busy, Done, Granted};
use steadfast::dedup::{Action, Inbox, Request, Store};
use steadfast::testing::store_contract;

use crate::database::{COMPLETE, Database, HOLD, ask, begin, connect, eventually, key, keys, requests, soon};

#[tokio::test]
async fn it_keeps_the_contract_whatever_the_default_isolation() {
    let database = Database::new().await;
    let strict = database.store_with("default_transaction_isolation=serializable");
    store_contract::check(&database.store(), &strict).await.unwrap();
}

#[tokio::test]
async fn overlapping_batches_and_sweeps_never_fail() {
    let database = Database::new().await;
    let replica = async |token| {
        let store = database.store();
        let brief = Duration::from_millis(1);
        let actions = [Action::Hold(brief), Action::Complete { ttl: brief, result: None }, Action::Release];
        for _ in 0..20 {
            let request = |key| Request { key, token, action: actions[fastrand::usize(..3)].clone() };
            let batch = Vec::from_iter(keys(0..200).into_iter().filter(|_| fastrand::bool()).map(request));
            assert_eq!(tokio::try_join!(store.apply(&batch), store.sweep())?.0.len(), batch.len());
        }
        Ok::<_, steadfast::dedup::StoreError>(())
    };
    try_join_all((0..6).map(replica)).await.unwrap();
}

#[tokio::test]
async fn a_sweep_is_bounded_and_passes_locked_rows() {
    let database = Database::new().await;
    let store = database.store();
    assert_eq!(ask(&store, 0, 1, COMPLETE).await, Granted);
    let expired =
        "INSERT INTO steadfast_dedup SELECT gen_random_uuid(), n, now(), true FROM generate_series(2, 1502) n";
    database.run(expired).await;
    let other = connect(&database.url).await;
    other.batch_execute("BEGIN; SELECT FROM steadfast_dedup WHERE token = 2 FOR UPDATE").await.unwrap();

    assert!(soon(store.sweep()).await.unwrap());
    assert_eq!(database.count("steadfast_dedup").await, 502);
    assert!(!soon(store.sweep()).await.unwrap());
    assert_eq!((database.count("steadfast_dedup").await, database.marks().await), (2, 1));
}

#[tokio::test]
async fn plans_made_on_an_empty_table_read_no_more_of_a_full_one() {
    let database = Database::new().await;
    let store = database.store();
    database.run(&store.schema()).await;
    database.run("ALTER TABLE steadfast_dedup SET (autovacuum_enabled = off); ANALYZE steadfast_dedup").await;
    ask(&store, 0, 1, COMPLETE).await;
    database.run("ANALYZE steadfast_dedup").await;
    let use_every_statement = async || {
        store.apply(&requests(&keys(0..2), 1, &Action::Release)).await.unwrap();
        let (connection, _, answers) = begin(&store, &keys(0..2)).await;
        assert_eq!(answers, [Done(None), Granted]);
        store.commit(connection, &[], &[key(1)]).await.unwrap();
        store.sweep().await.unwrap();
    };
    // The server settles on a plan at the sixth use.
    for _ in 0..8 {
        use_every_statement().await;
    }
    database
        .run("INSERT INTO steadfast_dedup SELECT gen_random_uuid(), 1, 'infinity', true FROM generate_series(1, 20000)")
        .await;
    use_every_statement().await;

    // A session reports its counts as it ends.
    drop(store);
    eventually("the sessions end", async || database.sessions("true").await == 0).await;
    let sql = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relid = 'steadfast_dedup'::regclass";
    let read: i64 = database.value(sql).await;
    assert!((1..1000).contains(&read), "{read} rows were read");
}

#[tokio::test]
async fn a_batch_waits_for_neither_the_connection_nor_the_keys_of_an_inbox() {
    let database = Database::new().await;
    let store = database.store().pool_size(1).unwrap();
    let (connection, ..) = begin(&store, &[key(1)]).await;

    let mut batch = requests(&keys(0..4), 1, &HOLD);
    batch[3].action = COMPLETE;
    assert_eq!(soon(store.apply(&batch)).await.unwrap(), [Granted, Busy, Granted, Granted]);
    store.commit(connection, &[], &[]).await.unwrap();
    assert_eq!(store.apply(&requests(&keys(0..4), 2, &HOLD)).await.unwrap(), [Busy, Done(None), Busy, Done(None)]);
}

#[tokio::test]
async fn a_completion_outwaits_a_lock() {
    let database = Database::new().await;
    let store = database.store();
    ask(&store, 0, 1, HOLD).await;
    let other = connect(&database.url).await;
    other.batch_execute("BEGIN; SELECT FROM steadfast_dedup FOR UPDATE").await.unwrap();
    let (answer, _) = tokio::join!(ask(&store, 0, 1, COMPLETE), other.batch_execute("SELECT pg_sleep(1.2); COMMIT"));
    assert_eq!(answer, Granted);
}

#[tokio::test]
async fn completions_and_inbox_commits_wait_for_the_disk_even_if_the_server_would_not() {
    let database = Database::new().await;
    let store = database.store_with("synchronous_commit=off");
    database.run(&store.schema()).await;
    let spy = "CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO effects VALUES (right(NEW.key::text, 1) || current_setting('synchronous_commit')); RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER spy AFTER INSERT ON steadfast_dedup INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION spy()";
    database.run(spy).await;
    ask(&store, 1, 1, HOLD).await;
    ask(&store, 2, 1, COMPLETE).await;
    store.commit(begin(&store, &[key(3)]).await.0, &[], &[]).await.unwrap();
    assert_eq!(database.effects().await, ["1off", "2on", "3on"]);
}
