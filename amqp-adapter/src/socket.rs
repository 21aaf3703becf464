//! A connection to one node, on a socket that does not outlive it.

use std::net::Shutdown;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;
use std::{io, net};

use async_compat::Compat;
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{AsyncTcpStream, ConnectionProperties};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::runtime::Handle;

use crate::fault::Fault;
use crate::tls::Tls;

/// How long a dropped connection may take to close in good order.
const FAREWELL: Duration = Duration::from_secs(1);

/// lapin keeps a dropped connection, and its thread, until the broker answers the close. A silent or blocking broker
/// never does, so this one cuts its socket.
pub(crate) struct Connection {
    client: Arc<lapin::Connection>,
    socket: Option<Socket>,
}

/// A second handle on lapin's socket, which shuts it down when dropped.
struct Socket(net::TcpStream);

impl Connection {
    /// lapin's own recovery stays off: it restarts delivery tags unannounced, so an old ack would settle a new message.
    pub async fn open(uri: &AMQPUri, tls: &Tls, name: &str) -> Result<Self, Fault> {
        let (stream, socket) = dial(uri).await.map_err(|error| Fault::passing(error.to_string()))?;
        let mut stream = AsyncTcpStream::Plain(Compat::new(stream));
        if uri.scheme == AMQPScheme::AMQPS {
            let tls = tls.clone();
            let loaded = tokio::task::spawn_blocking(move || tls.load()).await;
            let config = loaded.map_err(|error| Fault::passing(error.to_string()))?.map_err(Fault::refused)?;
            let secured = stream.into_rustls(&config.into(), &uri.authority.host).await;
            stream = secured.map_err(|error| Fault::at_login(error.into(), uri))?;
        }
        let stream = Mutex::new(Some(stream));
        let hand_over = async move |_, _| stream.lock().take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe).into());
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let client =
            lapin::Connection::connector(uri.clone(), lapin::runtime::default_runtime()?, hand_over, properties);
        let client = client.await.map_err(|error| Fault::at_login(error, uri))?;
        Ok(Self { client: Arc::new(client), socket: Some(socket) })
    }
}

async fn dial(uri: &AMQPUri) -> io::Result<(TcpStream, Socket)> {
    let stream = TcpStream::connect((uri.authority.host.as_str(), uri.authority.port)).await?.into_std()?;
    stream.set_nodelay(true)?;
    let socket = Socket(stream.try_clone()?);
    Ok((TcpStream::from_std(stream)?, socket))
}

impl Deref for Connection {
    type Target = lapin::Connection;

    fn deref(&self) -> &Self::Target {
        &self.client
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (client, socket) = (Arc::clone(&self.client), self.socket.take());
        if let Ok(runtime) = Handle::try_current()
            && client.status().connected()
        {
            runtime.spawn(async move {
                let _ = tokio::time::timeout(FAREWELL, client.close(200, "OK".into())).await;
                drop(socket);
            });
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
