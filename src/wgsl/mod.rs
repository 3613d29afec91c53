//! The hand-written kernels of `shaders/`, and specializing one for a shape.
//!
//! WGSL has no generics, no modules and no way to ask for unrolling. So these files are WGSL with four additions, which
//! [`Specializer`] resolves, given a [`Module`] of parameters:
//!
//! | Written | Means |
//! |---|---|
//! | `@if(CONDITION) item`, `@else item` | Only one exists. An item is a statement, a function or `{ several }` |
//! | `@unroll for (var i = 0u; i < COUNT; i++) { … }` | The body once for each value, in which `i` is a constant |
//! | `@unroll var sums: array<f32, COUNT>;` | A variable for each element. Indices must be constants |
//! | `w::decode`, `w[i]::decode` | A name of another file that has been specialized, and that the module imports |
//!
//! Names in capitals are constants, from the module or from `const` lines. `size::rows` is a number that is passed at
//! dispatch, and `fused::store` is a function that was generated for this kernel.

mod constants;
mod files;
mod library;
mod specialize;
mod tokens;

pub use library::with_library;
pub use specialize::Specializer;

use constants::Constant;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// The parameters of some files, and then also what those declare.
#[derive(Clone, Default)]
pub struct Module {
    /// It goes before each name that the module declares, so that a shader can have a file several times.
    prefix: String,
    names: FxHashMap<&'static str, Meaning>,
    sizes: FxHashMap<&'static str, String>,
}

#[derive(Clone)]
enum Meaning {
    Constant(Constant),
    /// A declared name with its prefix, or the type that an alias stands for.
    Text(Rc<str>),
    /// An array that is a variable for each element, with this many indices.
    Unrolled(usize),
    Modules(Vec<Rc<Module>>),
}

impl Module {
    /// With an empty `name`, what it declares keeps its names, and every other module sees it.
    pub fn new(name: &str) -> Self {
        Self { prefix: if name.is_empty() { String::new() } else { format!("{name}_") }, ..Self::default() }
    }

    pub fn numbers<const N: usize>(mut self, numbers: [(&'static str, usize); N]) -> Self {
        self.names.extend(numbers.map(|(name, number)| (name, Meaning::Constant(Constant::Number(number as u32)))));
        self
    }

    pub fn flags<const N: usize>(mut self, flags: [(&'static str, bool); N]) -> Self {
        self.names.extend(flags.map(|(name, flag)| (name, Meaning::Constant(Constant::Flag(flag)))));
        self
    }

    /// Says what each `size::name` is.
    pub fn sizes<const N: usize>(mut self, sizes: [(&'static str, impl ToString); N]) -> Self {
        self.sizes.extend(sizes.map(|(name, size)| (name, size.to_string())));
        self
    }

    /// Lets its files reach into `modules` as `name[i]::`, and into the first as `name::`.
    pub fn import(mut self, name: &'static str, modules: &[Rc<Module>]) -> Self {
        self.names.insert(name, Meaning::Modules(modules.to_vec()));
        self
    }

    pub fn name(&self) -> &str {
        self.prefix.trim_end_matches('_')
    }

    /// What the function `name` is called in the shader, whether a file declares it or calls it as `fused::name`.
    pub fn function(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}
