//! The `expiry` command of the last release, for upgrade tests.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::install::{create_cache_subdirectory, run_setup_command};
use crate::shell::{build_cargo_command, workspace_root};

const RELEASED_COMMIT: &str = "cdf178e24d595b6dcb83504be4ea82023f1efb63";
const BINARY_VARIABLE: &str = "EXPIRY_RELEASED_BINARY";

/// Returns the path of the last release's `expiry` command, with the `kafka` and `rocketmq` features.
///
/// That is `$EXPIRY_RELEASED_BINARY` if it is set. Otherwise the first call builds the command into
/// [`cache_dir`](crate::cache_dir), which takes minutes, and calls from other threads and processes wait for it.
///
/// # Errors
/// The variable names no file, the repository lacks the released commit, or the build failed.
pub fn install_released_binary() -> Result<PathBuf> {
    if let Some(path) = std::env::var_os(BINARY_VARIABLE).filter(|path| !path.is_empty()) {
        return fs::canonicalize(&path).with_context(|| format!("cannot find {BINARY_VARIABLE}={}", path.display()));
    }
    let binary_path = create_cache_subdirectory("installs")?.join(format!("expiry-{}-brokers", &RELEASED_COMMIT[..7]));
    let lock = File::create(binary_path.with_extension("lock"))?;
    lock.lock()?;
    if !binary_path.exists() {
        eprintln!("building {}", binary_path.display());
        build_binary(&binary_path)?;
    }
    Ok(binary_path)
}

fn build_binary(binary_path: &Path) -> Result<()> {
    // The name is fixed, so that a build that was interrupted continues instead of leaving its files behind.
    let build_directory = binary_path.with_extension("build");
    fs::create_dir_all(&build_directory)?;
    let archive_path = build_directory.join("source.tar");
    let mut archive = Command::new("git");
    archive.current_dir(workspace_root()).args(["archive", "--output"]).arg(&archive_path).arg(RELEASED_COMMIT);
    run_setup_command(&mut archive).with_context(|| {
        format!(
            "cannot read commit {RELEASED_COMMIT}; in a shallow clone run `git fetch --unshallow`, \
             or set {BINARY_VARIABLE} to that commit's `expiry` command"
        )
    })?;
    run_setup_command(Command::new("tar").current_dir(&build_directory).arg("-xf").arg(&archive_path))?;

    let mut build = build_cargo_command();
    build.current_dir(&build_directory).args(["build", "--locked", "--package=expiry-cli", "--target-dir=target"]);
    build.arg("--features=kafka,rocketmq");
    // The caller's flags may deny warnings that a newer compiler finds in the released source.
    build.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0").env_remove("RUSTFLAGS");
    run_setup_command(&mut build)?;
    fs::rename(build_directory.join("target/debug/expiry"), binary_path)?;
    Ok(fs::remove_dir_all(build_directory)?)
}
