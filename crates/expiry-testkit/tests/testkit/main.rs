//! Tests of the test kit's proxy and servers.

mod proxy;
mod servers;
