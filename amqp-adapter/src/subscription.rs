use std::task::{Context, Poll};

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::{Channel, Consumer};

use crate::connection::Fault;

/// The consumer of one queue. Pausing cancels it, and so does a new prefetch, which applies only to new consumers.
pub(crate) struct Subscription {
    queue: ShortString,
    active: Option<(Consumer, usize)>,
    /// Cancelled consumers whose last deliveries have yet to be read.
    ending: Vec<Consumer>,
}

impl Subscription {
    pub fn new(queue: &ShortString) -> Self {
        Self { queue: queue.clone(), active: None, ending: Vec::new() }
    }

    pub fn queue(&self) -> &ShortString {
        &self.queue
    }

    pub fn prefetch(&self) -> Option<usize> {
        self.active.as_ref().map(|(_, prefetch)| *prefetch)
    }

    /// Subscribes with this prefetch, or with `None` pauses.
    pub async fn change(&mut self, channel: &Channel, prefetch: Option<usize>) -> lapin::Result<()> {
        // The cancel comes first. On RabbitMQ 3.10, a classic queue sends nothing to the waiting consumer that it
        // makes its single active one, until something else stirs it.
        if let Some((consumer, _)) = self.active.take() {
            channel.basic_cancel(consumer.tag(), BasicCancelOptions::default()).await?;
            self.ending.push(consumer);
        }
        if let Some(prefetch) = prefetch {
            channel.basic_qos(prefetch.try_into().unwrap_or(u16::MAX), BasicQosOptions::default()).await?;
            let (options, arguments) = (BasicConsumeOptions::default(), FieldTable::default());
            let consumer = channel.basic_consume(self.queue.clone(), "".into(), options, arguments).await?;
            self.active = Some((consumer, prefetch));
        }
        Ok(())
    }

    /// Asks the queue's leader how many consumers it has.
    pub async fn count_consumers(&self, channel: &Channel) -> lapin::Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
        Ok(channel.queue_declare(self.queue.clone(), passive, FieldTable::default()).await?.consumer_count())
    }

    /// Returns once the queue has written to its log twice. Only a queue that has another, single active consumer
    /// gives no message away meanwhile.
    pub async fn write_through(&self, channel: &Channel) -> lapin::Result<()> {
        let mut passing = Self::new(&self.queue);
        passing.change(channel, Some(1)).await?;
        passing.change(channel, None).await
    }

    /// Whether a cancelled consumer's last deliveries have yet to be read.
    pub fn is_ending(&self) -> bool {
        !self.ending.is_empty()
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery, Fault>> {
        let mut index = 0;
        while let Some(consumer) = self.ending.get_mut(index) {
            match consumer.poll_next_unpin(cx) {
                Poll::Ready(Some(delivery)) => return Poll::Ready(delivery.map_err(Fault::from)),
                Poll::Ready(None) => drop(self.ending.remove(index)),
                Poll::Pending => index += 1,
            }
        }
        let Some((consumer, _)) = &mut self.active else { return Poll::Pending };
        consumer.poll_next_unpin(cx).map(|delivery| match delivery {
            Some(delivery) => delivery.map_err(Fault::from),
            None => Err(Fault::passing(format!("the broker cancelled the consumer of queue {}", self.queue))),
        })
    }
}
