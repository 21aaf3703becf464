//! Which node of a cluster has which key.

use redis::Value;

use super::url::Address;

const SLOTS: u16 = 16384;

/// Each range's last slot and its primary, in order.
pub(super) struct Slots(Vec<(u16, Address)>);

impl Slots {
    /// Reads a node's reply to `CLUSTER SLOTS`. Also gives every node that it names, replicas too.
    pub fn parse(ranges: &[Value], asked: &Address) -> (Self, Vec<Address>) {
        let (mut primaries, mut nodes) = (Vec::new(), Vec::new());
        for range in ranges {
            if let Some([_, Value::Int(last), servers @ ..]) = range.as_sequence() {
                let primary = servers.first().and_then(|server| address(server, asked));
                primaries.extend(u16::try_from(*last).ok().zip(primary));
                nodes.extend(servers.iter().filter_map(|server| address(server, asked)));
            }
        }
        primaries.sort_unstable();
        nodes.sort_unstable();
        nodes.dedup();
        (Self(primaries), nodes)
    }

    /// For a slot that no node has, any node will do: it says that the cluster is down.
    pub fn owner(&self, key: &str) -> Option<&Address> {
        let slot = slot(key);
        self.0.get(self.0.partition_point(|(last, _)| *last < slot)).map(|(_, node)| node)
    }
}

fn address(server: &Value, asked: &Address) -> Option<Address> {
    let [host, Value::Int(port), ..] = server.as_sequence()? else { return None };
    let host = if let Value::BulkString(host) = host { str::from_utf8(host).ok()? } else { "" };
    Some(asked.peer(host, u16::try_from(*port).ok()?))
}

/// Reads the end of a `MOVED` or `ASK`, such as `3999 10.0.0.1:6379`.
pub(super) fn redirection(details: &str, asked: &Address) -> Option<Address> {
    let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
    Some(asked.peer(host, port.parse().ok()?))
}

/// The CRC-16/XMODEM of the key, or of what it has in braces.
fn slot(key: &str) -> u16 {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    let shift = |crc: u16, _| (crc << 1) ^ ((crc >> 15) * 0x1021);
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    hashed.bytes().fold(0, |crc, byte| (0..8).fold(crc ^ (u16::from(byte) << 8), shift)) % SLOTS
}
