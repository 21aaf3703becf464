//! Turns what librdkafka complains of into a likely cause and its remedy.

use rdkafka::error::RDKafkaErrorCode as Code;

use crate::settings::Plan;

const UNSUPPORTED_MECHANISM: &str = "Unsupported SASL mechanism";
const UNTRUSTED: &str = "certificate verify failed";
const HANG_UPS: [&str; 4] = ["Disconnected", "Broken pipe", "Connection reset", "Invalid response size"];
/// A broker that wants a login hangs up at the first request. A later hang-up is routine.
const AT_ONCE_MILLIS: u64 = 2000;

/// An error, or a broken connection that librdkafka only logged.
#[derive(Clone)]
pub(crate) struct Complaint {
    code: Code,
    pub reason: String,
    hang_up: Option<HangUp>,
}

/// When the broker closed a new connection, which is all that tells of a port with another protocol.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HangUp {
    InHandshake,
    AtGreeting,
    AfterGreeting,
}

impl HangUp {
    /// Reads "12ms in state UP)".
    fn from_timing(timing: &str) -> Option<Self> {
        let (millis, state) = timing.split_once("ms in state ")?;
        match state.split([',', ')']).next()? {
            "CONNECT" | "SSL_HANDSHAKE" => Some(Self::InHandshake),
            "APIVERSION_QUERY" => Some(Self::AtGreeting),
            "UP" if millis.parse::<u64>().ok()? < AT_ONCE_MILLIS => Some(Self::AfterGreeting),
            _ => None,
        }
    }
}

impl Complaint {
    pub fn new(code: Code, reason: &str) -> Self {
        // Timings, and the many words for a hang-up, would make each repeat look like news.
        let (reason, timing) = reason.split_once(" (after ").unwrap_or((reason, ""));
        let hang_up = HangUp::from_timing(timing).filter(|_| HANG_UPS.iter().any(|words| reason.contains(words)));
        let reason = match reason.split_once(": ").filter(|_| hang_up.is_some()) {
            Some((broker, _)) => format!("{broker} accepted the connection, then closed it"),
            None => reason.to_owned(),
        };
        Self { code, reason, hang_up }
    }

    fn says(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.reason.contains(word))
    }

    /// Whether the broker turned the login down for good. A token may be better next time.
    pub fn is_refusal(&self, plan: &Plan) -> bool {
        let was_cut_off = self.says(&["Local: Broker transport failure", "Local: Timed out"]);
        match self.code {
            Code::Authentication if self.says(&[UNSUPPORTED_MECHANISM]) => true,
            Code::Authentication => !was_cut_off && !plan.properties.is("sasl.mechanism", "OAUTHBEARER"),
            _ => self.says(&[UNTRUSTED]),
        }
    }

    /// What to do, as a sentence without its full stop.
    pub fn remedy(&self, plan: &Plan) -> String {
        let group = &plan.group;
        match self.code {
            Code::InconsistentGroupProtocol => format!(
                "The other members of group {group} assign partitions another way: set \
                 `partition.assignment.strategy` and `group.protocol` as they do (plain clients default to \"range\"), \
                 or stop them first"
            ),
            Code::GroupIdNotFound => format!(
                "Group {group} may have members that cannot share it with `group.protocol` = \"consumer\": remove \
                 that property, or stop them first"
            ),
            Code::UnsupportedVersion | Code::UnsupportedFeature if plan.properties.is("group.protocol", "consumer") => {
                "This cluster does not offer `group.protocol` = \"consumer\": remove that property".into()
            }
            Code::UnsupportedAssignor => {
                "Set `group.remote.assignor` to one that the brokers offer, or remove it".into()
            }
            Code::FencedInstanceId | Code::UnreleasedInstanceId => {
                "Another member has this `group.instance.id`: give each process its own".into()
            }
            Code::InvalidSessionTimeout => {
                "Set `session.timeout.ms` between the brokers' group.min.session.timeout.ms and its maximum".into()
            }
            Code::GroupMaxSizeReached => format!("Group {group} is full: run fewer members"),
            Code::GroupAuthorizationFailed => format!("Allow this account to Read group {group}"),
            Code::TopicAuthorizationFailed => "Allow this account to Read its topics".into(),
            Code::UnknownTopicOrPartition | Code::UnknownTopic => "Create the topic again, or stop reading it".into(),
            _ => self.connection_remedy(plan).into(),
        }
    }

    /// These have few codes between them, so the words decide.
    fn connection_remedy(&self, plan: &Plan) -> &'static str {
        let properties = &plan.properties;
        let uses_tls = properties.is("security.protocol", "ssl") || properties.is("security.protocol", "sasl_ssl");
        if self.says(&[UNSUPPORTED_MECHANISM]) {
            "Set `sasl.mechanism` to one that the broker offers"
        } else if self.says(&["Request not valid in current SASL state"]) {
            "This port does not seem to use SASL: check `security.protocol` and the port in `brokers`"
        } else if self.says(&["Failed to acquire SASL OAUTHBEARER token"]) {
            "Check the identity provider, and the `sasl.oauthbearer.*` properties"
        } else if self.code == Code::Authentication && properties.is("sasl.mechanism", "OAUTHBEARER") {
            "The broker refused the token: check its issuer, audience, scope and expiry"
        } else if self.code == Code::Authentication {
            "Check `sasl.username` and `sasl.password`, and that the account exists for this `sasl.mechanism`"
        } else if self.says(&[UNTRUSTED]) {
            "The broker's certificate is not trusted, or is for another host: set `ssl.ca.location` to its \
             authority's certificate, and use its host name in `brokers`"
        } else if self.says(&["alert certificate", "alert bad certificate", "alert unknown ca"])
            || (uses_tls && self.hang_up == Some(HangUp::AtGreeting))
        {
            "The broker may want a client certificate that it trusts: check `ssl.certificate.location` and \
             `ssl.key.location`"
        } else if uses_tls && (self.hang_up == Some(HangUp::InHandshake) || self.says(&["SSL handshake failed"])) {
            "This port may not use TLS: check `security.protocol` and the port in `brokers`"
        } else if self.hang_up == Some(HangUp::AtGreeting) {
            "This port may expect TLS: set `security.protocol` to \"ssl\" or \"sasl_ssl\", or check `brokers`"
        } else if self.hang_up == Some(HangUp::AfterGreeting) && !properties.uses_sasl() {
            "This port may expect a SASL login: set `security.protocol` to \"sasl_ssl\" or \"sasl_plaintext\", and the \
             `sasl.*` properties"
        } else {
            "Check `brokers`, and that the cluster is up and reachable"
        }
    }
}
