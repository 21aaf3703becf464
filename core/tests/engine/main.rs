//! The engine through its real driver and the in-memory broker, on virtual time.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bounds;
mod breaker;
mod bulkhead;
mod checkers;
mod dedup;
mod handlers;
mod handover;
mod outages;
mod poison;
mod retries;
mod rig;
mod simulation;
mod threads;
