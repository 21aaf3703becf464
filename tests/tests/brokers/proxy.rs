//! A TCP proxy on loopback, for cutting a consumer off from the test broker.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub struct Proxy {
    pub port: u16,
    open: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl Proxy {
    pub async fn to(target: String) -> Self {
        Self::rewriting(target, |_| {}).await
    }

    /// Changes what the client sends, for writing bytes that its library would refuse.
    pub async fn rewriting(target: String, rewrite: fn(&mut [u8])) -> Self {
        Self::relaying(target, move |client, server| relay(client, server, rewrite)).await
    }

    /// Leaves each pair of connections, the client's and the server's, to `relay`.
    pub async fn relaying<F>(target: String, relay: impl Fn(TcpStream, TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, (open, mut is_open)) = (listener.local_addr().unwrap().port(), watch::channel(true));
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    Ok(()) = is_open.changed() => connections.shutdown().await,
                    Ok((client, _)) = listener.accept() => if *is_open.borrow() {
                        let server = TcpStream::connect(&target).await.unwrap();
                        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                        connections.spawn(relay(client, server));
                    },
                }
            }
        });
        Self { port, open, _task: task }
    }

    /// Drops every connection, and then accepts new ones or does not.
    pub fn cut(&self, then_accept: bool) {
        self.open.send_replace(then_accept);
    }
}

async fn relay(mut client: TcpStream, mut server: TcpStream, rewrite: fn(&mut [u8])) {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let upstream = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            rewrite(&mut buffer[..length]);
            if to_server.write_all(&buffer[..length]).await.is_err() {
                break;
            }
        }
    };
    tokio::select! {
        () = upstream => {}
        _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
    }
}
