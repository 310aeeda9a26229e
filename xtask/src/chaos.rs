//! `cargo xtask chaos`: build the chaos driver for one backend, then run it.

use std::process::Command;

use anyhow::Result;

use crate::bench::{build_program, select_features};
use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// With no host, as in `postgres://`, the run starts a server of its own and kills that too
    url: String,
    /// `--seed S`, `--for DURATION`, `--rate N`, `--replicated`, `--fault NAME`, `--drill killed-worker`, `--drill outage`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let driver = build_program("chaos", &select_features(&args.url)?)?;
    shell::run(Command::new(driver).arg(&args.url).args(&args.options))
}
