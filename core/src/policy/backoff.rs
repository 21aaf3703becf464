use std::time::Duration;

use crate::settings::Growth;
use crate::{Jitter, Retry};

/// Even a first delay of 1 ms has reached the longest cap by this term.
const FIBONACCI_TERMS: u32 = 64;

/// The wait after a message's `failures`th failure. `last` is the wait before it, and `roll` is uniform in `0..1`.
pub(crate) fn delay(retry: &Retry, failures: u32, last: Duration, roll: f64) -> Duration {
    let (cap, first) = (retry.cap(), retry.first_delay());
    let nominal = || nominal(retry, failures.saturating_sub(1)).min(cap.as_secs_f64());
    let (shortest, longest) = match retry.jitter {
        Jitter::Proportional(share) => (nominal() * (1.0 - share), nominal() * (1.0 + share)),
        Jitter::Full => (0.0, nominal()),
        Jitter::Decorrelated => (first.as_secs_f64(), last.max(first).as_secs_f64() * 3.0),
    };
    // Capping the range, not the result, keeps delays spread out at the cap.
    let longest = longest.min(cap.as_secs_f64());
    Duration::try_from_secs_f64(shortest + (longest - shortest) * roll).map_or(cap, |delay| delay.min(cap))
}

/// In seconds, before jitter and the cap.
fn nominal(retry: &Retry, index: u32) -> f64 {
    let first = retry.first_delay().as_secs_f64();
    match retry.growth() {
        Growth::Times(multiplier) => first * multiplier.powf(f64::from(index)),
        Growth::Fibonacci => (0..index.min(FIBONACCI_TERMS)).fold((first, first), |(a, b), _| (b, a + b)).0,
        Growth::Listed(delays) => delays.get(index as usize).or(delays.last()).map_or(first, |it| it.as_secs_f64()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn schedule<const N: usize>(retry: Retry, failures: [u32; N]) -> [u128; N] {
        let retry = retry.jitter(0.0);
        failures.map(|failures| delay(&retry, failures, Duration::ZERO, 0.3).as_millis())
    }

    fn range(retry: &Retry, failures: u32, last: u64) -> [u128; 2] {
        [0.0, 1.0].map(|roll| delay(retry, failures, ms(last), roll).as_millis())
    }

    #[test]
    fn each_schedule_grows_up_to_the_cap() {
        let doubling = Retry::exponential(ms(100)).max_delay(ms(100_000));
        assert_eq!(schedule(doubling, [1, 2, 10, 11, 1025]), [100, 200, 51_200, 100_000, 100_000]);
        assert_eq!(schedule(Retry::fixed(ms(100)), [1, 2, 1025]), [100; 3]);
        let fibonacci = schedule(Retry::fibonacci(ms(1000)), [1, 2, 3, 4, 5, 6, u32::MAX]);
        assert_eq!(fibonacci, [1000, 1000, 2000, 3000, 5000, 8000, 300_000]);
        let listed = Retry::delays([ms(50), ms(3_600_000), ms(20)]);
        assert_eq!((listed.max_attempts(), schedule(listed, [1, 2, 3, 9])), (4, [50, 3_600_000, 20, 20]));
    }

    #[test]
    fn each_jitter_has_its_range_and_survives_the_cap() {
        let retry = Retry::exponential(ms(100)).max_delay(ms(1000));
        let [half, full, decorrelated] =
            [0.5.into(), Jitter::Full, Jitter::Decorrelated].map(|it| retry.clone().jitter(it));
        assert_eq!([range(&half, 1, 0), range(&half, 64, 0)], [[50, 150], [500, 1000]]);
        assert_eq!([range(&full, 2, 0), range(&full, 64, 0)], [[0, 200], [0, 1000]]);
        assert_eq!([0, 250, 900].map(|last| range(&decorrelated, 5, last)), [[100, 300], [100, 750], [100, 1000]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn never_passes_the_cap(
            first in 1..1_000_000_u64, multiplier in 1.0..1000.0, share in 0.0..=1.0, kinds in (0..3_usize, 0..3_usize),
            failures: u32, last: u32, roll in 0.0..1.0,
        ) {
            let exponential = Retry::exponential(ms(first)).multiplier(multiplier);
            let retry = [exponential, Retry::fibonacci(ms(first)), Retry::delays([ms(first), ms(1)])][kinds.0].clone();
            let retry = retry.jitter([Jitter::Proportional(share), Jitter::Full, Jitter::Decorrelated][kinds.1]);
            prop_assert!(delay(&retry, failures, ms(last.into()), roll) <= retry.cap());
        }
    }
}
