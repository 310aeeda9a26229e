//! `cargo xtask bench` and `cargo xtask report`: build a program of `benches/`, then run it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::shell::{self, build_cargo_command};

const BUILD_ONLY: &str = "--build-only";
const SERVER_FEATURES: [&str; 6] = ["sqlite", "postgres", "mysql", "redis", "kafka", "rocketmq"];

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// Passed to the program; `--help` lists them. With `--build-only`, prints the program's path and does not run it.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<String>,
}

impl Args {
    fn build_and_run(&self, program: &str, features: &[&str]) -> Result<()> {
        let path = build_program(program, features)?;
        if self.args.iter().any(|arg| arg == BUILD_ONLY) {
            println!("{}", path.display());
            return Ok(());
        }
        shell::run(Command::new(path).args(&self.args))
    }
}

pub fn run_workloads(args: &Args) -> Result<()> {
    let url = args.args.iter().find(|arg| arg.contains(':'));
    args.build_and_run("workloads", &url.map_or(Ok(Vec::new()), |url| select_features(url))?)
}

pub fn run_report(args: &Args) -> Result<()> {
    args.build_and_run("report", &[&SERVER_FEATURES[..], &["report", "tls"]].concat())
}

/// The features that `url` needs, so that no other client library is compiled.
pub fn select_features(url: &str) -> Result<Vec<&'static str>> {
    let (scheme, rest) = url.split_once(':').context("expected a URL such as wheel:// or redis://127.0.0.1:6379")?;
    let backend = match scheme {
        "wheel" | "delay-queue" => return Ok(Vec::new()),
        "mariadb" => "mysql",
        _ => match SERVER_FEATURES.into_iter().find(|feature| scheme.starts_with(feature)) {
            Some(feature) => feature,
            None => bail!("unknown backend {scheme:?}; expected wheel, delay-queue, {}", SERVER_FEATURES.join(", ")),
        },
    };
    let options = rest.split_once('?').map_or("", |(_, options)| options).to_lowercase();
    let needs_tls = scheme.starts_with("rediss") || ["ssl", "tls"].iter().any(|word| options.contains(word));
    // Kafka always: a second feature set would compile librdkafka a second time.
    Ok(if needs_tls || backend == "kafka" { vec![backend, "tls"] } else { vec![backend] })
}

/// Builds `program` for release, and returns a copy that a build with other features will not overwrite.
pub fn build_program(program: &str, features: &[&str]) -> Result<PathBuf> {
    let xtask = std::env::current_exe()?;
    let copies = xtask.ancestors().nth(2).context("xtask is not in a target directory")?.join("bench");
    fs::create_dir_all(&copies)?;
    // Cargo's own lock ends before the copy is made.
    let lock = File::create(copies.join(".lock"))?;
    lock.lock()?;

    let output = build_cargo_command()
        .args(["build", "--release", "--package", "expiry-benches", "--bin", program])
        .args(["--features", &features.join(","), "--message-format", "json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let built = messages.flatten().find_map(|message| message["executable"].as_str().map(PathBuf::from));

    let copy = copies.join([&[program], features].concat().join("-"));
    // Replaced by a rename, because the old copy may be running.
    let partial = copies.join(".partial");
    fs::copy(built.context("cargo built no program")?, &partial)?;
    fs::rename(partial, &copy)?;
    Ok(copy)
}
