//! Durable stores for [`steadfast::Dedup`], each behind the feature of its name: `file`, `redis` and `postgres`.
