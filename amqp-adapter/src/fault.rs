//! Tells the failures that pass from those that last, and names their likely cause.

use lapin::ErrorKind;
use lapin::protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError};
use lapin::uri::{AMQPScheme, AMQPUri, SASLMechanism};
use rustls::CertificateError;

/// Why talking to the broker failed.
#[derive(Debug)]
pub(crate) struct Fault {
    pub text: String,
    pub kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultKind {
    Passing,
    /// Trying again would change nothing, until someone mends the cause.
    Refused,
    /// The client could not parse what the broker sent.
    Unreadable,
    /// Order was asked for, and the source has other consumers from the start.
    Rivals,
}

impl Fault {
    pub fn passing(text: impl Into<String>) -> Self {
        Self { text: text.into(), kind: FaultKind::Passing }
    }

    pub fn refused(text: impl Into<String>) -> Self {
        Self { text: text.into(), kind: FaultKind::Refused }
    }

    /// A failure between reaching a node's port and being let in.
    pub fn at_login(error: lapin::Error, uri: &AMQPUri) -> Self {
        if let ErrorKind::IOError(cause) = error.kind()
            && let Some(tls) = cause.get_ref().and_then(|cause| cause.downcast_ref())
        {
            return Self::from_tls(tls);
        }
        match (error.kind(), &uri.scheme) {
            (ErrorKind::ProtocolError(refusal), _) if *refusal.kind() != AMQPHardError::FRAMEERROR.into() => {
                let reason = refusal.get_message();
                match login_remedy(refusal.kind(), uri) {
                    Some(remedy) => Self::refused(format!("{reason}; {remedy}")),
                    None => Self::passing(reason.as_str()),
                }
            }
            (_, scheme) => {
                let port = match scheme {
                    AMQPScheme::AMQP => "if the port expects TLS, write amqps://",
                    AMQPScheme::AMQPS => "check that the port speaks AMQP, and whether it needs `tls.certificate`",
                };
                // The broker hangs up on a mechanism that it does not offer.
                let mechanism = uri.query.auth_mechanism.map(|it| format!("; the broker's auth_mechanisms need {it}"));
                let mechanism = mechanism.unwrap_or_default();
                Self::passing(format!("the connection ended before the login ({error}); {port}{mechanism}"))
            }
        }
    }

    fn from_tls(error: &rustls::Error) -> Self {
        use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
        let cause = match error {
            InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
                "the broker's certificate is not trusted; set `tls.ca` to the authority that signed it"
            }
            InvalidCertificate(_) => "the broker's certificate is not valid; check its dates, and the URL's host name",
            InvalidMessage(_) => "the port does not speak TLS; use the broker's TLS port, usually 5671, or amqp://",
            // A node that is shutting down sends alerts too.
            AlertReceived(_) => {
                return Self::passing(format!(
                    "the broker ended TLS ({error}); check that `tls.certificate` is set, and signed by an authority \
                     that the broker trusts"
                ));
            }
            _ => return Self::passing(format!("TLS failed: {error}")),
        };
        Self::refused(format!("{cause} ({error})"))
    }
}

fn login_remedy(refusal: &AMQPErrorKind, uri: &AMQPUri) -> Option<&'static str> {
    match refusal {
        AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) => Some(match uri.query.auth_mechanism {
            Some(SASLMechanism::External) => "check that the broker has an account with the certificate's name",
            _ => "check the account's name and password",
        }),
        AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) => {
            Some("check that the URL's virtual host exists, and that the account has permissions in it")
        }
        _ => None,
    }
}

impl From<lapin::Error> for Fault {
    fn from(error: lapin::Error) -> Self {
        if matches!(error.kind(), ErrorKind::ParsingError(_)) {
            return Self { text: "its answer could not be parsed".to_owned(), kind: FaultKind::Unreadable };
        }
        match channel_refusal(&error) {
            Some((AMQPSoftError::ACCESSREFUSED, text)) => Self::refused(format!("{text}; check the permissions")),
            Some((AMQPSoftError::NOTFOUND, text)) => Self::passing(format!("{text}; declare it, or start its node")),
            Some((_, text)) => Self::passing(text),
            None => Self::passing(error.to_string()),
        }
    }
}

/// A queue whose node is down is "not found" too, in other words, but it comes back.
pub(crate) fn is_missing(refusal: &str) -> bool {
    refusal.starts_with("NOT_FOUND - no ")
}

/// The broker's reason, if it closed the channel but kept the connection.
pub(crate) fn channel_refusal(error: &lapin::Error) -> Option<(AMQPSoftError, &str)> {
    let ErrorKind::ProtocolError(refusal) = error.kind() else { return None };
    let AMQPErrorKind::Soft(kind) = refusal.kind() else { return None };
    Some((kind.clone(), refusal.get_message().as_str()))
}
