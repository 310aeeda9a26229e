use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::{ServerConfig, ServerDefinition, Settings};
use crate::servers::install::Package;

const PACKAGE: Package = Package::Maven {
    name: "rocketmq",
    files: &[
        ("pom.xml", include_str!("../java/rocketmq-pom.xml")),
        ("NoReplication.java", include_str!("../java/NoReplication.java")),
        ("classes/META-INF/service/org.apache.rocketmq.store.ha.HAService", "NoReplication\n"),
    ],
};
const SETTINGS_FILE: &str = "server.properties";

pub struct NameServer;

impl ServerDefinition for NameServer {
    fn package(&self) -> Package {
        PACKAGE
    }

    fn settings(&self) -> Settings {
        &[("bindAddress", "127.0.0.1"), ("listenPort", "{port}")]
    }

    fn prepare_directory(&self, config: &ServerConfig) -> Result<()> {
        config.write_settings(SETTINGS_FILE, '=')
    }

    fn build_command(&self, config: &ServerConfig) -> Command {
        let mut command =
            build_java_command(config, "org.apache.rocketmq.namesrv.NamesrvStartup", "-Xmx128m", &config.address());
        command.args(["-c", SETTINGS_FILE]);
        command
    }

    fn build_tool_command(&self, config: &ServerConfig, program: &str) -> Command {
        build_java_command(config, program, "-Xmx256m", &config.address())
    }

    fn is_ready(&self, _: &ServerConfig, log: &str) -> bool {
        log.contains("boot success")
    }

    fn url(&self, config: &ServerConfig) -> String {
        format!("rocketmq://{}", config.address())
    }
}

pub struct Broker;

impl ServerDefinition for Broker {
    fn package(&self) -> Package {
        PACKAGE
    }

    fn settings(&self) -> Settings {
        &[
            ("brokerName", "broker-{port}"),
            ("bindAddress", "127.0.0.1"),
            ("brokerIP1", "127.0.0.1"),
            ("brokerIP2", "127.0.0.1"),
            ("listenPort", "{port}"),
            ("haListenPort", "{port+1}"),
            ("storePathRootDir", "{dir}/store"),
            ("timerEnableRetryUntilSuccess", "true"),
            ("cleanFileForciblyEnable", "false"),
            // Pop state in RocksDB. In the timer wheel, a burst separates acknowledgements from their checkpoints.
            ("popConsumerKVServiceInit", "true"),
            ("popConsumerKVServiceEnable", "true"),
            // The defaults map gigabytes at start.
            ("mappedFileSizeCommitLog", "67108864"),
            ("mappedFileSizeTimerLog", "10485760"),
            ("mappedFileSizeConsumeQueue", "600000"),
            ("maxHashSlotNum", "10000"),
            ("maxIndexNum", "40000"),
        ]
    }

    fn prepare_directory(&self, config: &ServerConfig) -> Result<()> {
        config.write_settings(SETTINGS_FILE, '=')
    }

    fn build_command(&self, config: &ServerConfig) -> Command {
        let mut command =
            build_java_command(config, "org.apache.rocketmq.broker.BrokerStartup", "-Xmx1g", get_name_servers(config));
        command.args(["-c", SETTINGS_FILE]);
        command
    }

    fn build_tool_command(&self, config: &ServerConfig, program: &str) -> Command {
        build_java_command(config, program, "-Xmx256m", get_name_servers(config))
    }

    /// The broker announces success up to 10 s before a name server knows it.
    fn is_ready(&self, config: &ServerConfig, log: &str) -> bool {
        let cluster = config.get("brokerClusterName").unwrap_or("DefaultCluster");
        let lists_broker = |name_server| is_rocketmq_broker_registered(name_server, cluster, &config.address());
        log.contains("boot success") && get_name_servers(config).split(';').any(lists_broker)
    }

    fn url(&self, config: &ServerConfig) -> String {
        format!("rocketmq://{}", get_name_servers(config).replace(';', ","))
    }
}

fn get_name_servers(config: &ServerConfig) -> &str {
    config.get("namesrvAddr").expect("the builder gives every broker a name server")
}

fn build_java_command(config: &ServerConfig, main_class: &str, heap: &str, name_servers: &str) -> Command {
    // Logs go under `user.home`.
    let mut options = vec![heap, "-Duser.home={dir}", "-Djava.net.preferIPv4Stack=true"];
    if config.tls {
        options.extend([
            "-Dtls.test.mode.enable=false",
            "-Dtls.server.certPath={dir}/cert.pem",
            "-Dtls.server.keyPath={dir}/key.pem",
        ]);
    }
    let mut command = config.build_command(main_class, &options);
    // A process that is given no name server looks for one on the internet.
    command.env("ROCKETMQ_HOME", &config.dir).env("NAMESRV_ADDR", name_servers);
    command
}

/// Whether the name server at `name_server` responds, and lists the broker at `broker` as a member of `cluster`.
pub fn is_rocketmq_broker_registered(name_server: &str, cluster: &str, broker: &str) -> bool {
    fetch_route(name_server, cluster).is_ok_and(|route| route.contains(broker))
}

/// Requests the brokers of `topic` from a name server, and returns the response as text.
fn fetch_route(name_server: &str, topic: &str) -> io::Result<String> {
    let header = format!(r#"{{"code":105,"language":"JAVA","opaque":1,"flag":0,"extFields":{{"topic":"{topic}"}}}}"#);
    let length = header.len() as u32;
    let mut stream = TcpStream::connect(name_server)?;
    stream.set_read_timeout(Some(Duration::from_secs(2)))?;
    stream.write_all(&[&(length + 4).to_be_bytes(), &length.to_be_bytes(), header.as_bytes()].concat())?;
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut response = Vec::new();
    stream.take(u32::from_be_bytes(length).into()).read_to_end(&mut response)?;
    Ok(String::from_utf8_lossy(&response).into_owned())
}
