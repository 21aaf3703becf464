//! Carrying reads and writes of the retry log to the cluster.

use tokio::time::Instant;

use super::Member;
use crate::simulation::audit::index_of;
use crate::simulation::cluster::Cluster;
use crate::simulation::ms;
use crate::simulation::rare::Rare;
use crate::simulation::readers::Restore;
use crate::state::scan::Restored;

impl Member {
    pub(super) fn write(&mut self, cluster: &mut Cluster, may_send: bool) {
        let now = Instant::now().into_std();
        while let Some((number, offset)) = self.producer.answer() {
            let write = self.outbox.answered(number).unwrap();
            match offset {
                Some(offset) => self.outbox.stored(now, number, write, offset, &mut self.partitions),
                None => self.outbox.failed(now, number, write),
            }
        }
        if may_send {
            self.partitions.commit_past_killers(|it| cluster.commit(self.process, it.number, it.commit()));
        }
        while may_send && let Some((number, write)) = self.outbox.next(now, &mut self.partitions) {
            if self.producer.is_full(cluster) {
                cluster.audit.reach(Rare::ProducerFull);
                self.outbox.put_back(number, write);
                break;
            }
            self.producer.produce(cluster, number, &write, self.tenures[&write.record.epoch]);
            self.outbox.sent(now, number, write);
        }
        self.partitions.answer_flush();
    }

    pub(super) fn is_congested(&self) -> bool {
        self.outbox.is_congested(&self.partitions, self.link.limits.messages)
    }

    pub(super) fn read_log(&mut self, cluster: &mut Cluster) {
        if !self.is_congested() {
            self.partitions.output.loads.drain(..).for_each(|load| self.loader.request(load));
        }
        if Instant::now() >= self.next_fetch {
            self.next_fetch = Instant::now() + cluster.latency().min(ms(50));
            self.load(cluster);
            self.advance_restore(cluster);
        }
        if self.restore.is_none() {
            self.begin_restore(cluster);
        }
    }

    fn load(&mut self, cluster: &mut Cluster) {
        for (load, entry) in self.loader.fetch(cluster) {
            let (tenure, at) = (self.tenures[&load.epoch], load.at);
            if let Some(message) = entry.as_ref().and_then(|it| it.content.payload.as_deref()).map(index_of) {
                cluster.audit.reach(Rare::Loaded);
                let is_awaited = cluster.group.has(self.process)
                    && self.close_by.is_none()
                    && self.partitions.iter().any(|partition| partition.epoch == load.epoch && !partition.revoked);
                let is_newest = cluster.log.entries_of(message).any(|entry| entry.at == at);
                let holds = is_newest || !is_awaited || cluster.audit.is_excused(message);
                cluster.audit.ensure(holds, format_args!("m{message} was read back in a state that is out of date"));
            }
            let Some(start) = self.partitions.loaded(load, entry) else { continue };
            cluster.audit.note(format_args!("p{} finds nothing at {at:?}, and starts again", self.process));
            let is_of_partition = |&lane: &usize| cluster.audit.fates[lane].arrival.partition == start.number;
            let was_disturbed = cluster.audit.excused.keys().any(is_of_partition) || !cluster.group.has(self.process);
            cluster.audit.ensure(was_disturbed, format_args!("the ticket for {at:?} is wrong, with no late write"));
            cluster.audit.reach(Rare::LoadFindsNothing);
            cluster.interrupt(self.process);
            self.tenures.insert(self.partitions.iter().next_back().unwrap().epoch, tenure);
            self.positions.insert(start.number, start.offset);
        }
    }

    fn advance_restore(&mut self, cluster: &mut Cluster) {
        // An attempt that fails is dropped, and another begins.
        if let Some(restore) = self.restore.take_if(|restore| restore.fetch(cluster)).filter(|_| !cluster.goes_wrong())
        {
            for (epoch, restored) in restore.finish(cluster) {
                let (process, passed, ahead) = (self.process, restored.passed.len(), restored.ahead.len());
                cluster.audit.note(format_args!("p{process} restores epoch {epoch}: {passed} passed, {ahead} ahead"));
                self.partitions.restore(epoch, restored);
            }
        }
    }

    fn begin_restore(&mut self, cluster: &mut Cluster) {
        let wanted = self.outbox.restorable(&self.partitions);
        let restoring = self.partitions.iter().filter(|partition| partition.is_restoring()).count();
        cluster.audit.reach_if(wanted.len() < restoring, Rare::RestoreWaitsForOwnWrites);
        let is_early = wanted.iter().any(|(_, start)| self.producer.is_writing_to_log(cluster, start.number));
        cluster.audit.ensure(!is_early, format_args!("p{} reads a log that it is still writing", self.process));
        if cluster.log.partitions() == 0 {
            cluster.audit.reach_if(!wanted.is_empty(), Rare::RestoreWithoutALog);
            wanted.into_iter().for_each(|(epoch, _)| self.partitions.restore(epoch, Restored::default()));
        } else if !wanted.is_empty() {
            self.restore = Some(Restore::start(cluster, self.link.order, &wanted));
        }
    }
}
