//! The secured listeners, accounts and certificates that `scripts/brokers` gives its Kafka.

use std::ffi::CString;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rdkafka::bindings::{
    rd_kafka_AclBinding_destroy, rd_kafka_AclBinding_new, rd_kafka_AclOperation_t as Operation,
    rd_kafka_AclPermissionType_t as Permission, rd_kafka_CreateAcls, rd_kafka_CreateAcls_result_acls,
    rd_kafka_ResourcePatternType_t as Pattern, rd_kafka_ResourceType_t as Resource, rd_kafka_acl_result_error,
    rd_kafka_event_CreateAcls_result, rd_kafka_event_destroy, rd_kafka_queue_destroy, rd_kafka_queue_new,
    rd_kafka_queue_poll,
};
use steadfast_kafka::Kafka;

use crate::{KafkaFixture, servers};

/// A port of the test Kafka.
#[derive(Clone, Copy, Debug)]
pub enum Listener {
    /// No TLS and no login.
    Plaintext,
    /// PLAIN, SCRAM-SHA-256 and OAUTHBEARER, without TLS.
    Sasl,
    /// PLAIN, SCRAM-SHA-512 and OAUTHBEARER, over TLS.
    SaslTls,
    /// TLS that requires a client certificate.
    MutualTls,
}

/// The path of `ca.pem`, `stranger.pem`, `client.pem` or a key beside them.
pub fn certificate(file: &str) -> String {
    format!("{}/{file}", servers::secured_kafka("CERTIFICATES"))
}

/// A token for the `admin` account that the test Kafka accepts.
pub fn unsigned_jwt(expires_at: SystemTime) -> String {
    let expiry = expires_at.duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let parts = [r#"{"alg":"none"}"#, &format!(r#"{{"sub":"admin","exp":{expiry:.3}}}"#), ""];
    parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
}

impl KafkaFixture {
    /// The fixture's topic and group, through this listener.
    pub fn source_at(&self, listener: Listener, properties: &[(&str, &str)]) -> Kafka {
        let address = match listener {
            Listener::Plaintext => self.brokers.clone(),
            Listener::Sasl => servers::secured_kafka("SASL"),
            Listener::SaslTls => servers::secured_kafka("SASL_TLS"),
            Listener::MutualTls => servers::secured_kafka("MTLS"),
        };
        let kafka = Kafka::new(address).topic(&self.topic).group(&self.group);
        properties.iter().fold(kafka, |kafka, &(name, value)| kafka.property(name, value))
    }

    /// The fixture's topic and group, as the account that may only do what it is [allowed](Self::allow).
    pub fn limited_source(&self) -> Kafka {
        let login = [
            ("security.protocol", "sasl_ssl"),
            ("ssl.ca.location", &certificate("ca.pem")),
            ("sasl.mechanism", "SCRAM-SHA-512"),
            ("sasl.username", "limited"),
            ("sasl.password", "limited-secret"),
        ];
        self.source_at(Listener::SaslTls, &login)
    }

    /// Lets the limited account do one thing to a "topic" or "group". rdkafka has no safe call for it.
    pub fn allow(&self, kind: &str, name: &str, operation: &str) {
        let resource = match kind {
            "topic" => Resource::RD_KAFKA_RESOURCE_TOPIC,
            "group" => Resource::RD_KAFKA_RESOURCE_GROUP,
            _ => panic!("no resource is called {kind}"),
        };
        let operation = match operation {
            "Read" => Operation::RD_KAFKA_ACL_OPERATION_READ,
            "Write" => Operation::RD_KAFKA_ACL_OPERATION_WRITE,
            "Create" => Operation::RD_KAFKA_ACL_OPERATION_CREATE,
            "Describe" => Operation::RD_KAFKA_ACL_OPERATION_DESCRIBE,
            "DescribeConfigs" => Operation::RD_KAFKA_ACL_OPERATION_DESCRIBE_CONFIGS,
            _ => panic!("no operation is called {operation}"),
        };
        let (name, client) = (CString::new(name).unwrap(), self.admin.inner().native_ptr());
        // SAFETY: the client and the strings outlive the calls, and each result is checked before it is followed.
        unsafe {
            let mut acl = rd_kafka_AclBinding_new(
                resource,
                name.as_ptr(),
                Pattern::RD_KAFKA_RESOURCE_PATTERN_LITERAL,
                c"User:limited".as_ptr(),
                c"*".as_ptr(),
                operation,
                Permission::RD_KAFKA_ACL_PERMISSION_TYPE_ALLOW,
                std::ptr::null_mut(),
                0,
            );
            assert!(!acl.is_null());
            let queue = rd_kafka_queue_new(client);
            rd_kafka_CreateAcls(client, &mut acl, 1, std::ptr::null(), queue);
            let (event, mut count) = (rd_kafka_queue_poll(queue, 30_000), 0);
            assert!(!event.is_null(), "Kafka did not answer");
            let results = rd_kafka_CreateAcls_result_acls(rd_kafka_event_CreateAcls_result(event), &mut count);
            assert!(count == 1 && rd_kafka_acl_result_error(*results).is_null(), "Kafka refused the ACL");
            rd_kafka_event_destroy(event);
            rd_kafka_queue_destroy(queue);
            rd_kafka_AclBinding_destroy(acl);
        }
    }
}
