//! A TCP proxy on loopback, for cutting a consumer off from the test broker.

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
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, (open, mut is_open)) = (listener.local_addr().unwrap().port(), watch::channel(true));
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    Ok(()) = is_open.changed() => connections.shutdown().await,
                    Ok((mut client, _)) = listener.accept() => if *is_open.borrow() {
                        let mut server = TcpStream::connect(&target).await.unwrap();
                        client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                        connections.spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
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
