use std::fmt;

use serde::de::{self, Deserialize, Deserializer, Unexpected, Visitor};

use super::check_range;
use crate::Error;

/// How a retry's delay is moved at random. In a config file it is a number, `"full"` or `"decorrelated"`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Jitter {
    /// By up to this share either way, from 0 to 1. The default is 0.25.
    Proportional(f64),
    /// Anywhere from nothing to the whole delay.
    Full,
    /// Anywhere from the first delay to three times the last one, in place of a schedule.
    Decorrelated,
}

impl Jitter {
    pub(super) fn validate(self) -> Result<(), Error> {
        match self {
            Self::Proportional(share) => check_range("retry.jitter", share, 0.0..=1.0),
            Self::Full | Self::Decorrelated => Ok(()),
        }
    }
}

impl Default for Jitter {
    fn default() -> Self {
        Self::Proportional(0.25)
    }
}

impl From<f64> for Jitter {
    fn from(share: f64) -> Self {
        Self::Proportional(share)
    }
}

impl<'de> Deserialize<'de> for Jitter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberOrName)
    }
}

struct NumberOrName;

impl Visitor<'_> for NumberOrName {
    type Value = Jitter;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a share such as 0.25, or \"full\" or \"decorrelated\"")
    }

    fn visit_f64<E>(self, share: f64) -> Result<Jitter, E> {
        Ok(share.into())
    }

    fn visit_i64<E>(self, share: i64) -> Result<Jitter, E> {
        Ok((share as f64).into())
    }

    fn visit_u64<E>(self, share: u64) -> Result<Jitter, E> {
        Ok((share as f64).into())
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Jitter, E> {
        match name {
            "full" => Ok(Jitter::Full),
            "decorrelated" => Ok(Jitter::Decorrelated),
            _ => Err(E::invalid_value(Unexpected::Str(name), &self)),
        }
    }
}
