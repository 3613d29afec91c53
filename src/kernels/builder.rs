//! The state of one shader while it is being generated.

use super::bindings::Access;
use super::index::{Atoms, Index, flatten};
use super::loops::{Item, Packs};
use crate::ir::{Block, Code, Expr, Function, Kind, Statement, Type, passes};
use crate::plan::{Binding, Caps, Checks, Kernel, Param, Target, TuningProfile};
use crate::program::{Program, Value};
use crate::wgsl::{Module, Specializer};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

/// What every kernel of a plan is generated against.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub program: &'a Program,
    pub target: &'a Target,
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
    /// The size of the buffer in which a loop kernel that stops early keeps its state.
    pub state_bytes: u64,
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

pub struct Builder<'a> {
    pub(super) program: &'a Program,
    pub(super) caps: &'a Caps,
    pub(super) profile: &'a TuningProfile,
    pub(super) counters: &'a [(Value, Range<usize>)],
    /// Stored values that this kernel makes, and so cannot load.
    pub(super) computed: &'a [Value],
    /// An array that it updates and also reads, so that one binding has to serve both.
    pub(super) read_and_written: Option<Value>,
    /// Values that the kernel provides, at the one position at which the group asks for them.
    pub(super) provided: FxHashMap<Value, Expr>,
    pub(super) item: Option<Item<'a>>,
    pub(super) packs: Packs,

    pub(super) code: Code,
    handwritten: Specializer,
    /// The lines that must come first, such as `enable f16;`.
    pub(super) directives: BTreeSet<&'static str>,
    /// For each open block, outermost first, the elements that it has computed.
    pub(super) elements: Vec<FxHashMap<(Value, Index), Expr>>,
    pub(super) atoms: Atoms,
    pub(super) accesses: Vec<Access>,
    pub(super) params: Vec<Param>,
    /// The slots of the parameters that the current function shares among equal ones.
    shared_params: FxHashMap<Param, usize>,
    /// The limit and the number of each check of an index, which all its elements share.
    pub(super) check_params: FxHashMap<Value, [Expr; 2]>,

    /// Whether neighbouring elements are about to be asked for, so that loads should take 16 bytes where they can.
    pub(super) loads_wide: bool,
    /// If they are a run of so many from a multiple of that, its length. They then share their divisions.
    pub(super) alignment: usize,
    /// Whether what is loaded will be kept for later, so that a half should be loaded by itself where it can.
    pub(super) loads_ahead: bool,
    /// Whether loads all take a word, so that no buffer needs a second binding for another width.
    pub(super) single_width_loads: bool,
    /// Whether each [`Self::weight_dim`] is written into the shader.
    pub(super) has_fixed_weight_dims: bool,
    pub(super) reports_status: bool,
    /// The words of the scratch buffer that it uses.
    pub(super) scratch_words: usize,
    /// For [`Built::state_bytes`].
    pub(super) state_bytes: u64,
    checks: Checks,
}

impl<'a> Builder<'a> {
    pub(super) fn new(Context { program, target, counters }: Context<'a>, computed: &'a [Value]) -> Self {
        Self {
            program,
            caps: &target.caps,
            profile: &target.profile,
            counters,
            computed,
            read_and_written: None,
            provided: FxHashMap::default(),
            item: None,
            packs: Packs::default(),
            code: Code::default(),
            handwritten: Specializer::new(target.caps.guarded),
            directives: BTreeSet::new(),
            elements: Vec::new(),
            atoms: Atoms::default(),
            accesses: Vec::new(),
            // `hidden_zero` reads the first.
            params: vec![Param::Word(0)],
            shared_params: FxHashMap::default(),
            check_params: FxHashMap::default(),
            loads_wide: false,
            alignment: 1,
            loads_ahead: false,
            single_width_loads: false,
            has_fixed_weight_dims: false,
            reports_status: target.caps.guarded,
            scratch_words: 0,
            state_bytes: 0,
            checks: Checks::Usual,
        }
    }

    /// Turns off wgpu's checks of indices, for a kernel that the guarded tests show to need none.
    pub(super) fn go_unchecked(&mut self) {
        self.checks = if self.caps.guarded { Checks::Usual } else { Checks::Fewest };
    }

    /// Lets the shader use `shaders/fragments.wgsl`, also under conditions that only the subgroup agrees on.
    pub(super) fn enable_fragments(&mut self) {
        self.directives.extend([
            "enable f16;",
            "enable wgpu_cooperative_matrix;",
            "diagnostic(off, derivative_uniformity);",
        ]);
    }

    /// A word that the shader gets at dispatch, shared with any equal one.
    pub(super) fn param(&mut self, param: Param) -> Expr {
        let slot = *self.shared_params.entry(param).or_insert_with(|| {
            self.params.push(param);
            self.params.len() - 1
        });
        Expr::new(Kind::Param(slot), [], Type::U32)
    }

    /// A number that can change without changing the shader. It is shared with no other, or two sizes that happen to be
    /// equal would get a shader of their own.
    pub(super) fn runtime_u32(&mut self, number: usize) -> Expr {
        self.params.push(Param::Word(number as u32));
        Expr::new(Kind::Param(self.params.len() - 1), [], Type::U32)
    }

    /// A size that follows from the shape of some weights. A program has few shapes of quantized ones, so a kernel for
    /// them may fix it: its first loads then need not wait for the parameters, which on an H200 saves 0.5 µs.
    pub(super) fn weight_dim(&mut self, size: usize) -> Expr {
        if self.has_fixed_weight_dims { Expr::from(size).at_run_time() } else { self.runtime_u32(size) }
    }

    /// A stride or an offset. A loop kernel has many within an item, and its shape is fixed by them anyway.
    pub(super) fn stride(&mut self, number: i64) -> Expr {
        let is_within = |items: usize| number <= 64 || number <= 1 << 20 && (items == 1 || number % items as i64 != 0);
        let is_fixed =
            number == 0 || number > 0 && self.item.as_ref().is_some_and(|item| is_within(item.schedule.items));
        if is_fixed { (number as usize).into() } else { self.param(Param::Word(number as u32)) }
    }

    /// Division by a power of two is a shift, if the compiler can see it.
    pub(super) fn divisor(&mut self, divisor: usize) -> Expr {
        if divisor.is_power_of_two() { divisor.into() } else { self.stride(divisor as i64) }
    }

    /// The statements that `write` makes. What they compute is out of reach afterwards.
    pub(super) fn block(&mut self, write: impl FnOnce(&mut Self)) -> Block {
        self.code.open();
        self.elements.push(FxHashMap::default());
        write(self);
        self.elements.pop();
        self.code.close()
    }

    pub(super) fn when(&mut self, condition: Expr, write: impl FnOnce(&mut Self)) {
        let then = self.block(write);
        self.code.push(Statement::If { condition, then, otherwise: Block::new() });
    }

    pub(super) fn repeat_while(&mut self, condition: Expr, most_trips: usize, write: impl FnOnce(&mut Self)) {
        let body = self.block(write);
        self.code.push(Statement::While { condition, most_trips: most_trips as u64, body });
    }

    /// A function that takes a u32 in each of `axes`, which its callers guarantee, and then values of the types
    /// `others`.
    pub(super) fn detached_function(
        &mut self,
        name: String,
        axes: &[Range<usize>],
        others: &[Type],
        write: impl FnOnce(&mut Self, &[Index], &[Expr]) -> Option<Expr>,
    ) -> Function {
        self.shared_params.clear();
        let types = axes.iter().map(|_| ("i", Type::U32)).chain(others.iter().map(|&ty| ("x", ty)));
        let parameters = Vec::from_iter(types.map(|(hint, ty)| self.code.local(hint, ty)));
        let indices =
            Vec::from_iter(parameters.iter().zip(axes).map(|(axis, range)| self.variable(axis, range.clone())));
        let body = self.block(|b| {
            if let Some(result) = write(b, &indices, &parameters[axes.len()..]) {
                b.code.push(Statement::Return(Some(result)));
            }
        });
        Function { name, parameters, body, threads: None }
    }

    /// Adds a [`Self::detached_function`] to the shader.
    pub(super) fn function(
        &mut self,
        name: String,
        axes: &[Range<usize>],
        others: &[Type],
        write: impl FnOnce(&mut Self, &[Index], &[Expr]) -> Option<Expr>,
    ) {
        let function = self.detached_function(name, axes, others, write);
        self.code.shader.functions.push(function);
    }

    /// Writes a function that gives an element of `value`, whose sizes after the first axis are `inner`.
    pub(super) fn loader(&mut self, name: String, value: Value, axes: &[Range<usize>], inner: &[usize]) {
        self.function(name, axes, &[], |b, indices, _| Some(b.element(value, &flatten(indices, inner))));
    }

    /// Writes the entry point, and says what one thread of it costs.
    pub(super) fn entry_point(&mut self, threads: usize, write: impl FnOnce(&mut Self)) -> passes::Cost {
        let main = self.detached_function("main".into(), &[], &[], |b, _, _| {
            write(b);
            None
        });
        let cost = passes::cost(&main.body);
        self.code.shader.functions.push(Function { threads: Some(threads), ..main });
        cost
    }

    /// Roughly the instructions of the functions so far, if each is called once.
    pub(super) fn instructions(&self) -> u64 {
        1 + self.code.shader.functions.iter().map(|function| passes::cost(&function.body).instructions).sum::<u64>()
    }

    /// Adds `files` of `shaders/`, with the parameters of `module`.
    pub(super) fn include(&mut self, module: Module, files: &[&str]) -> Rc<Module> {
        self.handwritten.add(module, files)
    }

    /// Runs the passes, and puts the shader together.
    pub(super) fn finish(mut self, launch: Launch) -> Built {
        let rounds_halves = self.caps.rounds_halves;
        self.directives.extend(rounds_halves.then_some("enable f16;"));
        self.code.shader.functions.iter_mut().for_each(|function| passes::add_rounding(function, rounds_halves));
        let helpers =
            [(self.reports_status, "checks"), (self.caps.guarded, "guards"), (self.scratch_words > 0, "scratch")];
        for (_, file) in helpers.into_iter().filter(|helper| helper.0) {
            let module = Module::new("").flags([("GUARDED", self.caps.guarded)]);
            self.include(module.numbers([("SCRATCH_WORDS", Caps::SCRATCH_BYTES / 4)]), &[file]);
        }
        let bound = self.bind();
        let directives = String::from_iter(self.directives.iter().flat_map(|line| [*line, "\n"]));
        let source = format!("{directives}{}{}{}", bound.declarations, self.code.shader, self.handwritten.text);
        let (writes, uniform, param_bytes) = (bound.writes, bound.uniform, 4 * self.params.len() as u32);
        let checks = if self.caps.is_on_trial { Checks::Trial } else { self.checks };
        let kernel = Kernel { source, writes, param_bytes, uniform, checks };
        Built {
            kernel,
            bindings: bound.bindings,
            params: self.params,
            launch,
            extra_windows: bound.extra_windows,
            state_bytes: self.state_bytes,
        }
    }
}
