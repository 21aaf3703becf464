//! The reference behaviour.
