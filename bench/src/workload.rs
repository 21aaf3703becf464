use anyhow::Result;
use rand::SeedableRng;
use rand::distr::{Alphanumeric, Distribution, SampleString};
use rand::rngs::SmallRng;
use rand_distr::Zipf;

const KEYS: f64 = 10_000.0;
const PREFIX: &str = r#"{"id":""#;
const ID_DIGITS: usize = 10;

#[derive(Clone, Copy)]
pub enum Keys {
    Uniform,
    /// The hottest key has a tenth of the messages.
    Zipf,
    /// Each has a key of its own, and a payload that does not compress with its neighbours'.
    Distinct,
}

pub struct Workload {
    pub messages: u32,
    pub payload: usize,
    pub keys: Keys,
}

impl Workload {
    /// Each message's key and JSON payload.
    pub fn messages(&self) -> Result<impl Iterator<Item = (String, String)>> {
        let keys = Zipf::new(KEYS, if matches!(self.keys, Keys::Zipf) { 1.0 } else { 0.0 })?;
        let mut random = SmallRng::seed_from_u64(1);
        let framing = r#"{"id":"0000000000","note":""}"#.len();
        let (length, distinct) = (self.payload.saturating_sub(framing), matches!(self.keys, Keys::Distinct));
        let mut note = Alphanumeric.sample_string(&mut random, length);
        Ok((0..self.messages).map(move |id| {
            let key = if distinct {
                note = Alphanumeric.sample_string(&mut random, length);
                format!("order-{id}")
            } else {
                format!("customer-{}", keys.sample(&mut random))
            };
            (key, format!(r#"{PREFIX}{id:0ID_DIGITS$}","note":"{note}"}}"#))
        }))
    }
}

/// Reads a payload's id without parsing the rest, so that the handler stays a no-op.
pub fn id(payload: &[u8]) -> Option<usize> {
    let digits = payload.get(PREFIX.len()..PREFIX.len() + ID_DIGITS)?;
    Some(digits.iter().fold(0, |id, digit| id * 10 + usize::from(digit & 0x0f)))
}
