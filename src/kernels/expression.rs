//! One element of a value, computed through everything that has no buffer. This is what fuses operations.

use super::Builder;
use super::index::Index;
use super::memory::{from_memory, to_bits};
use crate::graph::{Check, DType, Indexed, Op, Prim, Reduction, Search};
use crate::ir::{Expr, Kind, Type};
use crate::plan::Param;
use crate::program::{Node, Role, Value};
use crate::quant::{Codes, Format, Spec};

/// A constant of `dtype`. The bits of a half type are those of its f32.
pub fn constant(bits: u32, dtype: DType) -> Expr {
    let literal = Expr::literal(bits, Type::of(dtype));
    if literal.ty() == Type::U32 { literal.at_run_time() } else { literal }
}

/// `prim` of `operands` of `dtype`, rounded. Every result of arithmetic is, so neither fusion nor the driver changes
/// it.
pub fn elementwise(prim: Prim, dtype: DType, operands: impl IntoIterator<Item = Expr>) -> Expr {
    Expr::primitive(prim, dtype, operands).rounded(prim.result(dtype))
}

/// `a * b + c` in f32, rounded once.
pub fn multiply_add(a: Expr, b: Expr, c: Expr) -> Expr {
    Expr::call("fma", [a, b, c], Type::F32).rounded(DType::F32)
}

fn cast(x: Expr, from: DType, to: DType) -> Expr {
    let converted = match (from.is_float(), to) {
        (true, DType::Bool) => Expr::primitive(Prim::Not, to, [Expr::call("is_zero", [x], Type::BOOL)]),
        (true, DType::F32) => return x,
        (true, DType::I32) => Expr::call("to_i32", [x], Type::I32),
        (true, DType::U32) => Expr::call("to_u32", [x], Type::U32),
        (true, DType::U8) => Expr::call("to_u32", [x], Type::U32).min(255),
        _ => x.convert(Type::of(to)),
    };
    converted.rounded(to)
}

impl Builder<'_> {
    /// A name for element `at` of `value`.
    pub(super) fn element(&mut self, value: Value, at: &Index) -> Expr {
        let key = (value, at.clone());
        if let Some(name) =
            self.provided.get(&value).or_else(|| self.elements.iter().rev().find_map(|known| known.get(&key)))
        {
            return name.clone();
        }
        let name = if self.item.is_some() { self.element_in_loop(value, at) } else { self.compute(value, at) };
        self.remember(key, name.clone());
        name
    }

    /// Makes `name` stand for an element until the innermost open block ends.
    pub(super) fn remember(&mut self, element: (Value, Index), name: Expr) {
        self.elements.last_mut().expect("a block is open").insert(element, name);
    }

    /// Names for `count` elements from `first` on. Where their alignment is known, they are loaded 16 bytes at a time.
    pub(super) fn neighbours(&mut self, value: Value, first: &Index, count: usize) -> Vec<Expr> {
        self.loads_wide = count > 1 && !self.single_width_loads;
        let names = (0..count as i64).map(|i| self.element(value, &(first.clone() + i))).collect();
        self.loads_wide = false;
        names
    }

    /// [`Self::neighbours`] from a multiple of `count` on.
    pub(super) fn aligned_neighbours(&mut self, value: Value, first: &Index, count: usize) -> Vec<Expr> {
        self.alignment = count;
        let names = self.neighbours(value, first, count);
        self.alignment = 1;
        names
    }

    fn is_loaded(&self, value: Value) -> bool {
        match &self.item {
            Some(item) if self.program.region(value) >= item.region => false,
            Some(_) => self.program.stored[value] || !self.program.is_free(value),
            None => self.program.stored[value] && !self.computed.contains(&value),
        }
    }

    pub(super) fn compute(&mut self, value: Value, at: &Index) -> Expr {
        if self.is_loaded(value) {
            return self.load(value, at);
        }
        let program = self.program;
        let Node { op, inputs, ty, role, .. } = &program.nodes[value];
        let operand = inputs.first().map_or(ty.dtype, |&input| program.ty(input).dtype);
        let from_word = |word: Expr| Expr::from_words(Type::of(ty.dtype), &[word]);
        let expression = match (*role, op) {
            (Role::Scalar(input), _) => from_word(self.param(Param::Scalar(input))),
            (Role::Size, Op::Const(size)) => self.runtime_u32(*size as usize),
            (Role::Step, _) => {
                let step = self.step(value);
                self.computed(&step).at_run_time()
            }
            (_, Op::Const(bits)) => constant(*bits, ty.dtype),
            // Only a loop kernel gives it no buffer.
            (_, Op::Empty) => constant(0, ty.dtype),
            (_, Op::Iota) => from_word(self.computed(at).at_run_time()),
            (_, Op::Copy) => return self.element(inputs[0], at),
            (_, Op::View(layout)) => {
                let at = self.locate(layout, at);
                return self.element(inputs[0], &at);
            }
            (_, Op::Gather(indexed)) => {
                let at = self.indexed(indexed, inputs[1], at);
                return self.element(inputs[0], &at);
            }
            (_, Op::Concat(widths)) => return self.concatenated(widths, inputs, at),
            (_, Op::Elementwise(prim)) => self.contracted(*prim, inputs, at).unwrap_or_else(|| {
                let operands = Vec::from_iter(inputs.iter().map(|&input| self.element(input, at)));
                match *prim == Prim::Multiply && ty.dtype == DType::F32 && self.needs_no_rounding(value) {
                    true => Expr::primitive(*prim, operand, operands),
                    false => elementwise(*prim, operand, operands),
                }
            }),
            (_, Op::Cast) => cast(self.element(inputs[0], at), operand, ty.dtype),
            (_, Op::Bitcast) => from_memory(to_bits(&self.element(inputs[0], at), operand), 0.into(), ty.dtype),
            (_, Op::Checked(check)) => self.checked(value, check, at),
            (_, Op::Dequantize(format)) => self.dequantized(*format, inputs, at).rounded(ty.dtype),
            (_, Op::Search(search)) => self.searched(search, inputs, at),
            _ => unreachable!("fusion stores every {op:?}"),
        };
        self.code.name(expression)
    }

    /// Whether the one user of the f32 product `value` gives a driver nothing to rearrange. Norms, which every
    /// workgroup of a matvec repeats, are mostly such products.
    fn needs_no_rounding(&self, value: Value) -> bool {
        let factors = &self.program.nodes[value].inputs;
        self.program.only_user(value).is_some_and(|user| match user.op {
            Op::Cast => matches!(user.ty.dtype, DType::F16 | DType::BF16),
            // Squares have no common factor to take out of their sum. A loop kernel may compute one sum in two places.
            Op::Reduce(reduce) => reduce.kind == Reduction::Sum && factors[0] == factors[1] && self.item.is_none(),
            _ => false,
        })
    }

    /// The factors of `value`, if it is an f32 product that may be contracted with the sum that uses it.
    ///
    /// That sum must be its only use. Any other would see it rounded, and a value has the same bits at every use.
    pub(super) fn contractible(&self, value: Value) -> Option<[Value; 2]> {
        let Node { op: Op::Elementwise(Prim::Multiply), inputs, ty, .. } = &self.program.nodes[value] else {
            return None;
        };
        let is_kept = self.item.as_ref().is_some_and(|item| item.schedule.stages.contains_key(&value));
        let is_private = self.program.only_user(value).is_some() && !self.program.stored[value] && !is_kept;
        (is_private && ty.dtype == DType::F32 && !self.is_loaded(value)).then(|| [inputs[0], inputs[1]])
    }

    /// Element `at` of a sum or a difference as one `fma`, if one of its `terms` is a contractible product.
    fn contracted(&mut self, prim: Prim, terms: &[Value], at: &Index) -> Option<Expr> {
        if !matches!(prim, Prim::Add | Prim::Subtract) {
            return None;
        }
        let (position, factors) = [1, 0].into_iter().find_map(|i| Some((i, self.contractible(terms[i])?)))?;
        let ([a, b], other) = (factors.map(|factor| self.element(factor, at)), self.element(terms[1 - position], at));
        let negated = |x| Expr::primitive(Prim::Negative, DType::F32, [x]);
        Some(match (prim, position) {
            (Prim::Add, _) => multiply_add(a, b, other),
            (_, 0) => multiply_add(a, b, negated(other)),
            _ => multiply_add(negated(a), b, other),
        })
    }

    fn step(&mut self, step: Value) -> Index {
        if let Some(index) = self.item.as_ref().and_then(|item| item.steps.get(&step)) {
            return index.clone();
        }
        let depth = self.counters.iter().position(|counter| counter.0 == step).expect("a step is used in its loop");
        let counter = self.param(Param::Counter(depth));
        self.variable(&counter, self.counters[depth].1.clone())
    }

    /// Where element `at` of a gather comes from, or that of an update goes.
    pub(super) fn indexed(&mut self, indexed: &Indexed, indices: Value, at: &Index) -> Index {
        let base = self.program.base(indices);
        // Knowing which steps can occur keeps the window on a long stack small.
        let index = if self.program.nodes[base].role == Role::Step {
            self.step(base)
        } else {
            let name = self.element(indices, at);
            self.variable(&name, 0..indexed.limit)
        };
        self.locate(&indexed.base, at) + &(&index * indexed.stride as i64)
    }

    fn checked(&mut self, value: Value, check: &Check, at: &Index) -> Expr {
        let given = self.element(self.program.nodes[value].inputs[0], at);
        if !self.check_params.contains_key(&value) {
            let params = [check.limit, self.program.checks[&value]].map(|number| self.runtime_u32(number));
            self.check_params.insert(value, params);
        }
        let [limit, number] = self.check_params[&value].clone();
        let mut index = given.convert(Type::U32);
        if check.wraps && given.ty() == Type::I32 {
            index = index + given.less(Expr::literal(0, Type::I32)).select(&limit, 0);
        }
        self.reports_status = true;
        Expr::call("checked", [index, given.convert(Type::U32), limit, number], Type::U32)
    }

    /// Reads each piece that `at` could be in, at a position that is inside it, and selects the right one.
    fn concatenated(&mut self, widths: &[usize], pieces: &[Value], at: &Index) -> Expr {
        let width = widths.iter().sum();
        let (row, column) = (self.quotient(at, width), self.remainder(at, width));
        let (low, high) = self.bounds(&column);
        let (mut start, mut chosen) = (0, None);
        for (&width, &piece) in widths.iter().zip(pieces) {
            if high >= start as i64 && low < (start + width) as i64 {
                let inside = self.clamp(&column, start..start + width) + -(start as i64);
                let mut element = self.element(piece, &(&row * width as i64 + &inside));
                if let Some(earlier) = chosen {
                    let is_past = self.computed(&column).at_least(self.stride(start as i64));
                    element = self.code.name(is_past.select(element, earlier));
                }
                chosen = Some(element);
            }
            start += width;
        }
        chosen.expect("the pieces cover the row")
    }

    /// A binary search without branches: each power of two is added to the count if the element there comes before.
    fn searched(&mut self, search: &Search, inputs: &[Value], at: &Index) -> Expr {
        let key = |b: &mut Self, value: Value, at: &Index| {
            let key = Expr::primitive(Prim::SortKey, b.program.ty(value).dtype, [b.element(value, at)]);
            b.code.name(key)
        };
        let (words, _) = inputs.as_chunks::<2>();
        let wanted = Vec::from_iter(words.iter().map(|&[_, values]| key(self, values, at)));
        let (len, row) = (self.runtime_u32(search.len), &self.quotient(at, search.values) * search.len as i64);
        let mut count = Expr::from(0);
        for bit in (0..=search.len.ilog2()).rev() {
            let candidate = self.code.name((&count + (1usize << bit)).min(&len));
            let last = self.code.name(&candidate - 1);
            let last = self.variable(&last, 0..search.len) + &row;
            let mut comes_before: Option<Expr> = None;
            for (&[sorted, _], wanted) in words.iter().zip(&wanted).rev() {
                let there = key(self, sorted, &last);
                comes_before = Some(match comes_before {
                    None if search.right => wanted.at_least(there),
                    None => there.less(wanted),
                    Some(by_rest) => there.equals(wanted).select(by_rest, there.less(wanted)),
                });
            }
            count = self.code.name(comes_before.expect("a key has a word").select(candidate, count));
        }
        count.convert(Type::I32)
    }

    /// The scale and the bias of `group`, as a vector.
    pub(super) fn scale_and_bias(&mut self, spec: &Spec, parts: &[Value], group: &Index) -> Expr {
        let element = |(&(_, values), &part): (&(_, usize), _)| {
            let at = self.quotient(group, values / spec.group_size);
            self.element(part, &at)
        };
        let elements = Vec::from_iter(spec.parts.iter().zip(&parts[1..]).map(element));
        self.code.name(Expr::new(Kind::Formula(spec.decoder), elements, Type::F32.vector(2)))
    }

    /// Element `at` of the weights whose arrays are `parts`, before rounding.
    pub(super) fn dequantized(&mut self, format: Format, parts: &[Value], at: &Index) -> Expr {
        let spec = format.spec();
        let (bits, period) = (spec.bits, spec.aligned_values());
        let (first, bit) =
            (&self.quotient(at, period) * (period * bits / 32) as i64, &self.remainder(at, period) * bits as i64);
        let (word, shift) = (self.quotient(&bit, 32), self.remainder(&bit, 32));
        let shift = self.computed(&shift);
        let mut code = self.element(parts[0], &(word + &first)) >> &shift;
        if !bits.is_power_of_two() {
            let last = self.quotient(&(bit + (bits as i64 - 1)), 32) + &first;
            code = code | (self.element(parts[0], &last) << 1usize << (Expr::from(31) - shift));
        }
        let code = match spec.codes {
            Codes::E2M1 => Expr::call("e2m1", [code], Type::F32),
            Codes::E4M3 => Expr::call("e4m3", [code], Type::F32),
            Codes::Levels => Expr::call("level", [code], Type::F32),
            Codes::Whole => (code & ((1usize << bits) - 1)).convert(Type::F32),
        };
        let group = self.quotient(at, spec.group_size);
        let line = self.scale_and_bias(&spec, parts, &group);
        Expr::call("fma", [line.part(0), code, line.part(1)], Type::F32)
    }
}
