//! A traced function run again on real arrays, and the way back through it.

use super::loops::Deferred;
use super::{activity, vjp};
use crate::graph::{Callee, Composite, Function, Loop, Node, Op, Scatter, Trips, Type};
use crate::{Array, DType, Device};

/// A value on a tape.
pub type Slot = usize;

pub struct Entry {
    pub op: Op,
    pub inputs: Vec<Slot>,
    /// Flat, like all values of the graph.
    pub value: Array,
    /// Whether it varies with the inputs of the gradient.
    pub active: bool,
    /// The outputs that are used, if it has several.
    pub parts: Vec<Option<Slot>>,
    /// For a loop, each carry as each step found it. Those that the way back does not read are never computed.
    pub history: Vec<Array>,
}

pub struct Tape {
    pub device: Device,
    pub entries: Vec<Entry>,
}

impl Tape {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), entries: Vec::new() }
    }

    pub fn value(&self, slot: Slot) -> &Array {
        &self.entries[slot].value
    }

    pub fn input(&mut self, array: &Array, active: bool) -> Slot {
        let (inputs, parts, history) = Default::default();
        self.entries.push(Entry { op: Op::Input, inputs, value: array.flatten(), active, parts, history });
        self.entries.len() - 1
    }

    pub fn activity(&self, slots: &[Slot]) -> Vec<bool> {
        slots.iter().map(|&slot| self.entries[slot].active).collect()
    }

    /// Adds the operations of `function`, and of the active calls in it, to the graph and to the tape.
    pub fn record(&mut self, function: &Function, params: &[Slot]) -> Vec<Slot> {
        let activity = activity::nodes(function, &self.activity(params));
        // An inlined call has the slots of its results, and any other node its own.
        let mut slots: Vec<Result<Slot, Vec<Slot>>> = params.iter().map(|&param| Ok(param)).collect();
        let own = |slot: &Result<Slot, _>| *slot.as_ref().expect("only parts use a call");
        for (node, active) in function.nodes.iter().zip(activity).skip(function.params) {
            let inputs = || Vec::from_iter(node.inputs.iter().map(|&input| own(&slots[input])));
            slots.push(match (&node.op, node.inputs.first().map(|&first| &slots[first])) {
                (Op::Part(part), Some(Err(results))) => Ok(results[*part]),
                (Op::Call(callee, Callee::Plain), _) if active.contains(&true) => Err(self.record(callee, &inputs())),
                _ => Ok(self.apply(node, inputs(), &active)),
            });
        }
        function.results.iter().map(|&result| own(&slots[result])).collect()
    }

    fn apply(&mut self, Node { op, ty, .. }: &Node, inputs: Vec<Slot>, activity: &[bool]) -> Slot {
        if let Op::Part(part) = *op
            && let Some(&Some(known)) = self.entries[inputs[0]].parts.get(part)
        {
            return known;
        }
        let (slot, active) = (self.entries.len(), activity.contains(&true));
        let node = |op, inputs: &[&Array], ty: Type| self.device.node(op, inputs, ty.dtype, &[ty.len]);
        let arguments = Vec::from_iter(inputs.iter().map(|&input| self.value(input)));
        let most_steps = if let Op::Loop(repeated) = op { repeated.trips.most() } else { None };
        let (op, (value, history)) = match (op, most_steps) {
            (Op::Loop(repeated), Some(steps)) if active && repeated.trips != Trips::IF => {
                let counted =
                    if repeated.trips.has_condition() { repeated.as_counted(steps).into() } else { repeated.clone() };
                let whole = node(Op::Loop(Loop::with_history(&counted).into()), &arguments, *ty);
                let stack = |(carry, part): (&&Array, usize)| {
                    self.device.node(Op::Part(part), &[&whole], carry.dtype(), &[steps, carry.size()])
                };
                let history = arguments[..repeated.carries].iter().zip(activity.len()..).map(stack).collect();
                (&Op::Loop(counted), (whole, history))
            }
            _ => (op, (node(op.clone(), &arguments, *ty), Vec::new())),
        };
        if let Op::Part(part) = *op {
            let parts = &mut self.entries[inputs[0]].parts;
            parts.resize(parts.len().max(part + 1), None);
            parts[part] = Some(slot);
        }
        self.entries.push(Entry { op: op.clone(), inputs, value, active, parts: vec![None; activity.len()], history });
        // A rule is given all of the outputs, even those that nothing else uses.
        if let Op::Call(callee, Callee::WithGradient(_) | Callee::Composite(_)) = op {
            for (part, ty) in callee.result_types().enumerate() {
                self.apply(&Node { op: Op::Part(part), ..Node::input(ty) }, vec![slot], &activity[part..=part]);
            }
        }
        slot
    }
}

#[track_caller]
pub fn no_gradient(name: &str) -> ! {
    panic!("grad: {name} has no gradient: put `stop_gradient` on what goes into it, or give it one with `custom_vjp`")
}

/// One way back along a tape. Cotangents are flat and f32, whatever their values' dtypes.
pub struct Pass<'a> {
    pub tape: &'a Tape,
    cotangents: Vec<Option<Array>>,
    /// In a loop's body, the terms of the captured matrices' cotangents that are left until after the loop.
    pub deferred: Deferred,
}

impl<'a> Pass<'a> {
    pub fn new(tape: &'a Tape) -> Self {
        Self { tape, cotangents: vec![None; tape.entries.len()], deferred: Deferred::default() }
    }

    pub fn needs_cotangent(&self, slot: Slot) -> bool {
        let Entry { active, value, .. } = &self.tape.entries[slot];
        *active && value.dtype().is_float() && value.size() > 0
    }

    /// Adds to the cotangent of `slot`, if it is to have one.
    pub fn add(&mut self, slot: Slot, term: impl FnOnce() -> Array) {
        if self.needs_cotangent(slot) {
            let term = term().astype(DType::F32).flatten();
            self.cotangents[slot] = Some(self.cotangents[slot].take().map_or(term.clone(), |sum| sum + term));
        }
    }

    pub fn has_cotangent(&self, slot: Slot) -> bool {
        self.cotangents[slot].is_some()
    }

    /// Removes the cotangent of `slot`.
    pub fn take(&mut self, slot: Slot) -> Array {
        let zeros = || self.tape.device.zeros([self.tape.value(slot).size()], DType::F32);
        self.cotangents[slot].take().unwrap_or_else(zeros)
    }

    /// Lets `change` add to the cotangent of `slot` in place, which costs only what it touches.
    pub fn update(&mut self, slot: Slot, change: impl FnOnce(Array) -> Array) {
        if self.needs_cotangent(slot) {
            let changed = change(self.take(slot));
            self.add(slot, || changed);
        }
    }

    /// Goes back through an operation by way of its `definition` in plainer ones, given its flat inputs.
    pub fn through(&mut self, inputs: &[Slot], cotangent: &Array, definition: impl FnOnce(&[Array]) -> Array) {
        let mut values = Vec::from_iter(inputs.iter().map(|&input| self.tape.value(input).clone()));
        let wanted = Vec::from_iter((0..inputs.len()).filter(|&number| self.needs_cotangent(inputs[number])));
        // `vjp` rounds a gradient to the dtype of its input, and one that is only on its way may not fit a half type.
        let wide = Vec::from_iter(wanted.iter().map(|&number| values[number].astype(DType::F32)));
        let (_, pullback) = vjp(wide, |varied| {
            wanted.iter().zip(varied).for_each(|(&number, x)| values[number] = x.astype(values[number].dtype()));
            definition(&values).flatten()
        });
        let gradients = pullback.call(cotangent.clone());
        wanted.iter().zip(gradients).for_each(|(&number, gradient)| self.add(inputs[number], || gradient));
    }

    /// Carries the cotangents that have been added back to the tape's inputs.
    #[track_caller]
    pub fn run(&mut self) {
        for (slot, entry) in self.tape.entries.iter().enumerate().rev() {
            if entry.op.has_parts() {
                let cotangents = Vec::from_iter(entry.parts.iter().map(|part| self.cotangents[(*part)?].take()));
                if cotangents.iter().any(Option::is_some) {
                    self.back_from_parts(entry, &cotangents);
                }
            } else if !matches!(entry.op, Op::Input | Op::Part(_))
                && let Some(cotangent) = self.cotangents[slot].take()
            {
                self.back(entry, cotangent);
            }
        }
    }

    #[track_caller]
    fn back_from_parts(&mut self, entry: &Entry, cotangents: &[Option<Array>]) {
        match &entry.op {
            Op::Call(_, Callee::WithGradient(rule)) => self.custom(rule, &entry.inputs, &entry.parts, cotangents),
            Op::Call(callee, Callee::Checkpoint) => self.checkpoint(callee, &entry.inputs, cotangents),
            Op::Call(_, Callee::Composite(composite)) => {
                let only = || cotangents[0].as_ref().expect("it has one result");
                match **composite {
                    Composite::LinearAlgebra(kind) => self.linear_algebra(kind, entry, cotangents),
                    Composite::Convolution(convolution) => self.convolution(convolution, entry, only()),
                    Composite::MaxPool(pooling) => self.max_pool(pooling, entry, only()),
                }
            }
            Op::Loop(repeated) if repeated.trips == Trips::IF => self.branch(repeated, entry, cotangents),
            Op::Loop(repeated) => self.repeat(repeated, entry, cotangents),
            Op::Fourier(fourier) => self.fourier(*fourier, &entry.inputs, cotangents),
            Op::Custom(custom) => no_gradient(&format!("the kernel `{}`", custom.name)),
            _ => no_gradient("`quantize`"),
        }
    }

    fn back(&mut self, entry: &Entry, g: Array) {
        let inputs = &entry.inputs[..];
        match &entry.op {
            Op::Cast => self.add(inputs[0], || g),
            Op::Bitcast if entry.value.dtype() == self.tape.value(inputs[0]).dtype() => self.add(inputs[0], || g),
            Op::Bitcast => no_gradient("`bitcast`"),
            Op::Dequantize(_) => no_gradient("a quantized array"),
            Op::Elementwise(prim) => self.elementwise(*prim, entry, &g),
            Op::View(layout) => self.view(layout, inputs[0], &g),
            Op::Concat(widths) => self.concat(widths, inputs, &g),
            Op::Gather(place) => self.gather(place, inputs, &g),
            op @ (Op::Update(place) | Op::Scatter(Scatter { place, .. })) => self.write(op, place, inputs, &g),
            Op::Reduce(reduce) => self.reduce(reduce, entry, &g),
            Op::Prefix(prefix) => self.prefix(*prefix, entry, &g),
            Op::Matmul(product) => self.product(product, entry, &g),
            Op::Attention(attention) => self.attention(attention, entry, &g),
            op => unreachable!("{op:?} gives no active floats"),
        }
    }
}
