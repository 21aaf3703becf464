//! Lists all that a consumer needs of the broker, for whoever sets it up.

use lapin::types::ShortString;

use crate::record;
use crate::settings::{DeadLetters, Plan};
use crate::topology::{Queue, quorum};

/// What permissions call the default exchange.
const DEFAULT_EXCHANGE: &str = "amq.default";

impl Plan {
    pub fn needs(&self, findings: &[String]) -> String {
        let mut lines = vec![format!("virtual host {} is not set up for queue {}.", self.nodes.vhost(), self.source)];
        let mut section = |title: &str, items: Vec<String>| {
            lines.push(format!("{title}:"));
            lines.extend(items.iter().map(|item| format!("  {item}")));
        };
        section("Found", findings.to_vec());
        section("These must exist", self.objects());
        section("This account needs these permissions", self.permissions(false));
        section("To create the queues itself, it needs these instead", self.permissions(true));
        lines.join("\n")
    }

    fn objects(&self) -> Vec<String> {
        let mut objects = vec![format!("queue {}: classic or quorum, not auto-delete", self.source)];
        objects.extend(self.bindings.iter().map(|(exchange, _)| format!("exchange {exchange}: of any type")));
        objects.dedup();
        objects.extend(self.retry_queues().iter().map(describe));
        objects.extend(self.dead_letter_queues().map(|name| describe(&Queue { name, arguments: quorum() })));
        if let DeadLetters::Exchange { name, .. } = &self.dead_letters {
            objects.push(format!("exchange {name}: routing every dead letter to a queue"));
        }
        objects
    }

    /// As the three patterns of `rabbitmqctl set_permissions`.
    fn permissions(&self, creating: bool) -> Vec<String> {
        let default_exchange = DEFAULT_EXCHANGE.into();
        let (mut configure, mut write) = (Vec::new(), vec![&default_exchange]);
        let mut read = vec![&self.source, &self.due, &self.held];
        if let DeadLetters::Exchange { name, .. } = &self.dead_letters {
            write.push(name);
        }
        if creating {
            configure.extend(self.dead_letter_queues());
            configure.extend(self.retry_queues().iter().map(|queue| queue.name));
            // Declaring a queue that dead-letters counts as reading it.
            read.extend(self.delays.iter().map(|(_, name)| name));
            configure.extend(self.declare_source.then_some(&self.source));
        }
        if !self.bindings.is_empty() {
            write.push(&self.source);
            read.extend(self.bindings.iter().map(|(exchange, _)| exchange));
        }
        let [configure, write, mut read] = [configure, write, read].map(escape_each);
        // All of them, so that those that an earlier deployment left can be drained.
        read.push(format!("{}[0-9]+", escape(&self.side_prefix)));
        let line = |(kind, names): (&str, Vec<_>)| format!("{kind}: {}", any_of(&names));
        [("configure", configure), ("write", write), ("read", read)].map(line).into()
    }
}

fn describe(Queue { name, arguments }: &Queue<'_>) -> String {
    let arguments = arguments.inner().iter().map(|(name, value)| {
        let value = String::from_utf8_lossy(&record::bytes(value).unwrap_or_default()).into_owned();
        format!("{name}={}", if value.is_empty() { "\"\"" } else { &value })
    });
    format!("queue {name}: durable {}", arguments.collect::<Vec<_>>().join(" "))
}

fn escape(name: &str) -> String {
    name.chars().map(|c| if r"\.+*?()|[]{}^$".contains(c) { format!("\\{c}") } else { c.to_string() }).collect()
}

fn escape_each(mut names: Vec<&ShortString>) -> Vec<String> {
    names.sort();
    names.dedup();
    names.iter().map(|name| escape(name.as_str())).collect()
}

/// A regular expression for the whole names that match one of these.
fn any_of(patterns: &[String]) -> String {
    if patterns.is_empty() { "^$".to_owned() } else { format!("^({})$", patterns.join("|")) }
}
