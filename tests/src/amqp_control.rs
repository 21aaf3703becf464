//! What only the RabbitMQ of `scripts/brokers` offers: `rabbitmqctl`, restarts and a TLS port.

use lapin::uri::{AMQPScheme, AMQPUri};
use tokio::process::Command;
use tokio::sync::Mutex;

use crate::{AmqpFixture, servers, unique_name};

/// The password of every account that a test makes.
pub const AMQP_PASSWORD: &str = "swordfish";

/// The path of `ca.pem`, `stranger.pem`, `client.pem` or a key beside them.
pub fn amqp_certificate(file: &str) -> String {
    format!("{}/{file}", servers::scripted_rabbitmq("CERTIFICATES"))
}

/// Runs `rabbitmqctl` on the test broker, and gives its output. Each call takes about a second.
pub async fn rabbitmqctl(arguments: &[&str]) -> String {
    control(&[&["rabbitmqctl", "--silent"], arguments].concat()).await
}

/// Kills the broker, and starts it again on the same data. The test must have the broker to itself.
pub async fn restart_rabbitmq() {
    control(&["restart-rabbitmq"]).await;
}

async fn control(arguments: &[&str]) -> String {
    // Each call starts an Erlang node under a random name, and two at once can clash.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let output = Command::new(servers::scripted_rabbitmq("CONTROL")).args(arguments).output().await.unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    assert!(output.status.success(), "{arguments:?} failed: {}{}", text(&output.stdout), text(&output.stderr));
    text(&output.stdout)
}

impl AmqpFixture {
    /// A fixture in a new virtual host.
    pub async fn in_own_vhost() -> Self {
        let (vhost, server) = (unique_name(), servers::rabbitmq().await);
        let mut uri: AMQPUri = server.address.parse().unwrap();
        rabbitmqctl(&["add_vhost", &vhost]).await;
        rabbitmqctl(&["set_permissions", "-p", &vhost, &uri.authority.userinfo.username, ".*", ".*", ".*"]).await;
        uri.vhost.clone_from(&vhost);
        let fixture = Self::at(uri.to_string(), server).await;
        fixture.when_dropped(&["delete_vhost", &vhost]);
        fixture
    }

    /// Runs `rabbitmqctl` with these arguments when the fixture is dropped, even after a panic.
    pub fn when_dropped(&self, arguments: &[&str]) {
        self.undo.lock().push(arguments.iter().map(ToString::to_string).collect());
    }

    /// The fixture's URL, in parts.
    pub fn uri(&self) -> AMQPUri {
        self.url.parse().unwrap()
    }

    /// The same, on the TLS port.
    pub fn tls_uri(&self) -> AMQPUri {
        let (mut uri, address) = (self.uri(), servers::scripted_rabbitmq("TLS"));
        let (host, port) = address.split_once(':').unwrap();
        (uri.scheme, uri.authority.host, uri.authority.port) = (AMQPScheme::AMQPS, host.into(), port.parse().unwrap());
        uri
    }

    /// Gives the source queue a policy, defined in JSON.
    pub async fn set_policy(&self, definition: &str) {
        let (vhost, name, pattern) = (self.uri().vhost, &self.queue, format!("^{}", self.queue));
        rabbitmqctl(&["set_policy", "-p", &vhost, "--apply-to", "queues", name, &pattern, definition]).await;
        self.when_dropped(&["clear_policy", "-p", &vhost, name]);
    }

    /// Makes an account that has no permissions, and gives the URL that logs in with it.
    pub async fn add_account(&self, name: &str) -> AMQPUri {
        rabbitmqctl(&["add_user", name, AMQP_PASSWORD]).await;
        self.when_dropped(&["delete_user", name]);
        let mut uri = self.uri();
        (uri.authority.userinfo.username, uri.authority.userinfo.password) = (name.into(), AMQP_PASSWORD.into());
        uri
    }

    /// Sets an account's patterns to configure, write and read in the fixture's virtual host.
    pub async fn permit(&self, account: &str, [configure, write, read]: [&str; 3]) {
        rabbitmqctl(&["set_permissions", "-p", &self.uri().vhost, account, configure, write, read]).await;
    }
}
