//! A short run of the driver on each durable backend, with a server of its own, and on two replicated deployments.

use std::process::{Command, Output};
use std::sync::Mutex;

fn run_chaos(url: &str, arguments: &[&str]) -> Output {
    // Runs are serialized: a worker starved of CPU by another run would lose a lease outside any recorded fault.
    static RUNNING: Mutex<()> = Mutex::new(());
    let _guard = RUNNING.lock();
    let mut command = Command::new(env!("CARGO_BIN_EXE_chaos"));
    command.args([url, "--seed", "1", "--for", "16s", "--rate", "10"]).args(arguments);
    command.output().expect("the driver should start")
}

/// Checks that a run passes, and that its report contains each of `expected_texts`.
#[cfg(any(
    feature = "sqlite",
    feature = "postgres",
    feature = "mysql",
    feature = "redis",
    feature = "kafka",
    feature = "rocketmq"
))]
fn assert_run_passes(url: &str, arguments: &[&str], expected_texts: &[&str]) {
    let output = run_chaos(url, arguments);
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
    for text in ["worker kills", "worker freezes"].iter().chain(expected_texts) {
        assert!(report.contains(text), "the report has no {text:?}:\n{report}");
    }
}

macro_rules! define_short_run_tests {
    ($($feature:literal $test:ident: $($fault:literal),*;)*) => {
        $(#[cfg(feature = $feature)]
        #[test]
        fn $test() {
            assert_run_passes(concat!($feature, "://"), &[], &[$($fault),*]);
        })*
    };
}

define_short_run_tests! {
    "sqlite" sqlite_keeps_contract_under_faults: ;
    "postgres" postgres_keeps_contract_under_faults: "server kills", "lost replies";
    "mysql" mysql_keeps_contract_under_faults: "server kills", "lost replies";
    "redis" redis_keeps_contract_under_faults: "server kills", "lost replies";
    "kafka" kafka_keeps_contract_under_faults: "server kills", "lost replies";
    "rocketmq" rocketmq_keeps_contract_under_faults: "server kills", "lost replies";
}

#[cfg(feature = "redis")]
#[test]
fn sentinel_keeps_contract_through_failovers() {
    let [first, second] = ["master-and-sentinel-frozen", "master-partitioned"];
    let arguments = ["--replicated", "--fault", first, "--fault", second];
    assert_run_passes("redis://", &arguments, &[first, second, "idle writer", "far ahead"]);
}

#[cfg(feature = "kafka")]
#[test]
fn kafka_keeps_contract_when_broker_is_partitioned_from_controller() {
    let fault = expiry_testkit::topology::kafka::KafkaCluster::PARTITION_FROM_CONTROLLER;
    assert_run_passes("kafka://", &["--replicated", "--fault", fault], &[fault, "idle writer", "far ahead"]);
}

#[test]
fn replicated_run_rejects_url_with_host_and_scheme_without_deployment() {
    for (url, expected) in [("redis://127.0.0.1:1", "remove the URL's host"), ("sqlite://", "no replicated deployment")]
    {
        let output = run_chaos(url, &["--replicated"]);
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
}

#[test]
fn run_rejects_in_process_backend() {
    let output = run_chaos("wheel://", &[]);
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("several processes can share"));
}
