//! Messages whose body is only in the adapter's storage.

use std::hash::BuildHasher;
use std::num::NonZeroU64;
use std::time::Duration;

use foldhash::quality::FixedState;

use super::{Epoch, Id};
use crate::{Order, Origin};

/// The adapter's name for the place where a checkpoint is stored, within its epoch.
pub type Ticket = u64;

/// Names one checkpoint. The adapter hands it back when the broker has confirmed that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub(crate) id: Id,
    pub(crate) version: u32,
}

/// Names the messages that must run one at a time. It is a hash, and a collision only makes two keys wait for each
/// other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane(pub(crate) NonZeroU64);

impl Lane {
    /// The lane of a message, if it has one.
    pub fn of(order: Order, origin: Origin<'_>, key: Option<&[u8]>) -> Option<Self> {
        let key = match order {
            Order::Key => Some(key?),
            Order::Partition => None,
            Order::None => return None,
        };
        let hash = FixedState::default().hash_one((origin.source, origin.partition, key));
        Some(Self(NonZeroU64::new(hash).unwrap_or(NonZeroU64::MIN)))
    }
}

/// A message that an earlier owner stored.
#[derive(Clone, Copy, Debug)]
pub struct Parked {
    /// The spell of ownership in which it was found.
    pub epoch: Epoch,
    /// Its lane, by the link's [`order`](super::Link::order).
    pub lane: Option<Lane>,
    /// Its [size](super::Record::size).
    pub size: usize,
    /// Where to read it.
    pub ticket: Ticket,
    /// How much longer it must wait.
    pub delay: Duration,
}
