//! Setting the table up, and its format.

use futures_util::future::try_join_all;
use steadfast::dedup::Answer::{Busy, Done, Granted};
use steadfast::dedup::{Inbox, Store};
use steadfast_stores::Postgres;

use crate::database::{Database, HOLD, ask, assert_says, begin, failure, keys, requests};

#[tokio::test]
async fn replicas_that_race_all_start() {
    let database = Database::new().await;
    for round in 0..3 {
        let stores = [(); 8].map(|()| database.store().table(&format!("{}.Race-{round}", database.name)).unwrap());
        try_join_all(stores.iter().map(|store| store.apply(&[]))).await.unwrap();
        assert_eq!(database.count(&format!("pg_index WHERE indrelid = '\"Race-{round}\"'::regclass")).await, 2);
    }
}

#[tokio::test]
async fn a_table_made_by_hand_serves_an_account_that_cannot_create() {
    let database = Database::new().await;
    assert_says(&failure(&database.store().create_schema(false).unwrap()).await, &["does not exist", "schema"]);
    let store = Postgres::new(database.url.replace("steadfast@", "guarded:guarded%40secret@")).unwrap();
    database.run(&format!("GRANT USAGE ON SCHEMA {} TO guarded", database.name)).await;
    assert_says(&failure(&store).await, &["could not be created", "permission denied", "Postgres::schema"]);
    database.run(&store.schema()).await;
    assert_says(&failure(&store).await, &["permission denied", "grant the account"]);

    database.run("GRANT SELECT, INSERT, UPDATE, DELETE ON steadfast_dedup TO guarded").await;
    let (connection, _, answers) = begin(&store, &keys(0..1)).await;
    store.commit(connection, &[], &[]).await.unwrap();
    assert_eq!((answers, ask(&store, 0, 1, HOLD).await), (vec![Granted], Done(None)));
    assert!(!store.sweep().await.unwrap());
}

#[tokio::test]
async fn format_1_opens() {
    let (database, sample) = (Database::new().await, include_str!("format-1.sql"));
    database.run(sample).await;
    let store = database.store();
    assert!(sample.starts_with(&store.schema()), "a change to the table needs a new format");
    let answers = store.apply(&requests(&keys(1..6), 1, &HOLD)).await.unwrap();
    assert_eq!(answers, [Done(Some(vec![0, 255])), Done(None), Busy, Granted, Granted]);
    assert_eq!(ask(&store, 3, u64::MAX, HOLD).await, Granted);
}

#[tokio::test]
async fn a_later_format_and_a_strangers_table_are_refused() {
    let database = Database::new().await;
    database.run(&include_str!("format-1.sql").replace("format 1", "format 2")).await;
    assert_says(&failure(&database.store()).await, &["has format 2", "upgrade Steadfast"]);
    assert_says(&failure(&database.store().table("effects").unwrap()).await, &["not marked as Steadfast's"]);
}

#[test]
fn bad_settings_are_named() {
    let store = || Postgres::new("postgres://localhost").unwrap();
    for name in ["", "a.b.c", "a.", "a\"; DROP TABLE b", "a b", "é", &"a".repeat(64)] {
        assert_says(&store().table(name).unwrap_err().to_string(), &["`dedup.table`"]);
    }
    for size in [0, usize::MAX] {
        assert_says(&store().pool_size(size).unwrap_err().to_string(), &["`dedup.pool_size`"]);
    }
}
