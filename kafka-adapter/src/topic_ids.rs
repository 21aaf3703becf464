//! Tells a topic from an earlier one of the same name. rdkafka has no safe call for it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr;

use rdkafka::bindings::{
    rd_kafka_DescribeTopics, rd_kafka_DescribeTopics_result_topics, rd_kafka_TopicCollection_destroy,
    rd_kafka_TopicCollection_of_topic_names, rd_kafka_TopicDescription_error, rd_kafka_TopicDescription_name,
    rd_kafka_TopicDescription_topic_id, rd_kafka_Uuid_least_significant_bits, rd_kafka_Uuid_most_significant_bits,
    rd_kafka_event_DescribeTopics_result, rd_kafka_event_destroy, rd_kafka_event_error, rd_kafka_queue_destroy,
    rd_kafka_queue_new, rd_kafka_queue_poll,
};
use rdkafka::client::{Client, ClientContext};
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;

use crate::topology::TIMEOUT;

/// The two halves of each topic's id, combined by exclusive or.
pub(crate) type TopicIds = BTreeMap<String, u64>;

/// A topic is left out if it does not exist, or the cluster does not say in time or gives topics no ids.
#[allow(unsafe_code)]
pub(crate) fn look_up<'a>(client: &Client<impl ClientContext>, topics: impl IntoIterator<Item = &'a str>) -> TopicIds {
    let names: Vec<CString> = topics.into_iter().filter_map(|topic| CString::new(topic).ok()).collect();
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let mut ids = TopicIds::new();
    if pointers.is_empty() {
        return ids;
    }
    // SAFETY: the client and the names outlive the calls, which copy them. The event is checked before it is followed,
    // and owns all that it points to until it is destroyed. An answer that comes late finds its queue disabled.
    unsafe {
        let queue = rd_kafka_queue_new(client.native_ptr());
        let collection = rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        rd_kafka_DescribeTopics(client.native_ptr(), collection, ptr::null(), queue);
        rd_kafka_TopicCollection_destroy(collection);
        let event = rd_kafka_queue_poll(queue, TIMEOUT.as_millis() as i32);
        if !event.is_null() {
            let (result, mut count) = (rd_kafka_event_DescribeTopics_result(event), 0);
            if !result.is_null() && rd_kafka_event_error(event) == NO_ERROR {
                let descriptions = rd_kafka_DescribeTopics_result_topics(result, &mut count);
                for topic in (0..count).map(|index| *descriptions.add(index)) {
                    let id = rd_kafka_TopicDescription_topic_id(topic);
                    let id = rd_kafka_Uuid_most_significant_bits(id) ^ rd_kafka_Uuid_least_significant_bits(id);
                    if rd_kafka_TopicDescription_error(topic).is_null() && id != 0 {
                        let name = CStr::from_ptr(rd_kafka_TopicDescription_name(topic)).to_string_lossy();
                        ids.insert(name.into_owned(), id.cast_unsigned());
                    }
                }
            }
            rd_kafka_event_destroy(event);
        }
        rd_kafka_queue_destroy(queue);
    }
    ids
}
