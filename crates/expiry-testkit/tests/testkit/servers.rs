use std::net::TcpStream;

use expiry_testkit::{Kind, Server};

fn run_tool(server: &Server, tool: &str, args: &[&str]) -> String {
    let output = server.build_tool_command(tool).args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

#[test]
fn restart_after_kill_keeps_port_and_data() {
    let mut server = Server::start(Kind::Postgres).unwrap();
    let url = server.url();
    run_tool(&server, "psql", &[&url, "-c", "CREATE TABLE kept AS SELECT 42"]);
    server.kill();
    assert!(TcpStream::connect(server.address()).is_err());
    server.restart().unwrap();
    assert_eq!(run_tool(&server, "psql", &[&url, "-Atc", "TABLE kept"]), "42");
}

#[test]
fn drop_of_paused_server_removes_process_and_directory() {
    let mut server = Server::start(Kind::Redis).unwrap();
    let (address, dir) = (server.address(), server.directory().to_owned());
    server.pause();
    drop(server);
    assert!(TcpStream::connect(address).is_err());
    assert!(!dir.exists());
}

#[test]
fn start_error_contains_server_log() {
    let error = Server::builder(Kind::Redis).set("no-such-setting", 1).start().unwrap_err();
    assert!(error.to_string().contains("no-such-setting"), "{error}");
}

#[cfg(feature = "tls")]
#[test]
fn client_verifies_generated_certificate() {
    let certificates = expiry_testkit::Certificates::generate().unwrap();
    let server = certificates.configure_server_tls(Server::builder(Kind::Postgres)).start().unwrap();
    let url = format!("{}?sslmode=verify-full&sslrootcert={}", server.url(), certificates.ca_path().display());
    assert_eq!(run_tool(&server, "psql", &[&url, "-Atc", "SELECT bool_or(ssl) FROM pg_stat_ssl"]), "t");
}

#[cfg(feature = "tls")]
#[test]
#[ignore = "installs and starts every kind of server twice, which takes minutes"]
fn every_kind_restarts_with_tls() {
    use Kind::*;
    let certificates = expiry_testkit::Certificates::generate().unwrap();
    for kind in [Postgres, MySql, Redis, Redis6, Valkey, RedisSentinel, Kafka, RocketMq] {
        let mut server = certificates.configure_server_tls(Server::builder(kind)).start().unwrap();
        server.restart().unwrap();
        TcpStream::connect(server.address()).unwrap();
    }
}
