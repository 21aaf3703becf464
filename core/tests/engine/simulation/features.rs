//! Which of the optional policies a seed uses.

use fastrand::Rng;

use super::plan::pick;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    OrderedQueue,
    Routes,
    Unrouted,
    Tenants,
    Schedules,
    MaxAge,
    Budget,
    Triggers,
    Probes,
    CountRejects,
    HealthCheck,
    LiveLimits,
    LiveModes,
    AdaptiveTimeout,
    AdaptiveConcurrency,
    SlowDown,
    Fallbacks,
    Hook,
    Destinations,
    HeldKeys,
    Batches,
    Killers,
    Events,
}

#[rustfmt::skip]
const ALL: [Feature; 23] = {
    use Feature::*;
    [
        OrderedQueue, Routes, Unrouted, Tenants, Schedules, MaxAge, Budget, Triggers, Probes, CountRejects, HealthCheck,
        LiveLimits, LiveModes, AdaptiveTimeout, AdaptiveConcurrency, SlowDown, Fallbacks, Hook, Destinations, HeldKeys,
        Batches, Killers, Events,
    ]
};

#[derive(Debug, Default)]
pub struct Features {
    chosen: Vec<Feature>,
    /// Setting aside and parking begin only when the buffer is short, which is otherwise rare.
    pub wants_small_buffer: bool,
}

impl Features {
    /// A third of the seeds have none, a sixth have one, and the rest a mix.
    pub fn new(rng: &mut Rng) -> Self {
        let chosen = match rng.u8(..6) {
            0 | 1 => return Self::default(),
            2 => vec![pick(rng, &ALL)],
            _ => {
                let share = pick(rng, &[0.1, 0.25, 0.5]);
                // These two are what sets messages aside, which every other policy has to get along with.
                let share_of =
                    |feature| if matches!(feature, Feature::Routes | Feature::Tenants) { 0.5 } else { share };
                ALL.into_iter().filter(|&feature| rng.f64() < share_of(feature)).collect()
            }
        };
        Self { chosen, wants_small_buffer: rng.u8(..3) == 0 }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.chosen.contains(&feature)
    }

    pub fn has_any(&self, features: &[Feature]) -> bool {
        features.iter().any(|&feature| self.has(feature))
    }
}
