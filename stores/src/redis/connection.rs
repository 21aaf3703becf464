//! A connection to one node, which concurrent batches share.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, Pipeline, RedisConnectionInfo, RedisError, Value, cmd};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::Shared;
use super::fault::{Fault, is_turned_away};
use super::tls::Tls;
use super::url::{Address, Url};

/// Together they are within the time that a store is given, so that the error can name the node.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    node: Address,
    is_tls: bool,
    requests: MultiplexedConnection,
    driver: JoinHandle<()>,
}

impl Connection {
    pub async fn open(shared: &Shared, node: &Address) -> Result<Self, Fault> {
        let opened = async {
            let connection = Self::connect(&shared.url, node).await?;
            connection.log_in(&shared.url).await?;
            connection.warn_of_eviction(shared).await?;
            Ok(connection)
        };
        timeout(CONNECT_TIMEOUT, opened).await.unwrap_or_else(|_| {
            let remedy = "check the address, the network, and whether it takes redis:// or rediss://";
            Err(Fault::new(node, format!("gave no connection within {CONNECT_TIMEOUT:?}; {remedy}")))
        })
    }

    async fn connect(url: &Url, node: &Address) -> Result<Self, Fault> {
        let unreachable =
            |error| Fault::new(node, format!("cannot be reached ({error}); check the address, and that it is running"));
        let socket = TcpStream::connect((node.host.as_str(), node.port)).await.map_err(unreachable)?;
        socket.set_nodelay(true).map_err(unreachable)?;
        let Some(tls) = &url.tls else { return Self::over(socket, node, false).await };
        let secured = secure(socket, tls.clone(), node).await;
        Self::over(secured.map_err(|why| Fault::new(node, format!("cannot be reached by TLS: {why}")))?, node, true)
            .await
    }

    async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        node: &Address,
        is_tls: bool,
    ) -> Result<Self, Fault> {
        let no_greeting = RedisConnectionInfo::default().set_skip_set_lib_name();
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(ANSWER_TIMEOUT));
        let made = MultiplexedConnection::new_with_config(&no_greeting, stream, config).await;
        let (requests, driver) = made.map_err(|_| Fault::unintelligible(node))?;
        Ok(Self { node: node.clone(), is_tls, requests, driver: tokio::spawn(driver) })
    }

    async fn log_in(&self, url: &Url) -> Result<(), Fault> {
        if !(url.user.is_empty() && url.password.is_empty()) {
            let user = Some(&url.user).filter(|user| !user.is_empty());
            // The server's words are not repeated, because they can quote the command.
            if self.ask(cmd("AUTH").arg(user).arg(&url.password)).await? != Value::Okay {
                let remedy =
                    "check the URL's user and password, and that the server takes one and has room for a client";
                return Err(Fault::new(&self.node, format!("refused the login; {remedy}")));
            }
        }
        if url.database != 0
            && let Value::ServerError(error) = self.ask(cmd("SELECT").arg(url.database)).await?
        {
            let problem = format!("has no database {}; use 0, which is all that a cluster has", url.database);
            let is_absent = error.code() == "ERR";
            return Err(if is_absent { Fault::new(&self.node, problem) } else { Fault::refusal(&self.node, &error) });
        }
        Ok(())
    }

    /// Asks by `INFO`, since hosted servers disable `CONFIG`.
    async fn warn_of_eviction(&self, shared: &Shared) -> Result<(), Fault> {
        let info = match self.ask(cmd("INFO").arg("memory")).await? {
            Value::BulkString(info) => info,
            // A server that turns a client away says why just once, in place of its first answer.
            Value::ServerError(error) if is_turned_away(&error) => return Err(Fault::refusal(&self.node, &error)),
            _ => return Ok(()),
        };
        let info = String::from_utf8_lossy(&info);
        let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
        if let Some(policy) = field("maxmemory_policy:").filter(|&policy| policy != "noeviction")
            && field("maxmemory:") != Some("0")
            && !shared.warned_of_eviction.swap(true, Relaxed)
        {
            tracing::warn!(
                node = %self.node,
                policy,
                "Redis evicts dedup ids when it is full, and their duplicates would run; set `maxmemory-policy noeviction`"
            );
        }
        Ok(())
    }

    /// A refusal is a value.
    pub async fn ask(&self, command: &Cmd) -> Result<Value, Fault> {
        self.requests.clone().send_packed_command(command).await.map_err(|error| self.broken(&error))
    }

    /// One round trip, with a value for each command.
    pub async fn ask_all(&self, commands: &Pipeline) -> Result<Vec<Value>, Fault> {
        let replies = self.requests.clone().send_packed_commands(commands, 0, commands.len()).await;
        replies.map_err(|error| self.broken(&error))
    }

    fn broken(&self, error: &RedisError) -> Fault {
        if error.is_timeout() {
            let problem = format!("gave no answer within {ANSWER_TIMEOUT:?}; check the network, and the server's load");
            return Fault::new(&self.node, problem);
        }
        if !error.is_io_error() {
            return Fault::unintelligible(&self.node);
        }
        // Under TLS 1.3, a server refuses a client's certificate only after the handshake.
        let needs = if self.is_tls { "a client `certificate=` that it trusts" } else { "rediss://" };
        let problem =
            format!("closed the connection ({error}); check that it is running, and whether it needs {needs}");
        Fault::new(&self.node, problem).stale()
    }
}

impl Drop for Connection {
    /// Otherwise it would wait for ever for the answers that a dead server owes.
    fn drop(&mut self) {
        self.driver.abort();
    }
}

async fn secure(socket: TcpStream, tls: Tls, node: &Address) -> Result<TlsStream<TcpStream>, String> {
    let name = ServerName::try_from(tls.server_name.as_ref().unwrap_or(&node.host).clone());
    let name = name.map_err(|_| "its name is not one that a certificate can have; set `server_name=`")?;
    let config = spawn_blocking(move || tls.load()).await.map_err(|error| error.to_string())??;
    TlsConnector::from(Arc::new(config)).connect(name, socket).await.map_err(|error| {
        format!(
            "{error}; check that the port takes TLS, and that `ca=` and `server_name=` fit the server's certificate"
        )
    })
}
