//! The PostgreSQL store and inbox, on a real server.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod access;
mod database;
mod engine;
mod outages;
mod own_server;
mod relay;
mod schema;
mod store;
mod transactions;
