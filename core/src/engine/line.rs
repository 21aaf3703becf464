use super::Id;
use super::ready::{Pick, Ready};
use super::tenants::{TenantId, Turns};
use crate::time::Time;

/// A route's runnable messages, in one queue or in one for each tenant.
pub(super) enum Line {
    Single(Ready),
    Tenants(Box<Turns>),
}

impl Line {
    #[inline]
    pub fn turns(&mut self) -> Option<&mut Turns> {
        match self {
            Self::Single(_) => None,
            Self::Tenants(turns) => Some(turns),
        }
    }

    #[inline]
    pub fn push(&mut self, id: Id, retry: bool, tenant: TenantId) {
        match self {
            Self::Single(ready) => ready.push(id, retry),
            Self::Tenants(turns) => turns.push(id, retry, tenant),
        }
    }

    /// The message that `pop` would give, if any may start now.
    #[inline]
    pub fn peek(&mut self, now: Time, pick: Pick) -> Option<Id> {
        match self {
            Self::Single(ready) => ready.peek(pick),
            Self::Tenants(turns) => turns.peek(now, pick),
        }
    }

    /// Takes the message that `peek` has just given, and says whether it is a retry.
    #[inline]
    pub fn pop(&mut self, pick: Pick) -> Option<(Id, bool)> {
        match self {
            Self::Single(ready) => ready.pop(pick),
            Self::Tenants(turns) => turns.pop(pick),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Single(ready) => ready.len(),
            Self::Tenants(turns) => turns.len(),
        }
    }

    /// How many have never failed.
    pub fn fresh(&self) -> usize {
        match self {
            Self::Single(ready) => ready.fresh(),
            Self::Tenants(turns) => turns.fresh(),
        }
    }

    /// How many there are, leaving out the tenants that are behind.
    pub fn in_pace(&self) -> usize {
        match self {
            Self::Single(ready) => ready.len(),
            Self::Tenants(turns) => turns.in_pace(),
        }
    }

    pub fn is_behind(&self, tenant: TenantId) -> bool {
        matches!(self, Self::Tenants(turns) if turns.behind.contains(&tenant))
    }

    pub fn tenants_behind(&self) -> usize {
        match self {
            Self::Single(_) => 0,
            Self::Tenants(turns) => turns.behind.len(),
        }
    }

    pub fn remembers_tenants(&self) -> bool {
        matches!(self, Self::Tenants(turns) if !turns.is_empty())
    }

    /// Takes out those that `goes` names. It is also told whether the message's tenant is behind.
    pub fn extract(&mut self, mut goes: impl FnMut(Id, bool) -> bool) -> Vec<Id> {
        let mut taken = Vec::new();
        match self {
            Self::Single(ready) => ready.extract(&mut taken, |id| goes(id, false)),
            Self::Tenants(turns) => turns.extract(&mut taken, goes),
        }
        taken
    }

    pub fn next_wake(&self) -> Option<Time> {
        match self {
            Self::Single(_) => None,
            Self::Tenants(turns) => turns.next_wake(),
        }
    }
}
