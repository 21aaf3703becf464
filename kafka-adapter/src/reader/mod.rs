//! Reading the retry topic, on threads and clients of their own.

pub(crate) mod loader;
pub(crate) mod restore;

use std::time::Duration;

use rdkafka::consumer::BaseConsumer;

use crate::clients::Quiet;

const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);

type Reader = BaseConsumer<Quiet>;
