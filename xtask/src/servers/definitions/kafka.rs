use std::process::Command;

use anyhow::Result;

use super::{ServerConfig, ServerDefinition, Settings};
use crate::servers::install::{Package, run_setup_command};

const CLUSTER_ID: &str = "ZXhwaXJ5LXRlc3Qta2Fma2";

pub struct Kafka;

impl ServerDefinition for Kafka {
    fn package(&self) -> Package {
        let files = &[
            ("pom.xml", include_str!("../java/kafka-pom.xml")),
            ("MinSegmentBytesPolicy.java", include_str!("../java/MinSegmentBytesPolicy.java")),
            ("classes/log4j2.properties", include_str!("../java/kafka-log4j2.properties")),
        ];
        Package::Maven { name: "kafka", files }
    }

    fn settings(&self) -> Settings {
        &[
            ("process.roles", "broker,controller"),
            ("node.id", "1"),
            ("listeners", "CLIENT://127.0.0.1:{port},INTERNAL://127.0.0.1:{port+1},CONTROLLER://127.0.0.1:{port+2}"),
            ("listener.security.protocol.map", "CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT"),
            ("inter.broker.listener.name", "INTERNAL"),
            ("controller.listener.names", "CONTROLLER"),
            ("controller.quorum.bootstrap.servers", "127.0.0.1:{port+2}"),
            ("log.dirs", "{dir}/data"),
            ("group.initial.rebalance.delay.ms", "0"),
            ("offsets.topic.replication.factor", "1"),
            ("offsets.topic.num.partitions", "4"),
            ("transaction.state.log.replication.factor", "1"),
            ("transaction.state.log.min.isr", "1"),
            ("transaction.state.log.num.partitions", "4"),
            ("share.coordinator.state.topic.replication.factor", "1"),
            ("share.coordinator.state.topic.min.isr", "1"),
        ]
    }

    fn tls_settings(&self) -> Settings {
        &[
            ("listener.security.protocol.map", "CLIENT:SSL,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT"),
            ("ssl.keystore.type", "PEM"),
            ("ssl.keystore.location", "{dir}/key-and-cert.pem"),
        ]
    }

    fn prepare_directory(&self, config: &ServerConfig) -> Result<()> {
        config.write_settings("server.properties", '=')?;
        let format = ["format", "-t", CLUSTER_ID, "-c", "server.properties"];
        let quorum_option = (config.get("process.roles") != Some("broker")).then_some("--standalone");
        run_setup_command(
            config
                .build_command("kafka.tools.StorageTool", &["-XX:TieredStopAtLevel=1"])
                .args(format)
                .args(quorum_option),
        )
    }

    fn build_command(&self, config: &ServerConfig) -> Command {
        let mut command = config.build_command("kafka.Kafka", &["-Xmx1g", "-Djava.net.preferIPv4Stack=true"]);
        command.arg("server.properties");
        command
    }

    fn is_ready(&self, _: &ServerConfig, log: &str) -> bool {
        log.contains("Kafka Server started")
    }

    fn url(&self, config: &ServerConfig) -> String {
        format!("kafka://{}", config.address())
    }
}
