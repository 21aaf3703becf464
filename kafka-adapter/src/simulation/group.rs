//! The group's coordinator.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

pub struct Group {
    /// When each member was last heard from, by its process.
    members: BTreeMap<usize, Instant>,
    pub shares: Vec<Share>,
    eager: bool,
}

/// One source partition, as the coordinator sees it.
#[derive(Clone, Default)]
pub struct Share {
    pub owner: Option<usize>,
    /// Counts the times that it has gone to another process.
    pub tenure: u32,
    pub committed: Option<(i64, Vec<u8>)>,
    last_owner: Option<usize>,
    heir: Option<usize>,
    recalled: bool,
}

impl Group {
    pub fn new(partitions: i32, eager: bool) -> Self {
        Self { members: BTreeMap::new(), shares: vec![Share::default(); partitions as usize], eager }
    }

    pub fn share(&mut self, partition: i32) -> &mut Share {
        &mut self.shares[partition as usize]
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn has(&self, member: usize) -> bool {
        self.members.contains_key(&member)
    }

    pub fn join(&mut self, member: usize, rng: &mut Rng) {
        self.members.insert(member, Instant::now());
        self.rebalance(rng);
    }

    pub fn leave(&mut self, member: usize, rng: &mut Rng) {
        self.members.remove(&member);
        self.shares.iter_mut().filter(|share| share.owner == Some(member)).for_each(|share| share.owner = None);
        self.rebalance(rng);
    }

    /// Says whether it is still a member.
    pub fn heartbeat(&mut self, member: usize) -> bool {
        self.members.get_mut(&member).map(|heard| *heard = Instant::now()).is_some()
    }

    pub fn silent_member(&self, session: Duration) -> Option<usize> {
        self.members.iter().find(|(_, heard)| heard.elapsed() > session).map(|(&member, _)| member)
    }

    pub fn rebalance(&mut self, rng: &mut Rng) {
        for share in &mut self.shares {
            share.heir = rng.choice(self.members.keys()).copied();
            share.recalled |= self.eager || share.heir != share.owner;
        }
    }

    pub fn recalls(&self, member: usize, partition: i32) -> bool {
        let share = &self.shares[partition as usize];
        share.owner == Some(member) && share.recalled
    }

    /// Gives a member the partitions that are meant for it and free.
    pub fn assign(&mut self, member: usize) -> Vec<i32> {
        let free = (0..).zip(&mut self.shares).filter(|(_, share)| share.owner.is_none() && share.heir == Some(member));
        let take = |(partition, share): (i32, &mut Share)| {
            share.tenure += u32::from(share.last_owner.replace(member) != Some(member));
            (share.owner, share.recalled) = (Some(member), false);
            partition
        };
        free.map(take).collect()
    }
}
