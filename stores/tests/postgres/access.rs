//! URLs, passwords and TLS.

use steadfast::dedup::Store;
use steadfast_stores::Postgres;

use crate::database::{Database, assert_says, failure, variable};

/// `$` stands for the folder of certificates.
fn store(url: &str, parameters: &str) -> Postgres {
    Postgres::new(format!("{url}&{}", parameters.replace('$', &variable("_CERTIFICATES")))).unwrap()
}

#[test]
fn a_bad_url_is_refused_without_its_password() {
    for (url, problem) in [
        ("mysql://user:hunter2@localhost", "not a PostgreSQL URL"),
        ("postgres://user:hunter2@", "names no host"),
        ("postgres://user:hunter2", "port"),
        ("postgres://user:x@hunter2@localhost", "%40"),
        ("postgres://localhost?password=hunter2@x", "%40"),
        ("postgres://localhost?password=x&hunter2=y", "%26"),
        ("postgres://user:hunter2@localhost?colour=red", "colour"),
        ("postgres://user:hunter2@localhost?sslmode=on", "verify-full"),
        ("postgres://user:hunter2@localhost?sslmode=verify-ca", "sslrootcert"),
        ("postgres://user:hunter2@localhost?sslmode=require&sslrootcert=system", "verify-full"),
        ("postgres://user:hunter2@localhost?sslcert=a.pem", "sslkey"),
    ] {
        let error = Postgres::new(url).unwrap_err().to_string();
        assert_says(&error, &["`dedup.store`", problem]);
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_wrong_password_is_explained_and_not_shown() {
    let database = Database::new().await;
    let store = Postgres::new(database.url.replace("steadfast@", "guarded:hunter2@")).unwrap();
    let said = format!("{} {store:?}", failure(&store).await);
    assert_says(&said, &["PostgreSQL at 127.0.0.1:", "password authentication failed", "check the URL's user"]);
    assert!(!said.contains("hunter2"), "{said}");
}

#[tokio::test]
async fn each_sslmode_checks_what_it_should() {
    // The certificate is for 127.0.0.1 alone.
    for (host, parameters, refusal) in [
        ("127.0.0.1", "sslrootcert=$/ca.pem", None),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert=$/ca.pem&sslnegotiation=direct", None),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert=$/stranger.pem", Some("UnknownIssuer")),
        ("127.0.0.1", "sslmode=verify-full", Some("`sslrootcert`")),
        ("127.0.0.1", "sslrootcert=$/missing.pem", Some("`sslrootcert` cannot be read")),
        ("localhost", "sslmode=verify-full&sslrootcert=$/ca.pem", Some("not valid for name")),
        ("localhost", "sslmode=verify-ca&sslrootcert=$/ca.pem", None),
        ("localhost", "sslmode=verify-ca&sslrootcert=$/stranger.pem", Some("UnknownIssuer")),
        ("localhost", "sslmode=require&sslrootcert=$/stranger.pem", Some("UnknownIssuer")),
        ("localhost", "sslmode=require", None),
        ("localhost", "sslmode=prefer", None),
    ] {
        let database = Database::new().await;
        let store = store(&database.url.replace("127.0.0.1", host), parameters);
        if let Some(refusal) = refusal {
            assert_says(&failure(&store).await, &[refusal]);
        } else {
            store.apply(&[]).await.unwrap();
            assert_eq!(database.sessions("pid IN (SELECT pid FROM pg_stat_ssl WHERE ssl)").await, 1, "{parameters}");
        }
    }
}

#[tokio::test]
async fn a_client_certificate_or_a_bound_password_logs_in() {
    let database = Database::new().await;
    database.run(&database.store().schema()).await;
    let grant = format!("GRANT USAGE ON SCHEMA {} TO public; GRANT ALL ON steadfast_dedup TO public", database.name);
    database.run(&grant).await;
    let client = database.url.replace("steadfast@", "client@");
    assert_says(&failure(&store(&client, "sslrootcert=$/ca.pem")).await, &["client certificate"]);
    let mismatched = store(&client, "sslrootcert=$/ca.pem&sslcert=$/client.pem&sslkey=$/stranger.key");
    assert_says(&failure(&mismatched).await, &["`sslkey`"]);
    store(&client, "sslrootcert=$/ca.pem&sslcert=$/client.pem&sslkey=$/client.key").apply(&[]).await.unwrap();

    let guarded = database.url.replace("steadfast@", "guarded:guarded%40secret@");
    store(&guarded, "sslrootcert=$/ca.pem&channel_binding=require").apply(&[]).await.unwrap();
}
