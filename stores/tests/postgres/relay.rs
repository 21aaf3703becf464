//! A relay on loopback, through which the server can seem to be down or silent for one test alone.

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Open,
    /// Every connection is closed, and so are new ones.
    Cut,
    /// The connections so far stay open and carry nothing. New ones work.
    Forgotten,
}

pub struct Relay {
    pub url: String,
    link: watch::Sender<Link>,
    _task: JoinSet<()>,
}

impl Relay {
    pub async fn to(url: &str) -> Self {
        let target = url.split(['@', '/']).nth(3).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = url.replace(&target, &listener.local_addr().unwrap().to_string());
        let ((link, state), mut task) = (watch::channel(Link::Open), JoinSet::new());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(carry(client, target.clone(), state.clone()));
            }
        });
        Self { url, link, _task: task }
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }
}

async fn carry(mut client: TcpStream, target: String, mut link: watch::Receiver<Link>) {
    if *link.borrow_and_update() == Link::Cut {
        return;
    }
    let mut server = TcpStream::connect(target).await.unwrap();
    client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
    tokio::select! {
        biased;
        _ = link.changed() => drop(link.wait_for(|link| *link == Link::Cut).await),
        _ = copy_bidirectional(&mut client, &mut server) => {}
    }
}
