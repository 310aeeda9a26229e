//! Finds cycles in the dependencies between sibling modules.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::path::PathBuf;

use crate::module_tree::{ModuleId, ModuleTree};

/// For each module, the siblings that it depends on.
type Graph = BTreeMap<ModuleId, BTreeMap<ModuleId, Edge>>;

/// Each edge ends at the module where the next one starts.
pub struct Cycle(pub Vec<Edge>);

/// The first path by which one module, or a descendant of it, names an item inside a sibling.
#[derive(Clone)]
pub struct Edge {
    pub from: String,
    pub to: String,
    pub file: PathBuf,
    pub path: String,
}

impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|edge| write!(f, "{} -> ", edge.from))?;
        writeln!(f, "{}", self.0[0].from)?;
        self.0.iter().try_for_each(|Edge { from, to, file, path }| {
            writeln!(f, "    {from} -> {to}: {} names {path}", file.display())
        })
    }
}

/// Returns the shortest cycle through each module that is on one, without duplicates.
pub fn find_cycles(tree: &ModuleTree) -> Vec<Cycle> {
    let graph = build_graph(tree);
    let cycles: BTreeSet<_> = graph.keys().filter_map(|&start| find_shortest_cycle(&graph, start)).collect();
    let list_edges = |modules: Vec<ModuleId>| {
        let pairs = modules.iter().zip(modules.iter().cycle().skip(1));
        Cycle(pairs.map(|(from, to)| graph[from][to].clone()).collect())
    };
    cycles.into_iter().map(list_edges).collect()
}

fn build_graph(tree: &ModuleTree) -> Graph {
    let mut graph = Graph::new();
    for (id, module) in tree.modules.iter().enumerate() {
        for reference in &module.references {
            for target in tree.find_defining_modules(id, reference) {
                // The ancestors first differ at two siblings, unless one module contains the other.
                let mut pairs = tree.list_ancestors(id).into_iter().zip(tree.list_ancestors(target));
                let Some((from, to)) = pairs.find(|(from, to)| from != to) else { continue };
                graph.entry(from).or_default().entry(to).or_insert_with(|| Edge {
                    from: tree.modules[from].name.clone(),
                    to: tree.modules[to].name.clone(),
                    file: module.file.clone(),
                    path: reference.segments.join("::"),
                });
            }
        }
    }
    graph
}

/// Searches breadth-first. The result begins with its smallest id, so that equal cycles compare equal.
fn find_shortest_cycle(graph: &Graph, start: ModuleId) -> Option<Vec<ModuleId>> {
    let (mut queue, mut visited) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(mut modules) = queue.pop_front() {
        for &next in graph.get(modules.last()?).into_iter().flat_map(BTreeMap::keys) {
            if next == start {
                let smallest_index = (0..modules.len()).min_by_key(|&index| modules[index])?;
                modules.rotate_left(smallest_index);
                return Some(modules);
            }
            if visited.insert(next) {
                queue.push_back([&modules[..], &[next]].concat());
            }
        }
    }
    None
}
