//! The modules of one crate, and the resolution of a path to the module that defines its item.

use std::iter::successors;
use std::path::PathBuf;

/// An index into [`ModuleTree::modules`].
pub type ModuleId = usize;

pub const CRATE_ROOT: ModuleId = 0;

#[derive(Default)]
pub struct ModuleTree {
    pub modules: Vec<Module>,
}

#[derive(Default)]
pub struct Module {
    pub name: String,
    pub parent: Option<ModuleId>,
    pub file: PathBuf,
    pub bindings: Vec<Binding>,
    pub references: Vec<Reference>,
}

/// An item or import of a module.
pub struct Binding {
    /// `None` for a glob import.
    pub name: Option<String>,
    pub scope: Scope,
    pub source: Source,
}

/// Where a binding is visible.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Declared in a block, and treated as visible in the whole module but not in its descendants.
    Block,
    Private,
    /// Any form of `pub`.
    Public,
}

pub enum Source {
    Defined(Definition),
    Imported(Vec<String>),
}

#[derive(Clone, Copy)]
pub enum Definition {
    Module(ModuleId),
    /// A type or trait in this module, which further path segments can follow.
    Type(ModuleId),
    /// A function, constant, static or macro in this module.
    Value(ModuleId),
}

/// A path in a module's code.
pub struct Reference {
    pub segments: Vec<String>,
    /// Only the path of a `use` can end in a module.
    pub is_import: bool,
}

/// The lookups in progress. Glob imports can be circular, so a lookup that is already listed finds nothing.
type LookupStack<'a> = Vec<(ModuleId, &'a str)>;

impl ModuleTree {
    /// Returns `module` and its ancestors, starting with the crate root.
    pub fn list_ancestors(&self, module: ModuleId) -> Vec<ModuleId> {
        let mut ancestors: Vec<_> = successors(Some(module), |&id| self.modules[id].parent).collect();
        ancestors.reverse();
        ancestors
    }

    /// Returns the modules that define what `reference` names in `module`: none for an item of another crate, and
    /// several if namespaces or `cfg` variants share the name.
    pub fn find_defining_modules(&self, module: ModuleId, reference: &Reference) -> Vec<ModuleId> {
        let definitions = self.resolve_path(module, &reference.segments, &mut Vec::new());
        let get_module = |definition| match definition {
            Definition::Module(id) => reference.is_import.then_some(id),
            Definition::Type(id) | Definition::Value(id) => Some(id),
        };
        definitions.into_iter().filter_map(get_module).collect()
    }

    fn resolve_path<'a>(
        &'a self,
        origin: ModuleId,
        path: &'a [String],
        stack: &mut LookupStack<'a>,
    ) -> Vec<Definition> {
        path.iter().fold(vec![Definition::Module(origin)], |prefixes, segment| {
            let resolve_segment = |prefix| match (prefix, segment.as_str()) {
                (Definition::Value(_), _) => Vec::new(),
                (Definition::Type(_), _) | (_, "self") => vec![prefix],
                (_, "crate") => vec![Definition::Module(CRATE_ROOT)],
                (Definition::Module(id), "super") => Vec::from_iter(self.modules[id].parent.map(Definition::Module)),
                (Definition::Module(id), name) => self.resolve_name(id, name, origin, stack),
            };
            prefixes.into_iter().flat_map(resolve_segment).collect()
        })
    }

    /// Looks `name` up among the bindings of `module` that code in `origin` can see.
    fn resolve_name<'a>(
        &'a self,
        module: ModuleId,
        name: &'a str,
        origin: ModuleId,
        stack: &mut LookupStack<'a>,
    ) -> Vec<Definition> {
        if stack.contains(&(module, name)) {
            return Vec::new();
        }
        stack.push((module, name));
        let is_visible = |binding: &&Binding| match binding.scope {
            Scope::Block => origin == module,
            Scope::Private => self.list_ancestors(origin).contains(&module),
            Scope::Public => true,
        };
        let select_bindings = |name: Option<&str>| {
            let bindings = self.modules[module].bindings.iter().filter(|binding| binding.name.as_deref() == name);
            bindings.filter(is_visible).collect::<Vec<_>>()
        };
        // An explicit binding shadows every glob import.
        let explicit = select_bindings(Some(name));
        let mut definitions = Vec::new();
        for binding in if explicit.is_empty() { select_bindings(None) } else { explicit } {
            match &binding.source {
                Source::Defined(definition) => definitions.push(*definition),
                Source::Imported(path) => {
                    for definition in self.resolve_path(module, path, stack) {
                        match (&binding.name, definition) {
                            (Some(_), _) => definitions.push(definition),
                            (None, Definition::Module(id)) => {
                                definitions.extend(self.resolve_name(id, name, module, stack));
                            }
                            // A glob import of an enum's variants is itself a reference to the enum.
                            (None, _) => {}
                        }
                    }
                }
            }
        }
        stack.pop();
        definitions
    }
}
