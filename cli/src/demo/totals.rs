//! Checks the engine's counts against what the broker and the payment service saw.

use steadfast::Stats;
use steadfast::testing::DeadLetter;

use super::ATTEMPTS;
use super::payments::POISON;
use super::story::{ORDERS, payload};

pub struct Totals {
    pub published: u64,
    pub outages: u32,
    pub stats: Stats,
    pub charges: Vec<u64>,
    pub dead_letters: Vec<DeadLetter>,
}

pub struct Check {
    pub claim: String,
    pub holds: bool,
}

impl Totals {
    pub fn checks(mut self) -> [Check; 4] {
        let Stats { succeeded, duplicates, dead_lettered, failed, .. } = self.stats;
        let published = self.published;
        self.charges.sort_unstable();
        let good_orders: Vec<_> = (1..=ORDERS).filter(|&order| order != POISON).collect();
        let is_the_poison =
            |letter: &DeadLetter| letter.message.payload == payload(POISON).as_bytes() && letter.attempts == ATTEMPTS;
        [
            Check {
                claim: format!(
                    "{published} published = {succeeded} charged + {duplicates} duplicate + {dead_lettered} dead letter"
                ),
                holds: published == succeeded + duplicates + dead_lettered,
            },
            Check {
                claim: format!("every good order was charged exactly once, though {failed} calls failed"),
                holds: self.charges == good_orders && self.charges.len() as u64 == succeeded,
            },
            Check {
                claim: format!("only the poison order was dead-lettered, after {ATTEMPTS} attempts"),
                holds: matches!(&self.dead_letters[..], [letter] if is_the_poison(letter)),
            },
            Check { claim: "the breaker paused consumption during the outage".into(), holds: self.outages > 0 },
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_check_holds_when_the_orders_are_lost() {
        let totals =
            Totals { published: ORDERS, outages: 0, stats: Stats::default(), charges: vec![], dead_letters: vec![] };
        assert!(totals.checks().iter().all(|check| !check.holds));
    }
}
