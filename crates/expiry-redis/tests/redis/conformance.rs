//! Runs the conformance suite in each wake mode and on a cluster.

use expiry_conformance::conformance_tests;

use crate::cluster::Cluster;
use crate::support::{get_shared_url, try_open_queue};

conformance_tests!(sorted_set, async |queue| try_open_queue(format!("{}?queue={queue}", get_shared_url())).await);
conformance_tests!(keyspace, async |queue| try_open_queue(format!("{}?queue={queue}&wake=keyspace", get_shared_url()))
    .await);
conformance_tests!(delay_queue, async |queue| try_open_queue(format!(
    "{}?queue={queue}&wake=delay-queue",
    get_shared_url()
))
.await);
conformance_tests!(cluster, async |queue| try_open_queue(format!("{}?queue={queue}", Cluster::shared().url())).await);
