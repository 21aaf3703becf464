//! A server that restarts, refuses or falls silent.

use std::time::Duration;

use steadfast::dedup::Answer::{Done, Granted};
use steadfast::dedup::{CommitError, Inbox, Store};
use steadfast::{Breaker, BreakerState, Downstream, Handler, Message, decode};
use steadfast_stores::Postgres;
use steadfast_stores::postgres::Transaction;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::database::{COMPLETE, Database, HOLD, LONG, ask, assert_says, begin, eventually, key, soon, write};
use crate::engine::{broker_with, consumer, publish};
use crate::own_server::OwnServer;
use crate::relay::{Link, Relay};

#[tokio::test]
async fn completions_survive_a_crash_and_the_store_reconnects() {
    let server = OwnServer::start().await;
    let store = Postgres::new(format!("{}?options=-csynchronous_commit=off", server.url())).unwrap();
    let (unfinished, ..) = begin(&store, &[key(0)]).await;
    store.commit(begin(&store, &[key(1)]).await.0, &[], &[]).await.unwrap();
    ask(&store, 2, 1, COMPLETE).await;
    server.crash_and_restart().await;

    assert!(matches!(store.commit(unfinished, &[], &[]).await, Err(CommitError::Unknown(_))));
    assert_eq!(ask(&store, 2, 2, HOLD).await, Done(None));
    assert_eq!(begin(&store, &[key(0), key(1)]).await.2, [Granted, Done(None)]);
}

#[tokio::test]
async fn connections_that_died_silently_cost_one_wait_between_them() {
    let database = Database::new().await;
    let relay = Relay::to(&database.url).await;
    let store = Postgres::new(&relay.url).unwrap();
    tokio::try_join!(store.apply(&[]), store.apply(&[]), store.apply(&[])).unwrap();
    tokio::try_join!(store.connect(), store.connect(), store.connect()).unwrap();
    relay.set(Link::Forgotten);

    let (patience, mut connection) = (Duration::from_millis(200), store.connect().await.unwrap());
    assert!(timeout(patience, store.apply(&[])).await.is_err());
    assert!(timeout(patience, store.begin(&mut connection, &[], LONG, LONG)).await.is_err());
    drop(connection);
    assert_eq!(soon(ask(&store, 0, 1, HOLD)).await, Granted);
    assert_eq!(begin(&store, &[key(1)]).await.2, [Granted]);
}

#[tokio::test]
async fn a_database_that_is_down_pauses_consumption_and_spends_nothing() {
    let (database, broker) = (Database::new().await, broker_with(&["at commit", "in the handler"]));
    let relay = Relay::to(&database.url).await;
    let (cut, is_cut) = watch::channel(false);
    let handler = async move |id: Message<String>, transaction: Transaction| {
        write(&transaction, &id).await?;
        is_cut.clone().wait_for(|is_cut| *is_cut).await?;
        if *id == "in the handler" {
            transaction.execute("SELECT 1", &[]).await?;
        }
        Ok(())
    };
    let breaker = Breaker::default().open_for(Duration::from_millis(100)).max_open_for(Duration::from_millis(200));
    let runner = consumer(&broker, 1).downstream(Downstream::new("db").breaker(breaker));
    let runner = runner.handler(Handler::inbox(Postgres::new(&relay.url).unwrap(), decode::json, handler));
    let monitor = runner.monitor();
    let script = async {
        let have_written = "state = 'idle in transaction' AND query ^@ 'INSERT INTO effects'";
        eventually("both have written", async || database.sessions(have_written).await == 2).await;
        relay.set(Link::Cut);
        cut.send_replace(true);
        (0..50).for_each(|number| publish(&broker, &number.to_string()));
        eventually("it pauses", async || monitor.status().breaker == BreakerState::Open).await;
        eventually("it says why", async || monitor.status().problems.contains_key("dedup")).await;
        assert_says(&monitor.status().problems["dedup"], &["PostgreSQL at 127.0.0.1:", "running and reachable"]);
        tokio::time::sleep(Duration::from_secs(1)).await;
        relay.set(Link::Open);
        timeout(Duration::from_secs(60), broker.drained()).await.unwrap();
        eventually("the problem clears", async || monitor.status().problems.is_empty()).await;
    };
    let stats = runner.run_until(script).await.unwrap();
    assert_eq!(broker.dead_letters(), []);
    assert_eq!(stats.failed, 1, "only the call that lost its connection in the handler has failed");
    assert_eq!((stats.succeeded, database.count("effects").await, database.marks().await), (52, 52, 52));
}
