//! Config files at work: the real HTTP handler and admin server, between the in-memory broker and a mock service.

#![cfg(test)]

mod batches;
mod controls;
mod endings;
mod guards;
mod rig;
mod routes;
mod statuses;
