//! The Kafka backend against a real broker.

mod changed_topics;
mod connecting;
mod limits;
mod logs;
mod ownership;
mod private_broker;
mod replicated;
mod support;
mod topics;
mod upgrade;

expiry_conformance::conformance_tests!(kafka, support::open, support::delete_queue);
