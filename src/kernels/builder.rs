//! The state of one shader while it is being generated.

use super::bindings::Access;
use super::guard::guarded;
use super::index::{Atom, Index, flatten};
use super::lanes::Lanes;
use super::{Program, Value, templates};
use crate::graph::DType;
use crate::plan::{Binding, Caps, Checks, Kernel, Param};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// What every kernel of a plan is generated against.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub program: &'a Program,
    pub caps: &'a Caps,
    /// The step of each replayed loop around the kernel, outermost first, and the values that it takes.
    pub counters: &'a [(Value, Range<usize>)],
}

/// One dispatch, which may still be too large for the adapter.
pub struct Built {
    pub kernel: Kernel,
    pub bindings: Vec<Binding>,
    pub params: Vec<Param>,
    pub launch: Launch,
    /// The bindings that are there only because a buffer needs more than one.
    pub extra_windows: usize,
}

/// The size of a dispatch.
pub struct Launch {
    pub label: String,
    pub workgroups: usize,
    /// Roughly the instructions of all threads.
    pub work: u64,
    /// The most loop iterations in one thread.
    pub iterations: u64,
}

/// The statements of the function being written, and the names that are in reach at its end.
#[derive(Clone, Default)]
pub struct Scope {
    pub text: String,
    pub values: FxHashMap<(Value, Index), String>,
    pub expressions: FxHashMap<String, String>,
}

pub struct Builder<'a> {
    pub(super) program: &'a Program,
    pub(super) caps: &'a Caps,
    pub(super) counters: &'a [(Value, Range<usize>)],
    /// Stored values that this kernel makes, and so cannot load.
    pub(super) computed: &'a [Value],
    /// Values that the template provides, at the one position at which the job asks for them.
    pub(super) provided: FxHashMap<Value, String>,
    pub(super) lanes: Option<Lanes>,
    pub(super) accesses: Vec<Access>,
    /// Whether neighbouring elements are about to be asked for, so that loads should take 16 bytes where they can.
    pub(super) loads_wide: bool,
    /// Whether loads all take a word, so that no buffer needs a second binding for another width.
    pub(super) is_frugal: bool,
    /// The expressions that have loaded a word, while a function is being written in two halves.
    pub(super) loads: Option<Vec<String>>,
    pub(super) reports_status: bool,
    pub(super) needs_scratch: bool,
    /// Whether each [`Self::dimension`] is written into the shader.
    pub(super) has_fixed_dimensions: bool,
    checks: Checks,
    pub(super) params: Vec<Param>,
    pub(super) atoms: Vec<Atom>,
    pub(super) scope: Scope,
    pub(super) directives: String,
    pub(super) functions: String,
    /// How many names have been made.
    pub(super) names: usize,
    /// Roughly the instructions generated so far.
    pub(super) cost: u64,
}

/// The WGSL type that holds a `dtype` between loading and storing.
pub fn register(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 | DType::U32 => "u32",
        DType::I32 => "i32",
        DType::F16 | DType::BF16 | DType::F32 => "f32",
    }
}

impl<'a> Builder<'a> {
    pub(super) fn new(Context { program, caps, counters }: Context<'a>, computed: &'a [Value]) -> Self {
        Self {
            program,
            caps,
            counters,
            computed,
            provided: FxHashMap::default(),
            lanes: None,
            accesses: Vec::new(),
            loads_wide: false,
            is_frugal: false,
            loads: None,
            reports_status: false,
            needs_scratch: false,
            has_fixed_dimensions: false,
            checks: Checks::Usual,
            // `hidden_zero` reads the first.
            params: vec![Param::Word(0)],
            atoms: Vec::new(),
            scope: Scope::default(),
            directives: String::new(),
            functions: String::new(),
            names: 0,
            cost: 1,
        }
    }

    /// Turns off wgpu's checks of indices and loops, for a kernel that the guarded tests show to need none.
    pub(super) fn go_unchecked(&mut self) {
        self.checks = if self.caps.guarded { Checks::Usual } else { Checks::Fewest };
    }

    fn spell(slot: usize) -> String {
        format!("p.w{}.{}", slot / 4, ["x", "y", "z", "w"][slot % 4])
    }

    /// A word that the shader gets at dispatch, shared with any equal one.
    pub(super) fn param(&mut self, param: Param) -> String {
        // Slots that `size` made are not shared, or equal sizes would get a shader of their own.
        let key = format!("{param:?}");
        if let Some(spelled) = self.scope.expressions.get(&key) {
            return spelled.clone();
        }
        self.params.push(param);
        let spelled = Self::spell(self.params.len() - 1);
        self.scope.expressions.insert(key, spelled.clone());
        spelled
    }

    /// A size that can change without changing the shader.
    pub(super) fn size(&mut self, size: usize) -> String {
        self.params.push(Param::Word(size as u32));
        Self::spell(self.params.len() - 1)
    }

    /// A size that follows from the shape of some weights. A program has few shapes of quantized ones, so a kernel for
    /// them may fix it: its first loads then need not wait for the parameters, which on an H200 saves 0.5 µs.
    pub(super) fn dimension(&mut self, size: usize) -> String {
        if self.has_fixed_dimensions { format!("word({size}u)") } else { self.size(size) }
    }

    /// A stride or an offset. A loop kernel has many small ones, and its shape is fixed by them anyway.
    pub(super) fn number(&mut self, number: i64) -> String {
        let fixed = self.lanes.as_ref().map_or(0, |lanes| if lanes.team.is_some() { 1 << 16 } else { 64 });
        if (0..=fixed).contains(&number) { format!("{number}u") } else { self.param(Param::Word(number as u32)) }
    }

    /// Division by a power of two is a shift, if the compiler can see it.
    pub(super) fn divisor(&mut self, divisor: usize) -> String {
        if divisor.is_power_of_two() { format!("{divisor}u") } else { self.number(divisor as i64) }
    }

    pub(super) fn statement(&mut self, statement: &str) {
        self.scope.text.extend(["    ", statement, "\n"]);
    }

    pub(super) fn fresh(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    /// A name for `expression`, which is computed once in a scope.
    pub(super) fn name(&mut self, expression: String) -> String {
        if let Some(name) = self.scope.expressions.get(&expression) {
            return name.clone();
        }
        let name = self.fresh("v");
        self.statement(&format!("let {name} = {expression};"));
        self.scope.expressions.insert(expression, name.clone());
        self.cost += 1;
        name
    }

    /// Writes `fn name(i0: u32, ..., rest`, whose arguments the template guarantees to be in `axes`.
    pub(super) fn function(
        &mut self,
        name: &str,
        axes: &[Range<usize>],
        rest: &str,
        body: impl FnOnce(&mut Self, &[Index]),
    ) {
        let arguments: String = (0..axes.len()).map(|axis| format!("i{axis}: u32, ")).collect();
        let indices: Vec<Index> =
            axes.iter().zip(0..).map(|(range, axis)| self.variable(&format!("i{axis}"), range.clone())).collect();
        body(self, &indices);
        let text = std::mem::take(&mut self.scope).text;
        self.functions += &format!("fn {name}({arguments}{rest} {{\n{text}}}\n");
    }

    /// Writes a function that gives an element of `value`, at the position that `locate` makes of its arguments.
    pub(super) fn loader_at(
        &mut self,
        name: &str,
        value: Value,
        axes: &[Range<usize>],
        locate: impl FnOnce(&mut Self, &[Index]) -> Index,
    ) {
        let returns = format!(") -> {}", register(self.program.ty(value).dtype));
        self.function(name, axes, &returns, |b, indices| {
            let at = locate(b, indices);
            let element = b.element(value, &at);
            b.statement(&format!("return {element};"));
        });
    }

    /// Writes a function that gives an element of `value`, whose sizes after the first axis are `inner`.
    pub(super) fn loader(&mut self, name: &str, value: Value, axes: &[Range<usize>], inner: &[usize]) {
        self.loader_at(name, value, axes, |_, indices| flatten(indices, inner));
    }

    /// Puts the shader together, around `template` filled in with `variables`.
    pub(super) fn finish(mut self, template: &str, variables: minijinja::Value, launch: Launch) -> Built {
        let bound = self.bind();
        let source =
            [self.directives, bound.declarations, self.functions, templates::render(template, variables)].concat();
        let source = if self.caps.guarded { guarded(&source) } else { source };
        let param_bytes = 4 * self.params.len() as u32;
        let kernel = Kernel {
            source,
            library: templates::LIBRARY,
            writes: bound.writes,
            param_bytes,
            uniform: bound.uniform,
            checks: self.checks,
        };
        Built { kernel, bindings: bound.bindings, params: self.params, launch, extra_windows: bound.extra_windows }
    }
}

/// The values that `unit / divisor * scale + offset` takes for any `offset` below `scale`, cut off at `end`.
pub fn span(units: &Range<usize>, divisor: usize, scale: usize, end: usize) -> Range<usize> {
    units.start / divisor * scale..end.min(((units.end - 1) / divisor + 1) * scale)
}

/// The values that `unit % modulus` takes.
pub fn wrapped(units: &Range<usize>, modulus: usize) -> Range<usize> {
    if units.start / modulus == (units.end - 1) / modulus {
        units.start % modulus..(units.end - 1) % modulus + 1
    } else {
        0..modulus
    }
}
