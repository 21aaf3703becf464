/// How many times longer a run may get after each trial that succeeds, and at most.
const STEP: u32 = 8;
const MAX: u32 = 64;
/// Successes that show that the bad messages have passed.
const SUCCESSES_TO_FORGET: u32 = 25;

/// How many times longer than usual a run of errors must be before the breaker acts on it.
///
/// A trial that succeeds after a run suggests many bad messages. Acting as soon again would pause healthy traffic
/// over and over, or use up in trials the few healthy messages that can show the rest to be bad.
#[derive(Debug)]
pub(super) struct Tolerance {
    factor: u32,
    successes: u32,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { factor: 1, successes: 0 }
    }
}

impl Tolerance {
    pub fn factor(&self) -> u32 {
        self.factor
    }

    pub fn raise(&mut self) {
        *self = Self { factor: (self.factor * STEP).min(MAX), successes: 0 };
    }

    pub fn count_success(&mut self) {
        self.successes += 1;
        if self.successes == SUCCESSES_TO_FORGET {
            *self = Self::default();
        }
    }
}
