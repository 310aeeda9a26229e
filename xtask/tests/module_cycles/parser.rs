//! Reads a crate's source files into a [`ModuleTree`], without the code under `#[cfg(test)]`.
//!
//! Macros are not expanded. Paths in their arguments and bodies are found by scanning the tokens.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, ExprLit, Ident, Item, Lit, Meta, Token, UseTree, Visibility};

use crate::module_tree::{Binding, CRATE_ROOT, Definition, Module, ModuleId, ModuleTree, Reference, Scope, Source};

/// Parses the crate whose root module is `root_file`, with every feature on.
///
/// # Panics
/// If a module's file cannot be read or parsed.
pub fn parse_crate(root_file: &Path) -> ModuleTree {
    let mut tree = ModuleTree { modules: vec![Module::default()] };
    ModuleParser::new(&mut tree, CRATE_ROOT, root_file.parent().unwrap().to_owned()).parse_file(root_file);
    tree
}

struct ModuleParser<'a> {
    tree: &'a mut ModuleTree,
    module: ModuleId,
    /// Where the files of child modules are.
    child_directory: PathBuf,
    is_inline: bool,
    is_in_block: bool,
    /// Whether the node being visited, or one around it, has `#[cfg(test)]`.
    is_test_only: bool,
    /// The variables of the current item, which shadow the module's names.
    variables: HashSet<String>,
}

impl<'a> ModuleParser<'a> {
    fn new(tree: &'a mut ModuleTree, module: ModuleId, child_directory: PathBuf) -> Self {
        let variables = HashSet::new();
        Self { tree, module, child_directory, is_inline: false, is_in_block: false, is_test_only: false, variables }
    }

    fn parse_file(mut self, file: &Path) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display()));
        self.tree.modules[self.module].file = file.to_owned();
        self.visit_file(&syntax);
    }

    fn add_binding(&mut self, name: Option<&Ident>, visibility: &Visibility, source: Source) {
        let scope = match visibility {
            _ if self.is_test_only => return,
            _ if self.is_in_block => Scope::Block,
            Visibility::Inherited => Scope::Private,
            _ => Scope::Public,
        };
        self.tree.modules[self.module].bindings.push(Binding { name: name.map(Ident::to_string), scope, source });
    }

    fn add_reference(&mut self, segments: Vec<String>, is_import: bool) {
        let is_variable = !is_import && matches!(&segments[..], [name] if self.variables.contains(name));
        if !self.is_test_only && !is_variable {
            self.tree.modules[self.module].references.push(Reference { segments, is_import });
        }
    }

    fn add_imports(&mut self, prefix: &[Ident], tree: &UseTree, visibility: &Visibility) {
        let append = |segment: &Ident| [prefix, std::slice::from_ref(segment)].concat();
        let (name, path) = match tree {
            UseTree::Path(path) => return self.add_imports(&append(&path.ident), &path.tree, visibility),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_imports(prefix, tree, visibility));
            }
            UseTree::Name(name) if name.ident == "self" => (prefix.last(), prefix.to_vec()),
            UseTree::Name(name) => (Some(&name.ident), append(&name.ident)),
            UseTree::Rename(rename) => (Some(&rename.rename), append(&rename.ident)),
            UseTree::Glob(_) => (None, prefix.to_vec()),
        };
        let segments: Vec<_> = path.iter().map(Ident::to_string).collect();
        self.add_binding(name, visibility, Source::Imported(segments.clone()));
        self.add_reference(segments, true);
    }

    /// Adds each sequence of identifiers joined by `::`. `prefix` precedes the braces in `prefix::{tokens}`.
    fn scan_tokens(&mut self, prefix: &[String], tokens: TokenStream) {
        let is_punct = |token: &TokenTree, expected| matches!(token, TokenTree::Punct(p) if p.as_char() == expected);
        let is_separator = |first, second| is_punct(first, ':') && is_punct(second, ':');
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while let [token, tail @ ..] = rest {
            rest = tail;
            match (token, tail) {
                (TokenTree::Group(group), _) => self.scan_tokens(&[], group.stream()),
                // The operator `..`, which a path can follow.
                (_, [next, tail @ ..]) if is_punct(token, '.') && is_punct(next, '.') => rest = tail,
                // A field, a method, or a metavariable other than `$crate`.
                (_, [TokenTree::Ident(name), tail @ ..])
                    if (is_punct(token, '.') || is_punct(token, '$')) && name != "crate" =>
                {
                    rest = tail;
                }
                (TokenTree::Ident(name), _) => {
                    let mut segments = [prefix, &[name.to_string()]].concat();
                    while let [first, second, next, tail @ ..] = rest
                        && is_separator(first, second)
                    {
                        match next {
                            TokenTree::Ident(name) => segments.push(name.to_string()),
                            TokenTree::Group(group) => self.scan_tokens(&segments, group.stream()),
                            _ => {}
                        }
                        rest = tail;
                    }
                    self.add_reference(segments, false);
                }
                _ => {}
            }
        }
    }
}

/// Overrides the visitors of nodes that can have attributes, so that a `#[cfg(test)]` ends with its node.
macro_rules! limit_cfg_scope {
    ($($method:ident: $node:ident),*) => {
        $(fn $method(&mut self, node: &'ast syn::$node) {
            let was_test_only = self.is_test_only;
            visit::$method(self, node);
            self.is_test_only = was_test_only;
        })*
    };
}

impl<'ast> Visit<'ast> for ModuleParser<'_> {
    limit_cfg_scope!(
        visit_arm: Arm, visit_expr: Expr, visit_field: Field, visit_field_value: FieldValue, visit_fn_arg: FnArg,
        visit_impl_item: ImplItem, visit_stmt: Stmt, visit_trait_item: TraitItem, visit_variant: Variant
    );

    /// `syn` visits a node's attributes before its other parts.
    fn visit_attribute(&mut self, attribute: &'ast syn::Attribute) {
        match &attribute.meta {
            Meta::List(list) if list.path.is_ident("cfg") => {
                self.is_test_only |= list.parse_args().is_ok_and(|predicate| requires_test(&predicate));
            }
            Meta::List(list) => self.scan_tokens(&[], list.tokens.clone()),
            _ => {}
        }
    }

    fn visit_item(&mut self, item: &'ast Item) {
        let (was_test_only, outer_variables) = (self.is_test_only, std::mem::take(&mut self.variables));
        visit::visit_item(self, item);
        let (as_type, as_value) = (Definition::Type(self.module), Definition::Value(self.module));
        let declaration = match item {
            Item::Const(item) => Some((&item.ident, &item.vis, as_value)),
            Item::Fn(item) => Some((&item.sig.ident, &item.vis, as_value)),
            Item::Static(item) => Some((&item.ident, &item.vis, as_value)),
            Item::Macro(item) => item.ident.as_ref().map(|name| (name, &Visibility::Inherited, as_value)),
            Item::Enum(item) => Some((&item.ident, &item.vis, as_type)),
            Item::Struct(item) => Some((&item.ident, &item.vis, as_type)),
            Item::Trait(item) => Some((&item.ident, &item.vis, as_type)),
            Item::Type(item) => Some((&item.ident, &item.vis, as_type)),
            Item::Union(item) => Some((&item.ident, &item.vis, as_type)),
            _ => None,
        };
        if let Some((name, visibility, definition)) = declaration {
            // `pub use name;` can export a macro, although its definition has no visibility.
            let public = Visibility::Public(Default::default());
            let visibility = if matches!(item, Item::Macro(_)) { &public } else { visibility };
            self.add_binding(Some(name), visibility, Source::Defined(definition));
        }
        (self.is_test_only, self.variables) = (was_test_only, outer_variables);
    }

    fn visit_item_mod(&mut self, item: &'ast syn::ItemMod) {
        item.attrs.iter().for_each(|attribute| self.visit_attribute(attribute));
        if self.is_test_only {
            return;
        }
        let (name, child) = (item.ident.to_string(), self.tree.modules.len());
        let file = self.tree.modules[self.module].file.clone();
        let directory = self.child_directory.join(name.trim_start_matches("r#"));
        self.tree.modules.push(Module { name, parent: Some(self.module), file: file.clone(), ..Module::default() });
        self.add_binding(Some(&item.ident), &item.vis, Source::Defined(Definition::Module(child)));

        let base_directory = if self.is_inline { &self.child_directory } else { file.parent().unwrap() };
        let explicit_path = item.attrs.iter().find_map(get_path_attribute).map(|path| base_directory.join(path));
        match (&item.content, explicit_path) {
            (Some((_, items)), path) => {
                let parser = ModuleParser::new(self.tree, child, path.unwrap_or(directory));
                let mut parser = ModuleParser { is_inline: true, ..parser };
                items.iter().for_each(|item| parser.visit_item(item));
            }
            (None, Some(file)) => {
                ModuleParser::new(self.tree, child, file.parent().unwrap().to_owned()).parse_file(&file);
            }
            (None, None) => {
                let file = Some(directory.join("mod.rs")).filter(|file| file.exists());
                let file = file.unwrap_or_else(|| directory.with_extension("rs"));
                ModuleParser::new(self.tree, child, directory).parse_file(&file);
            }
        }
    }

    fn visit_item_use(&mut self, item: &'ast syn::ItemUse) {
        item.attrs.iter().for_each(|attribute| self.visit_attribute(attribute));
        if item.leading_colon.is_none() {
            self.add_imports(&[], &item.tree, &item.vis);
        }
    }

    fn visit_block(&mut self, block: &'ast syn::Block) {
        let was_in_block = std::mem::replace(&mut self.is_in_block, true);
        visit::visit_block(self, block);
        self.is_in_block = was_in_block;
    }

    fn visit_pat_ident(&mut self, pattern: &'ast syn::PatIdent) {
        // By convention, a pattern in upper case is a constant or a unit struct.
        match pattern.ident.to_string() {
            name if name.starts_with(char::is_uppercase) => self.add_reference(vec![name], false),
            name => drop(self.variables.insert(name)),
        }
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        if path.leading_colon.is_none() {
            self.add_reference(path.segments.iter().map(|segment| segment.ident.to_string()).collect(), false);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &'ast syn::Macro) {
        self.visit_path(&invocation.path);
        self.scan_tokens(&[], invocation.tokens.clone());
    }
}

/// Whether the `cfg` predicate can only be true in a test build.
fn requires_test(predicate: &Meta) -> bool {
    let Meta::List(list) = predicate else {
        return predicate.path().is_ident("test") || predicate.path().is_ident("doctest");
    };
    let operands = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap_or_default();
    (list.path.is_ident("all") && operands.iter().any(requires_test))
        || (list.path.is_ident("any") && operands.iter().all(requires_test))
}

fn get_path_attribute(attribute: &syn::Attribute) -> Option<String> {
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) if attribute.path().is_ident("path") => Some(path.value()),
        _ => None,
    }
}
