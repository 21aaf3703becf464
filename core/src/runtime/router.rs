use std::hash::BuildHasher;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use foldhash::quality::FixedState;
use tokio::time::Instant;

use crate::adapter::Record;
use crate::engine::{Placement, RouteId};
use crate::route::Condition;
use crate::{Message, Tenants};

/// Finds each message's route and tenant.
pub(super) struct Router {
    /// For each main route, its conditions and its tenants. The consumer's own handler has no conditions.
    pub routes: Vec<(Vec<Condition>, Option<Tenants>)>,
    /// Where the messages go that none of them takes, and those on which a condition panics.
    pub unrouted: RouteId,
    pub panicked: RouteId,
}

impl Router {
    /// Whether there is more than one place for a message.
    pub fn reads_messages(&self) -> bool {
        !matches!(&self.routes[..], [(conditions, None)] if conditions.is_empty())
    }

    pub fn place(&self, record: &Arc<impl Record>, now: Instant) -> Placement {
        if !self.reads_messages() {
            return Placement::default();
        }
        let message = Message::new(record.clone(), 1, now, None);
        let place = || {
            let takes = |conditions: &[Condition]| conditions.iter().all(|holds| holds(&message));
            let Some(route) = self.routes.iter().position(|(conditions, _)| takes(conditions)) else {
                return Placement { route: self.unrouted, tenant: 0 };
            };
            let name = self.routes[route].1.as_ref().and_then(|tenants| tenants.of(&message));
            Placement { route, tenant: name.map_or(0, |name| FixedState::default().hash_one(name)) }
        };
        catch_unwind(AssertUnwindSafe(place)).unwrap_or(Placement { route: self.panicked, tenant: 0 })
    }
}
