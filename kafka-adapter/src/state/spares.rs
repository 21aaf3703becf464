use std::sync::Arc;

use steadfast::adapter::Record;

use crate::record::{Content, KafkaRecord};

const MOST_RECORDS: usize = 4096;
const LARGEST_RECORD: usize = 4096;

/// Finished records whose memory is used again. Freeing a batch of them is the system allocator's slow path.
#[derive(Default)]
pub(crate) struct Spares(Vec<Arc<KafkaRecord>>);

impl Spares {
    pub fn keep(&mut self, record: Arc<KafkaRecord>) {
        let small = record.size() <= LARGEST_RECORD;
        if small && self.0.len() < MOST_RECORDS {
            self.0.push(record);
        }
    }

    /// Buffers to copy the next record into.
    pub fn buffers(&mut self) -> Content {
        self.0.last_mut().and_then(Arc::get_mut).map(|spare| std::mem::take(&mut spare.content)).unwrap_or_default()
    }

    pub fn share(&mut self, record: KafkaRecord) -> Arc<KafkaRecord> {
        if let Some(mut spare) = self.0.pop()
            && let Some(place) = Arc::get_mut(&mut spare)
        {
            *place = record;
            return spare;
        }
        Arc::new(record)
    }
}
