//! Servers of a test's own, on loopback.

use std::net::UdpSocket;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use redis::FromRedisValue;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

pub fn variable(name: &str) -> String {
    let remedy = r#"run: scripts/brokers up redis; eval "$(scripts/brokers env)""#;
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; {remedy}"))
}

pub fn certificates() -> String {
    variable("STEADFAST_TEST_REDIS_CERTIFICATES")
}

pub async fn until(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !is_so().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(60), waiting).await.unwrap_or_else(|_| panic!("it never happened that {what}"));
}

/// Below those that the system hands out, so that it stays free over a restart. Tests reserve one by its UDP twin.
pub struct Port {
    pub number: u16,
    _reservation: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        let reserve = |number| {
            let _reservation = UdpSocket::bind(("127.0.0.1", number)).ok()?;
            // It does not listen, so a child that inherits it for a moment cannot keep Redis from the port.
            let socket = tokio::net::TcpSocket::new_v4().ok()?;
            socket.set_reuseaddr(true).ok()?;
            socket.bind(([127, 0, 0, 1], number).into()).ok()?;
            Some(Self { number, _reservation })
        };
        (21000..29000).find_map(reserve).unwrap()
    }
}

pub struct Server {
    pub port: Port,
    pub tls_port: Port,
    pub bus_port: Port,
    folder: TempDir,
    process: Option<Child>,
}

impl Server {
    /// Its TLS port requires a client certificate.
    pub async fn start(settings: &str) -> Self {
        let ([port, tls_port, bus_port], folder) = ([(); 3].map(|()| Port::reserve()), tempfile::tempdir().unwrap());
        let certificates = certificates();
        let settings = format!(
            "bind 127.0.0.1
             port {}
             tls-port {}
             cluster-port {}
             tls-cert-file {certificates}/broker.pem
             tls-key-file {certificates}/broker.key
             tls-ca-cert-file {certificates}/ca.pem
             save ''
             logfile log
             {settings}",
            port.number, tls_port.number, bus_port.number
        );
        std::fs::write(folder.path().join("redis.conf"), settings).unwrap();
        let mut server = Self { port, tls_port, bus_port, folder, process: None };
        server.launch().await;
        server
    }

    pub async fn launch(&mut self) {
        let log = self.folder.path().join("log");
        std::fs::write(&log, "").unwrap();
        let mut command = Command::new(variable("STEADFAST_TEST_REDIS_PROGRAM"));
        command.arg("redis.conf").current_dir(&self.folder).stdin(Stdio::null());
        let process = self.process.insert(command.spawn().unwrap());
        until("Redis started", async || {
            let log = std::fs::read_to_string(&log).unwrap();
            assert!(process.try_wait().unwrap().is_none(), "Redis stopped: {log}");
            log.contains("Ready to accept connections")
        })
        .await;
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            _ = process.kill();
            _ = process.wait();
        }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port.number)
    }

    pub fn tls_url(&self, account: &str, database: u8) -> String {
        let (port, folder) = (self.tls_port.number, certificates());
        let files = format!("ca={folder}/ca.pem&certificate={folder}/client.pem&key={folder}/client.key");
        format!("rediss://{account}@127.0.0.1:{port}/{database}?{files}")
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    pub fn get<T: FromRedisValue>(&self, command: &str) -> T {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::Cmd::new().arg(Vec::from_iter(command.split(' '))).query(&mut connection).unwrap()
    }

    pub fn run(&self, command: &str) {
        self.get(command)
    }

    /// A number from `INFO`, such as `cmdstat_set:calls=`.
    pub fn count(&self, name: &str) -> u64 {
        let info: String = self.get("INFO everything");
        let rest = info.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("0");
        rest.split(',').next().unwrap().parse().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
