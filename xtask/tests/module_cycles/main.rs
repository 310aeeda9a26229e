//! Checks that no target of the workspace has an import cycle between modules. `docs/development.md` states the rule.

mod checker_tests;
mod cycles;
mod module_tree;
mod parser;

use std::path::Path;

use serde_json::Value;
use xtask::shell::{build_cargo_command, workspace_root};

#[test]
fn workspace_has_no_module_cycles() {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    let output = build_cargo_command().args(arguments).output().unwrap();
    assert!(output.status.success(), "cargo metadata failed: {}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    let targets = packages.iter().flat_map(|package| package["targets"].as_array().unwrap());
    let root_files: Vec<_> = targets.map(|target| Path::new(target["src_path"].as_str().unwrap())).collect();
    assert!(root_files.iter().any(|file| file.ends_with(file!())), "this test is not among {root_files:?}");

    let cycles = root_files.into_iter().flat_map(|file| cycles::find_cycles(&parser::parse_crate(file)));
    let report = cycles.map(|cycle| format!("\n{cycle}")).collect::<String>();
    let report = report.replace(&format!("{}/", workspace_root().display()), "");
    assert!(
        report.is_empty(),
        "modules import each other; move the shared items into a module of their own:\n{report}"
    );
}
