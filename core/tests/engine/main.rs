//! The engine through its real driver and the in-memory broker, on virtual time.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bounds;
mod breaker;
mod bulkhead;
mod checkers;
mod dedup;
mod handlers;
mod handover;
mod killers;
mod outages;
mod parking;
mod poison;
mod retries;
mod rig;
mod simulation;
mod threads;
