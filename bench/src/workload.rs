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
        let note = Alphanumeric.sample_string(&mut random, self.payload.saturating_sub(framing));
        Ok((0..self.messages).map(move |id| {
            (
                format!("customer-{}", keys.sample(&mut random)),
                format!(r#"{PREFIX}{id:0ID_DIGITS$}","note":"{note}"}}"#),
            )
        }))
    }
}

/// Reads a payload's id without parsing the rest, so that the handler stays a no-op.
pub fn id(payload: &[u8]) -> Option<usize> {
    let digits = payload.get(PREFIX.len()..PREFIX.len() + ID_DIGITS)?;
    Some(digits.iter().fold(0, |id, digit| id * 10 + usize::from(digit & 0x0f)))
}
