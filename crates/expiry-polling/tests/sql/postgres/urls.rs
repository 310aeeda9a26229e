//! Opens the same URLs with expiry and with `psql`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use expiry_testkit::{Certificates, Kind, Server};

use super::{connect_pool, execute_sql};
use crate::support::{connect, wait_until};

const URL_VARIABLE: &str = "EXPIRY_TEST_CHILD_URL";
const OPENED: &str = "queue opened";

/// A child process, because sqlx and rustls read the environment too.
#[tokio::test]
#[ignore = "started by `check_cases`"]
async fn child_process_prints_connect_result() {
    match connect(&std::env::var(URL_VARIABLE).unwrap()).await {
        Ok(_) => println!("{OPENED}"),
        Err(error) => println!("{error}"),
    }
}

/// Each case is `[VARIABLE=value ]URL`, expiry's expected output, and whether `psql` connects.
fn check_cases(server: &Server, cases: &[(String, &str, bool)]) {
    let mut mismatches = Vec::new();
    for (case, expected_output, expected_psql_success) in cases {
        let (variables, url) = case.rsplit_once(' ').unwrap_or(("", case));
        let run_client = |command: &mut Command| {
            let variables = variables.split(' ').filter_map(|variable| variable.split_once('='));
            command.env("HOME", server.directory()).env(URL_VARIABLE, url).envs(variables).output().unwrap()
        };
        let psql = run_client(server.build_tool_command("psql").args(["-Xwc", "SELECT 1", url]));
        let arguments = ["postgres::urls::child_process_prints_connect_result", "--exact", "--ignored", "--nocapture"];
        let output = run_client(Command::new(std::env::current_exe().unwrap()).args(arguments)).stdout;
        let output = String::from_utf8_lossy(&output);
        if !output.contains(expected_output) || psql.status.success() != *expected_psql_success {
            mismatches.push(format!("{case}: expected {expected_output:?}, got {output:?}; psql: {psql:?}"));
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[tokio::test]
async fn tls_options_verify_named_ca_like_psql() {
    let (trusted, untrusted) = (Certificates::generate().unwrap(), Certificates::generate().unwrap());
    let rules = "hostnossl all tls_only all reject\nhostssl all plain_only all reject\nhost all all all trust\n";
    let builder = Server::builder(Kind::Postgres).file("hba.conf", rules).set("hba_file", "{dir}/hba.conf");
    let server = trusted.configure_server_tls(builder).start().unwrap();
    let (url, address, admin) = (server.url(), server.address(), connect_pool(&server.url()).await);
    execute_sql(&admin, "CREATE USER tls_only SUPERUSER; CREATE USER plain_only SUPERUSER".to_owned()).await;
    let (ca, untrusted_ca) = (trusted.ca_path().display().to_string(), untrusted.ca_path().display().to_string());
    let other_name = "host=other.invalid&hostaddr=127.0.0.1";
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join(".postgresql")).unwrap();
    fs::write(home.path().join(".postgresql/root.crt"), &untrusted.ca).unwrap();
    let cases = [
        (format!("{url}?sslmode=require"), OPENED, true),
        (format!("{url}?sslmode=require&sslrootcert={ca}"), OPENED, true),
        (format!("{url}?sslmode=require&sslrootcert={untrusted_ca}"), "invalid peer certificate", false),
        (format!("PGSSLROOTCERT={untrusted_ca} {url}?sslmode=require"), "invalid peer certificate", false),
        (format!("PGSSLMODE=require {url}?sslrootcert={untrusted_ca}"), "invalid peer certificate", false),
        (format!("HOME={} {url}?sslmode=require", home.path().display()), "invalid peer certificate", false),
        (format!("PGSSLMODE=verify_full {url}"), "PGSSLMODE", false),
        (format!("PGCHANNELBINDING=require {url}"), "channel binding", false),
        (format!("{url}?sslmode=verify-ca&sslrootcert={ca}&{other_name}"), OPENED, true),
        (format!("{url}?sslmode=verify-full&sslrootcert={ca}&{other_name}"), "not valid for name", false),
        (format!("SSL_CERT_FILE={ca} {url}?sslrootcert=system"), OPENED, true),
        (format!("SSL_CERT_FILE={ca} PGSSLROOTCERT=system {url}?{other_name}"), "not valid for name", false),
        (format!("SSL_CERT_FILE={untrusted_ca} {url}?sslrootcert=system"), "invalid peer certificate", false),
        (format!("postgres://tls_only@{address}/postgres?sslmode=allow"), OPENED, true),
        (format!("postgres://plain_only@{address}/postgres"), OPENED, true),
        (format!("postgres://plain_only@{address}/postgres?sslmode=require"), "pg_hba.conf", false),
        // The documented differences from `psql`.
        (format!("{url}?sslrootcert={untrusted_ca}"), "invalid peer certificate", true),
        (format!("{url}?sslmode=require&sslrootcert={ca}.missing"), "cannot be read", true),
        (format!("SSL_CERT_FILE={ca} {url}?sslmode=verify-full&sslrootcert={untrusted_ca}"), OPENED, false),
    ];
    check_cases(&server, &cases);

    let mut openssl = server.build_tool_command("openssl");
    openssl
        .current_dir(server.directory())
        .args(["req", "-x509", "-key", "key.pem", "-out", "cert.pem", "-subj", "/CN=db"]);
    assert!(openssl.args(["-config", "/dev/null", "-addext", "basicConstraints=CA:TRUE"]).status().unwrap().success());
    execute_sql(&admin, "SELECT pg_reload_conf()".to_owned()).await;
    let url = format!("{url}?sslmode=require&sslrootcert={}/cert.pem", server.directory().display());
    let is_explained = async || connect(&url).await.is_err_and(|error| error.to_string().contains("CA:FALSE"));
    wait_until("the error gives the fix for a self-signed CA certificate", is_explained).await;
}

#[test]
fn uri_forms_open_queue_like_psql() {
    let server = Server::builder(Kind::Postgres).set("unix_socket_directories", "{dir}").start().unwrap();
    let (url, port, directory) = (server.url(), server.port(), server.directory().display().to_string());
    let (login, encoded_directory) = ("postgres://postgres:local-test", directory.replace('/', "%2F"));
    let certificates = Certificates::generate().unwrap();
    let ca = certificates.ca_path().display().to_string();
    let passfile = format!("{directory}/passfile");
    fs::write(&passfile, format!("*:1:*:*:other\n127.0.0.1:{port}:*:postgres:local-test\n")).unwrap();
    fs::set_permissions(&passfile, fs::Permissions::from_mode(0o600)).unwrap();
    let services = "[other]\nuser=other\n\n[shop]\n# comment\nuser=postgres\npassword=local-test\n";
    fs::write(server.directory().join(".pg_service.conf"), services).unwrap();
    let cases = [
        (format!("{login}@/postgres?host={directory}&port={port}"), OPENED, true),
        (format!("{login}@:{port}?host={directory}"), OPENED, true),
        (format!("{login}@{encoded_directory}:{port}/postgres?sslmode=require"), OPENED, true),
        (format!("{login}@/postgres?hostaddr=127.0.0.1&port={port}"), OPENED, true),
        (format!("PGHOST={directory}/missing,127.0.0.1 PGPORT={port} {login}@/postgres"), OPENED, true),
        (format!("postgres://postgres@127.0.0.1:{port}?passfile={passfile}"), OPENED, true),
        (
            format!("PGPASSFILE={passfile} postgres://postgres@{encoded_directory}%2Fx,127.0.0.1?port={port}"),
            OPENED,
            true,
        ),
        (format!("postgres://127.0.0.1:{port}?service=shop"), OPENED, true),
        (format!("{url}?connect_timeout=30&target_session_attrs=read-write&keepalives_idle=30"), OPENED, true),
        (format!("{url}?channel_binding=prefer&gssencmode=disable&client_encoding=LATIN1"), OPENED, true),
        (format!("{url}?sslrootcert={ca}"), OPENED, true),
        (format!("{url}?sslrootcert={ca}&sslmode=require"), "does not support TLS", false),
        (format!("{url}?ssl=true"), "does not support TLS", false),
        (format!("{url}?channel_binding=require"), "channel binding", false),
        (format!("{url}?conect_timeout=5"), "\"conect_timeout\" in the postgres URL is unknown", false),
    ];
    check_cases(&server, &cases);
}
