//! Runs the checker on small generated crates.

use std::fs;

use crate::cycles::find_cycles;
use crate::parser::parse_crate;

/// Writes `files`, the first of which is the crate root, and returns the text of each cycle.
fn check_files(files: &[(&str, &str)]) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let file = directory.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    let cycles = find_cycles(&parse_crate(&directory.path().join(files[0].0)));
    cycles.iter().map(|cycle| cycle.to_string().replace(&format!("{}/", directory.path().display()), "")).collect()
}

/// Whether a crate in which `b` depends on `a` has a cycle, given extra code in its root and in `a`.
fn has_cycle(root_code: &str, a_code: &str) -> bool {
    let b_code = "use crate::a::A; pub struct B; pub fn run() {} pub mod inner { pub struct Inner; }
                  macro_rules! emit { () => {} } pub(crate) use emit;";
    let (root, a) = (format!("mod a; mod b; {root_code}"), format!("pub struct A; {a_code}"));
    !check_files(&[("lib.rs", &root), ("a.rs", &a), ("b.rs", b_code)]).is_empty()
}

#[test]
fn reference_to_dependent_sibling_is_cycle() {
    for (root_code, a_code) in [
        ("", "use crate::b::B;"),
        ("", "use super::b::{self as renamed};"),
        ("", "use crate::b::*;"),
        ("", "fn f() { use crate::b::run; }"),
        ("", "fn f() { crate::b::run() }"),
        ("", "fn f(_: Vec<super::b::inner::Inner>) {}"),
        ("", "mod child { use super::super::b::B; }"),
        ("", "fn f() { assert!(matches!(0..crate::b::B::MAX, _)); }"),
        ("", "macro_rules! m { () => { use $crate::{b::B}; } }"),
        ("", "fn f() { crate::b::emit!(); }"),
        ("", "#[arg(value_parser = crate::b::run)] struct S;"),
        ("", "#[cfg(not(test))] use crate::b::B;"),
        ("", "#[cfg(any(test, unix))] use crate::b::B;"),
        ("", "fn f() { #[cfg(test)] let x = 1; crate::b::run(); }"),
        ("pub use b::B;", "use crate::B;"),
        ("use b::B as Renamed;", "fn f() { super::Renamed::new(); }"),
        ("pub use b::*;", "use crate::B;"),
        ("pub use b::B;", "use super::*; fn f(_: B) {}"),
        ("mod c { pub use crate::b::inner::*; } pub use c::*;", "use crate::Inner;"),
    ] {
        assert!(has_cycle(root_code, a_code), "no cycle found with root {root_code:?} and a {a_code:?}");
    }
}

#[test]
fn test_code_comments_and_unrelated_names_are_not_cycle() {
    for (root_code, a_code) in [
        ("", ""),
        ("pub struct Shared(b::B);", "use crate::Shared;"),
        ("", "/// See [`crate::b::B`].\nfn f() { let _ = \"crate::b::B\"; }"),
        ("", "#[cfg(test)] use crate::b::B;"),
        ("", "#[cfg(all(unix, test))] mod tests { use crate::b::B; }"),
        ("", "#[cfg(test)] mod file_that_is_not_read;"),
        ("", "impl A { #[cfg(test)] fn f() { crate::b::run() } }"),
        ("", "fn f() { #[cfg(test)] crate::b::run(); }"),
        ("", "use b::B; fn f(_: ::b::B) {}"),
        ("pub use b::B;", "use super::*;"),
        ("pub use b::B;", "use super::*; use other::B; fn f(_: B) {}"),
        ("pub use b::*; pub struct B;", "use crate::B;"),
        ("pub use b::run;", "use super::*; fn f(run: u8, b: u8) { run; b; dbg!(x.run); }"),
        ("pub use a::*;", "pub use super::*; fn f(_: Option<u8>) {}"),
        ("mod c { use crate::b::B; } fn f() { use b::B; }", "use super::*; fn f(_: B) {}"),
    ] {
        assert!(!has_cycle(root_code, a_code), "cycle found with root {root_code:?} and a {a_code:?}");
    }
}

#[test]
fn nested_cycle_is_reported_once_with_file_and_path_of_each_edge() {
    let cycles = check_files(&[
        ("main.rs", "mod outer; pub use outer::c::C;"),
        ("outer.rs", "mod a; mod b; #[path = \"elsewhere/file.rs\"] pub mod c; mod d { use super::a::A; }"),
        ("outer/a/mod.rs", "mod child; pub struct A;"),
        ("outer/a/child.rs", "use crate::outer::b::B;"),
        ("outer/b.rs", "pub struct B(crate::C);"),
        ("elsewhere/file.rs", "pub struct C(super::a::A);"),
    ]);
    let expected = "a -> b -> c -> a
    a -> b: outer/a/child.rs names crate::outer::b::B
    b -> c: outer/b.rs names crate::C
    c -> a: elsewhere/file.rs names super::a::A
";
    assert_eq!(cycles, [expected]);
}

#[test]
fn diamond_is_not_cycle() {
    let root = "mod a { use crate::{b::B, c::C}; } mod b { pub struct B(crate::d::D); }
                mod c { pub struct C(crate::d::D); } mod d { pub struct D; }";
    assert!(check_files(&[("lib.rs", root)]).is_empty());
}
