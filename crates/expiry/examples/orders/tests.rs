//! Runs the example in a process of its own.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

#[test]
fn restart_after_kill_closes_remaining_orders() {
    const IS_CHILD: &str = "EXPIRY_TEST_RUN_EXAMPLE";
    if std::env::var_os(IS_CHILD).is_some() {
        return super::main().unwrap();
    }
    let directory = tempfile::tempdir().unwrap();
    let mut example = Command::new(std::env::current_exe().unwrap());
    example
        .arg("--nocapture")
        .env(IS_CHILD, "1")
        .env_remove("EXPIRY_URL")
        .current_dir(&directory)
        .stdout(Stdio::piped());

    let mut first = example.spawn().unwrap();
    let mut lines = BufReader::new(first.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("extended by")));
    first.kill().unwrap();
    first.wait().unwrap();

    let second = String::from_utf8(example.output().unwrap().stdout).unwrap();
    assert!(second.contains("resuming with") && second.contains("1 paid and 4 closed; 999 teapots"), "{second}");
}
