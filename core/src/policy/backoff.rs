use std::time::Duration;

use crate::Retry;

/// The wait after a message's `failures`th failure. `roll` is uniform in `0..1`.
pub(crate) fn delay(retry: &Retry, failures: u32, roll: f64) -> Duration {
    let cap = retry.cap();
    let growth = retry.multiplier.powf(f64::from(failures.saturating_sub(1)));
    let nominal = (retry.delay.as_secs_f64() * growth).min(cap.as_secs_f64());
    let shortest = nominal * (1.0 - retry.jitter);
    // Capping the range, not the result, keeps delays spread out at the cap.
    let longest = (nominal * (1.0 + retry.jitter)).min(cap.as_secs_f64());
    Duration::try_from_secs_f64(shortest + (longest - shortest) * roll).map_or(cap, |delay| delay.min(cap))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    #[test]
    fn doubles_up_to_the_cap() {
        let retry = Retry::exponential(ms(100)).max_delay(ms(100_000)).jitter(0.0);
        let delays = [1, 2, 10, 11, 1025].map(|failures| delay(&retry, failures, 0.3));
        assert_eq!(delays, [100, 200, 51_200, 100_000, 100_000].map(ms));
    }

    #[test]
    fn jitter_spreads_both_ways_and_survives_the_cap() {
        let retry = Retry::exponential(ms(100)).max_delay(ms(1000)).jitter(0.5);
        assert_eq!([0.0, 1.0].map(|roll| delay(&retry, 1, roll)), [ms(50), ms(150)]);
        assert_eq!([0.0, 1.0].map(|roll| delay(&retry, 64, roll)), [ms(500), ms(1000)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn never_passes_the_cap(
            first in 1..1_000_000_u64, multiplier in 1.0..1000.0, jitter in 0.0..=1.0, failures: u32, roll in 0.0..1.0,
        ) {
            let retry = Retry::exponential(ms(first)).multiplier(multiplier).jitter(jitter);
            prop_assert!(delay(&retry, failures, roll) <= retry.cap());
        }
    }
}
