//! TLS, passwords and permissions.

use super::*;

async fn secured_server() -> Server {
    Server::start(&format!("requirepass hunter2\nuser app on >hunter2/@ {PERMISSIONS}")).await
}

#[tokio::test]
async fn it_keeps_the_contract_over_tls_with_a_password_and_a_client_certificate() {
    let server = secured_server().await;
    let as_user = |account| store(&server.tls_url(account, 2));
    store_contract::check(&as_user("app:hunter2%2F%40"), &as_user(":hunter2")).await.unwrap();
}

#[tokio::test]
async fn a_refusal_names_its_remedy_and_no_password() {
    let folder = server::certificates();
    let server = secured_server().await;
    // It repeats the arguments of a command that it does not know.
    let tattler = Server::start("rename-command AUTH ''").await;
    let (plain, tls) = (server.address(), format!("127.0.0.1:{}", server.tls_port.number));
    let client = format!("certificate={folder}/client.pem&key={folder}/client.key");
    for (url, remedy) in [
        (format!("redis://{plain}"), "put the password in the URL"),
        (format!("redis://app:hunter2@{plain}"), "check the URL's user and password"),
        (format!("redis://:hunter2@{}", tattler.address()), "check the URL's user and password"),
        (format!("redis://app:hunter2%2F%40@{plain}?prefix=other:"), "allow this user the prefix's keys"),
        (format!("redis://:hunter2@{tls}"), "rediss://"),
        (format!("rediss://:hunter2@{tls}?ca={folder}/stranger.pem&{client}"), "UnknownIssuer"),
        (format!("rediss://:hunter2@{tls}?ca={folder}/ca.pem&{client}&server_name=other"), "not valid for name"),
        (format!("rediss://:hunter2@{tls}?ca={folder}/ca.pem"), "a client `certificate=`"),
        (format!("rediss://:hunter2@{tls}?ca={folder}/absent.pem"), "`ca=` cannot be read"),
    ] {
        let error = expect_failure(&store(&url), remedy).await;
        assert!(!error.contains("hunter2"), "{error}");
    }
}
