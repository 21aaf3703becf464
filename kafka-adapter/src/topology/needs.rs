//! What a retry or dead-letter topic must be like, given its source. No I/O.

use std::collections::BTreeMap;

/// Kafka's default, for a source whose settings this account may not read.
const DEFAULT_MAX_MESSAGE_BYTES: i64 = 1_048_588;
/// For what a copy adds to its record.
const HEADROOM: i64 = 256 * 1024;
/// A source may have more, if only while it is being moved between brokers, but this many are safe.
const ENOUGH_REPLICAS: i64 = 3;
const ENOUGH_IN_SYNC: i64 = 2;
/// Far longer than reading the log takes.
const TOMBSTONE_MILLIS: i64 = 3_600_000;

pub(super) type Settings = BTreeMap<String, String>;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub partitions: i32,
    pub(super) replicas: i32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Retry,
    DeadLetters,
}

#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub role: Role,
    pub shape: Shape,
    in_sync: Option<i64>,
    source_bytes: i64,
}

/// Each reads on from the topic's name.
#[derive(Default)]
pub(super) struct Findings {
    /// Ways to lose a message.
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
}

fn number(settings: &Settings, name: &str) -> Option<i64> {
    settings.get(name)?.parse().ok()
}

/// A topic cannot have more replicas in sync than it has.
fn in_sync(shape: Shape, settings: &Settings) -> Option<i64> {
    number(settings, "min.insync.replicas").map(|wanted| wanted.min(shape.replicas.into()))
}

fn size_limit(bytes: i64) -> i64 {
    bytes.saturating_add(HEADROOM).min(i32::MAX.into())
}

impl Role {
    fn cleanup_policy(self) -> &'static str {
        match self {
            Self::Retry => "compact",
            Self::DeadLetters => "delete",
        }
    }

    /// The settings that do not depend on the source.
    pub fn settings(self) -> Vec<(&'static str, String)> {
        let mut settings = vec![("cleanup.policy", self.cleanup_policy().to_owned())];
        if self == Self::DeadLetters {
            settings.extend([("retention.ms", "-1".into()), ("retention.bytes", "-1".into())]);
        }
        settings
    }
}

impl Needs {
    pub fn new(role: Role, source: Shape, settings: Option<&Settings>) -> Self {
        let source_bytes = settings.and_then(|settings| number(settings, "max.message.bytes"));
        Self {
            role,
            shape: source,
            in_sync: settings.and_then(|settings| in_sync(source, settings)),
            source_bytes: source_bytes.unwrap_or(DEFAULT_MAX_MESSAGE_BYTES),
        }
    }

    /// For a topic that several sources share.
    pub fn include(&mut self, other: &Self) {
        self.shape.partitions = self.shape.partitions.max(other.shape.partitions);
        self.shape.replicas = self.shape.replicas.max(other.shape.replicas);
        self.in_sync = self.in_sync.max(other.in_sync);
        self.source_bytes = self.source_bytes.max(other.source_bytes);
    }

    /// The settings that managed clusters let their users choose.
    pub fn essential(&self) -> Vec<(&'static str, String)> {
        self.with_size_limit(size_limit(self.source_bytes))
    }

    pub fn preferred(&self) -> Vec<(&'static str, String)> {
        // Our codec may pack a record less well than its producer's did.
        let mut settings = self.with_size_limit(size_limit(self.source_bytes.saturating_mul(2)));
        let mut extras = vec![("unclean.leader.election.enable", "false"), ("compression.type", "producer")];
        if self.role == Role::Retry {
            // Each takeover reads the log, and only closed segments are compacted.
            extras.extend([("segment.ms", "600000"), ("segment.bytes", "104857600")]);
            extras.extend([("min.cleanable.dirty.ratio", "0.1"), ("delete.retention.ms", "86400000")]);
        }
        settings.extend(extras.into_iter().map(|(name, value)| (name, value.to_owned())));
        settings
    }

    fn with_size_limit(&self, bytes: i64) -> Vec<(&'static str, String)> {
        let mut settings = self.role.settings();
        settings.push(("max.message.bytes", bytes.to_string()));
        settings.extend(self.in_sync.map(|replicas| ("min.insync.replicas", replicas.to_string())));
        settings
    }

    /// Judges a topic that exists. Its settings are `None` if they cannot be read.
    pub fn audit(&self, shape: Shape, settings: Option<&Settings>) -> Findings {
        let mut found = Findings::default();
        let mut loses = |name: &str, actual: &dyn ToString, needed: &dyn ToString| {
            let (actual, needed) = (actual.to_string(), needed.to_string());
            found.faults.push(format!("has {name}={actual}, which can lose messages; set it to {needed}"));
        };
        if i64::from(shape.replicas) < i64::from(self.shape.replicas).min(ENOUGH_REPLICAS) {
            loses("replication.factor", &shape.replicas, &self.shape.replicas);
        }
        let Some((settings, policy)) = settings.and_then(|all| Some((all, all.get("cleanup.policy")?))) else {
            let unreadable =
                "has settings that this account cannot read, so it may lose messages; allow DescribeConfigs";
            // Under Kafka's defaults time deletes a waiting retry, which nobody would notice.
            if self.role == Role::Retry { &mut found.faults } else { &mut found.warnings }.push(unreadable.into());
            return found;
        };
        if policy.split(',').any(|part| part.trim() != self.role.cleanup_policy() && !part.is_empty()) {
            loses("cleanup.policy", policy, &self.role.cleanup_policy());
        }
        if let (Some(actual), Some(needed)) = (in_sync(shape, settings), self.in_sync)
            && actual < needed.min(ENOUGH_IN_SYNC)
        {
            loses("min.insync.replicas", &actual, &needed);
        }
        if settings.get("unclean.leader.election.enable").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            loses("unclean.leader.election.enable", &true, &false);
        }
        found.warnings = self.warnings(settings);
        found
    }

    fn warnings(&self, settings: &Settings) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut want = |name: &str, enough: std::ops::RangeInclusive<i64>, harm: &str| {
            if let Some(actual) = number(settings, name).filter(|actual| !enough.contains(actual)) {
                warnings.push(format!("has {name}={actual}, so {harm}; set it to {}", enough.start()));
            }
        };
        want("max.message.bytes", size_limit(self.source_bytes)..=i64::MAX, "a large record may hold up its partition");
        if self.role == Role::Retry {
            want("delete.retention.ms", TOMBSTONE_MILLIS..=i64::MAX, "a finished retry may run again after a takeover");
        } else {
            want("retention.ms", -1..=-1, "dead letters expire");
            want("retention.bytes", -1..=-1, "dead letters expire");
        }
        if settings.get("compression.type").is_some_and(|codec| codec == "uncompressed") {
            warnings.push("has compression.type=uncompressed, so a record may not fit; set it to producer".into());
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: impl IntoIterator<Item = (&'static str, impl Into<String>)>) -> Settings {
        pairs.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect()
    }

    fn needs(role: Role, replicas: i32, in_sync: &str) -> Needs {
        let source = settings([("min.insync.replicas", in_sync), ("max.message.bytes", "5000000")]);
        Needs::new(role, Shape { partitions: 6, replicas }, Some(&source))
    }

    /// The faults and warnings of a topic that is as it should be, but for these changes.
    fn audit(needs: Needs, replicas: i32, changes: &[(&'static str, &str)]) -> (usize, usize) {
        let mut actual = settings(needs.essential());
        actual.extend(settings(changes.iter().copied()));
        let found = needs.audit(Shape { partitions: 1, replicas }, Some(&actual));
        (found.faults.len(), found.warnings.len())
    }

    #[test]
    fn what_can_lose_a_message_is_a_fault_and_what_can_delay_or_repeat_one_is_a_warning() {
        let (retry, dlq) = (needs(Role::Retry, 3, "2"), needs(Role::DeadLetters, 3, "2"));
        for needs in [retry, dlq] {
            assert_eq!(audit(needs, 3, &[]), (0, 0));
            assert_eq!(audit(needs, 2, &[]), (1, 0));
            assert_eq!(audit(needs, 3, &[("cleanup.policy", "compact,delete")]), (1, 0));
            assert_eq!(audit(needs, 3, &[("min.insync.replicas", "1")]), (1, 0));
            assert_eq!(audit(needs, 3, &[("unclean.leader.election.enable", "true")]), (1, 0));
            assert_eq!(audit(needs, 3, &[("max.message.bytes", "5000000")]), (0, 1));
        }
        assert_eq!(audit(retry, 3, &[("delete.retention.ms", "1000"), ("retention.ms", "1")]), (0, 1));
        assert_eq!(audit(dlq, 3, &[("retention.ms", "604800000"), ("retention.bytes", "1000")]), (0, 2));
        assert_eq!([retry, dlq].map(|needs| needs.audit(needs.shape, None).faults.len()), [1, 0]);
    }

    #[test]
    fn a_source_that_is_being_moved_or_asks_for_the_impossible_does_not_stop_the_start() {
        assert_eq!(audit(needs(Role::Retry, 6, "2"), 3, &[]), (0, 0));
        assert_eq!(settings(needs(Role::Retry, 1, "2").preferred())["min.insync.replicas"], "1");
    }

    #[test]
    fn a_shared_topic_suits_its_most_demanding_source() {
        let mut shared = Needs::new(Role::Retry, Shape { partitions: 12, replicas: 1 }, None);
        shared.include(&needs(Role::Retry, 3, "2"));
        let created = settings(shared.preferred());
        assert_eq!((shared.shape.partitions, shared.shape.replicas), (12, 3));
        assert_eq!((&*created["min.insync.replicas"], &*created["max.message.bytes"]), ("2", "10262144"));
    }
}
