//! The SQL backend against real databases. `all_databases` and `servers` are compiled once for each, with its `Db`.
#![allow(clippy::duplicate_mod)]

mod mysql;
mod postgres;
mod sqlite;
mod support;
