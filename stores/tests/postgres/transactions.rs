//! The inbox's transactions, step by step.

use std::time::Duration;

use futures_util::FutureExt;
use steadfast::dedup::Answer::{Busy, Done, Granted};
use steadfast::dedup::{Action, CommitError, Inbox};
use steadfast_stores::Postgres;
use steadfast_stores::postgres::Connection;

use crate::database::{COMPLETE, Database, HOLD, LONG, ask, assert_says, begin, eventually, key, keys, soon, write};

async fn refusal(inbox: &Postgres, connection: Connection) -> String {
    match soon(inbox.commit(connection, &[], &[])).await {
        Err(CommitError::Refused(error)) => error.to_string(),
        other => panic!("the commit gave {other:?}"),
    }
}

#[tokio::test]
async fn a_large_batch_tells_each_kind_of_record_apart() {
    let database = Database::new().await;
    let inbox = database.store();
    ask(&inbox, 10, 1, Action::Complete { ttl: LONG, result: Some(b"paid".into()) }).await;
    ask(&inbox, 20, 1, HOLD).await;
    for released in [30, 4001] {
        ask(&inbox, released, 1, Action::Release).await;
    }
    let (_elsewhere, ..) = begin(&inbox, &keys(4000..4002)).await;

    let (connection, _, answers) = begin(&inbox, &keys(0..5000)).await;
    let others = Vec::from_iter(answers.into_iter().enumerate().filter(|(_, answer)| *answer != Granted));
    assert_eq!(others[..2], [(10, Done(Some(b"paid".into()))), (20, Busy)]);
    // On a slow machine the search can run out of time, which leaves more of them busy.
    assert!(others.contains(&(4000, Busy)) && others.contains(&(4001, Busy)) && others.len() < 2500, "{others:?}");
    inbox.commit(connection, &[(key(1), vec![]), (key(2), vec![2])], &[key(3)]).await.unwrap();

    assert_eq!(begin(&inbox, &keys(0..4)).await.2, [Done(None), Done(Some(vec![])), Done(Some(vec![2])), Granted]);
    assert_eq!(database.marks().await, 5000 - others.len() as i64);
}

#[tokio::test]
async fn a_batch_that_is_all_in_progress_elsewhere_is_busy() {
    let database = Database::new().await;
    let (inbox, keys) = (database.store(), keys(0..10_000));
    let (_elsewhere, _, answers) = begin(&inbox, &keys).await;
    assert_eq!(answers, vec![Granted; keys.len()]);
    assert_eq!(begin(&inbox, &keys).await.2, vec![Busy; keys.len()]);
}

#[tokio::test]
async fn a_duplicate_locks_nothing_and_the_handler_has_the_usual_settings() {
    let database = Database::new().await;
    let inbox = database.store_with("lock_timeout=7s%20-cstatement_timeout=9s");
    ask(&inbox, 0, 1, COMPLETE).await;
    let (_connection, transaction, _) = begin(&inbox, &keys(0..2)).await;
    assert_eq!(ask(&inbox, 0, 2, HOLD).await, Done(None));
    for (name, usual) in [("lock_timeout", "7s"), ("statement_timeout", "9s"), ("enable_seqscan", "on")] {
        assert_eq!(
            transaction.query_one("SELECT current_setting($1)", &[&name]).await.unwrap().get::<_, &str>(0),
            usual
        );
    }
}

#[tokio::test]
async fn a_handler_that_aborts_or_ends_its_transaction_commits_nothing() {
    let database = Database::new().await;
    let inbox = database.store().pool_size(1).unwrap();
    for (statements, cause) in [
        (&["SELECT 1 / 0"][..], "ignored a failed statement"),
        (&["ROLLBACK"], "ended the transaction"),
        (&["COMMIT"], "ended the transaction"),
        (&["COMMIT AND CHAIN"], "ended the transaction"),
        (&["ROLLBACK AND CHAIN"], "ended the transaction"),
        (&["ROLLBACK", "BEGIN READ WRITE"], "ended the transaction"),
    ] {
        for results in [&[][..], &[(key(0), vec![1])]] {
            let (connection, transaction, answers) = begin(&inbox, &[key(0)]).await;
            assert_eq!(answers, [Granted]);
            write(&transaction, "before").await.unwrap();
            for sql in statements {
                let _ = transaction.execute(sql, &[]).await;
            }
            let _ = write(&transaction, "after").await;
            let Err(CommitError::Refused(error)) = inbox.commit(connection, results, &[]).await else {
                panic!("{statements:?} was not refused");
            };
            assert_says(&error.to_string(), &[cause]);
            assert_eq!((database.effects().await, database.marks().await), (vec![], 0), "{statements:?}");
        }
    }
}

#[tokio::test]
async fn a_handler_can_recover_by_a_savepoint() {
    let database = Database::new().await;
    let inbox = database.store();
    let (connection, transaction, _) = begin(&inbox, &[key(0)]).await;
    transaction.execute("SAVEPOINT mine", &[]).await.unwrap();
    assert_says(&transaction.query("SELECT 1 / 0", &[]).await.unwrap_err().to_string(), &["division by zero"]);
    transaction.execute("ROLLBACK TO mine", &[]).await.unwrap();
    write(&transaction, "a").await.unwrap();
    inbox.commit(connection, &[], &[]).await.unwrap();
    assert_eq!((database.effects().await, database.marks().await), (vec!["a".into()], 1));
}

#[tokio::test]
async fn deferred_constraints_and_serialization_failures_are_refusals() {
    let database = Database::new().await;
    database.run("ALTER TABLE effects ADD UNIQUE (id) INITIALLY DEFERRED").await;
    let inbox = database.store_with("default_transaction_isolation=serializable");
    let (connection, transaction, _) = begin(&inbox, &[key(0)]).await;
    tokio::try_join!(write(&transaction, "a"), write(&transaction, "a")).unwrap();
    assert_says(&refusal(&inbox, connection).await, &["23505"]);

    let (first, second) = (begin(&inbox, &[key(1)]).await, begin(&inbox, &[key(2)]).await);
    for (transaction, id) in [(&first.1, "b"), (&second.1, "c")] {
        transaction.query("SELECT * FROM effects", &[]).await.unwrap();
        write(transaction, id).await.unwrap();
    }
    inbox.commit(first.0, &[], &[]).await.unwrap();
    assert_says(&refusal(&inbox, second.0).await, &["40001"]);
    assert_eq!((database.effects().await, database.marks().await), (vec!["b".into()], 1));
}

#[tokio::test]
async fn a_duplicate_that_commits_meanwhile_is_no_error_above_read_committed() {
    let database = Database::new().await;
    let inbox = database.store_with("default_transaction_isolation=serializable");
    let ((first, ..), mut second) = (begin(&inbox, &[key(0)]).await, inbox.connect().await.unwrap());
    let (keys, meanwhile) = ([key(0)], async {
        tokio::time::sleep(Duration::from_millis(40)).await;
        inbox.commit(first, &[], &[]).await.unwrap();
    });
    let (begun, ()) = tokio::join!(inbox.begin(&mut second, &keys, LONG, LONG), meanwhile);
    assert!(matches!(begun.unwrap().1[..], [Done(None) | Busy]));
}

#[tokio::test]
async fn a_leaked_handle_reaches_no_other_transaction() {
    let database = Database::new().await;
    let inbox = database.store().pool_size(1).unwrap();
    let (connection, leaked, _) = begin(&inbox, &[key(0)]).await;
    inbox.commit(connection, &[], &[]).await.unwrap();

    let (connection, transaction, _) = begin(&inbox, &[key(1)]).await;
    assert_says(&write(&leaked, "after its call").await.unwrap_err().to_string(), &["has ended"]);
    // This one is prepared in its own transaction, and would be run in the next.
    let mut halfway = Box::pin(write(&transaction, "halfway"));
    assert!((&mut halfway).now_or_never().is_none());
    assert_says(&refusal(&inbox, connection).await, &["await each one"]);

    let (connection, ..) = begin(&inbox, &[key(2)]).await;
    halfway.await.unwrap_err();
    inbox.commit(connection, &[], &[]).await.unwrap();
    assert_eq!((database.effects().await, database.marks().await), (vec![], 2));
}

#[tokio::test]
async fn an_abandoned_statement_is_cancelled_and_its_connection_is_not_reused() {
    let database = Database::new().await;
    let inbox = database.store().pool_size(1).unwrap();
    for rolls_back in [false, true] {
        let (connection, transaction, answers) = begin(&inbox, &[key(0)]).await;
        assert_eq!(answers, [Granted]);
        write(&transaction, "abandoned").await.unwrap();
        tokio::select! {
            _ = transaction.execute("SELECT pg_sleep(100)", &[]) => panic!("it did not sleep"),
            () = eventually("it sleeps", async || database.sessions("wait_event = 'PgSleep'").await == 1) => {}
        }
        if rolls_back {
            soon(inbox.roll_back(connection)).await.unwrap()
        } else {
            drop(connection)
        }
        eventually("its session ends", async || database.sessions("true").await == 0).await;
    }
    let (connection, transaction, _) = begin(&inbox, &[key(0)]).await;
    write(&transaction, "dropped while idle").await.unwrap();
    drop(connection);
    inbox.commit(begin(&inbox, &[key(1)]).await.0, &[], &[]).await.unwrap();
    assert_eq!((database.effects().await, database.marks().await), (vec![], 1));
}

#[tokio::test]
async fn a_frozen_process_loses_its_marks() {
    let database = Database::new().await;
    let inbox = database.store();
    let freeze = async |number, sql| {
        let mut connection = inbox.connect().await.unwrap();
        let (transaction, _) = inbox.begin(&mut connection, &[key(number)], LONG, Duration::ZERO).await.unwrap();
        let _ = soon(transaction.execute(sql, &[])).await;
        eventually("its mark is free", async || ask(&inbox, number, 1, HOLD).await == Granted).await;
        assert!(inbox.commit(connection, &[], &[]).await.is_err());
    };
    tokio::join!(freeze(0, "SELECT 1"), freeze(1, "SELECT pg_sleep(100)"));
}

#[tokio::test]
async fn statements_are_prepared_once_and_their_number_is_bounded() {
    let database = Database::new().await;
    let inbox = database.store().pool_size(1).unwrap();
    for number in 0..3 {
        let (connection, transaction, _) = begin(&inbox, &[key(number)]).await;
        write(&transaction, "a").await.unwrap();
        inbox.commit(connection, &[], &[]).await.unwrap();
    }
    let (_connection, transaction, _) = begin(&inbox, &[]).await;
    let uses = "SELECT generic_plans + custom_plans FROM pg_prepared_statements WHERE statement ^@ 'INSERT INTO eff'";
    assert_eq!(transaction.query_one(uses, &[]).await.unwrap().get::<_, i64>(0), 3);
    for number in 0..400 {
        transaction.query_opt(&format!("SELECT {number}"), &[]).await.unwrap();
    }
    assert!(transaction.query("SELECT FROM pg_prepared_statements", &[]).await.unwrap().len() < 270);
}

#[tokio::test]
async fn a_migration_that_breaks_prepared_statements_fails_one_call() {
    let database = Database::new().await;
    let inbox = database.store();
    let call = async || {
        let (connection, transaction, _) = begin(&inbox, &[]).await;
        let worked = transaction.query("SELECT * FROM effects", &[]).await.is_ok();
        inbox.roll_back(connection).await.unwrap();
        worked
    };
    assert_eq!(tokio::join!(call(), call(), call()), (true, true, true));
    database.run("ALTER TABLE effects ADD more text").await;
    assert!(!call().await);
    assert_eq!(tokio::join!(call(), call(), call()), (true, true, true));
}
