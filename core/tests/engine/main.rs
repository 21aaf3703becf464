//! The engine through its real driver and the in-memory broker, on virtual time.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod adaptive_concurrency;
mod adaptive_timeout;
mod batches;
mod bounds;
mod breaker;
mod bulkhead;
mod checkers;
mod control;
mod dead_letters;
mod dedup;
mod downstream_settings;
mod events;
mod fallbacks;
mod forms;
mod handlers;
mod handover;
mod health_check;
mod killers;
mod outages;
mod parking;
mod poison;
mod retries;
mod rig;
mod routes;
mod schedules;
mod simulation;
mod slow_down;
mod tenants;
mod threads;
mod triggers;
