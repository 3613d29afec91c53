//! The fuser's code generator: WGSL for one element of a value, through everything that has no buffer.

use super::bindings::Mode;
use super::builder::register;
use super::index::Index;
use super::{Builder, Role, Value};
use crate::graph::{Check, DType, Indexed, Node, Op, Prim, Reduction, Search};
use crate::plan::Param;
use crate::quant::{Format, Spec};
use std::ops::Range;

/// A register of `dtype` with the 32 bits that `bits` gives. Half types are given as f32.
pub fn from_word(bits: &str, dtype: DType) -> String {
    match register(dtype) {
        "f32" => format!("from_bits({bits})"),
        "i32" => format!("bitcast<i32>(word({bits}))"),
        "u32" => format!("word({bits})"),
        _ => format!("word({bits}) != 0u"),
    }
}

/// Like [`from_word`], for a constant. A float is hidden from the driver, which would fold it as a real number.
pub fn constant(bits: u32, dtype: DType) -> String {
    if dtype.is_float() { format!("constant({bits:#x}u)") } else { from_word(&format!("{bits:#x}u"), dtype) }
}

/// The bits that memory holds for the register `x`.
pub fn to_bits(x: &str, dtype: DType) -> String {
    match dtype {
        DType::Bool => format!("u32({x})"),
        DType::U8 | DType::U32 => x.to_owned(),
        DType::I32 | DType::F32 => format!("bitcast<u32>({x})"),
        DType::F16 | DType::BF16 => format!("{dtype}_bits({x})"),
    }
}

/// Element `at` of an array of `dtype`, given the word that holds it.
fn from_memory(word: &str, at: &str, dtype: DType) -> String {
    match dtype {
        DType::Bool => format!("byte_at({word}, {at}) != 0u"),
        DType::U8 => format!("byte_at({word}, {at})"),
        DType::F16 | DType::BF16 => format!("{dtype}_at({word}, {at})"),
        DType::U32 | DType::I32 | DType::F32 => from_word(word, dtype),
    }
}

/// `x` rounded to its dtype, in a way that the driver cannot see through. Every result of arithmetic is, so neither
/// fusion nor the driver changes a value.
pub fn rounded(x: String, dtype: DType) -> String {
    match dtype {
        DType::U8 => format!("({x}) & 0xffu"),
        DType::F16 | DType::BF16 => format!("round_{dtype}({x})"),
        DType::F32 => format!("opaque({x})"),
        _ => x,
    }
}

/// `prim` of `operands` of `dtype`, rounded.
pub fn elementwise(prim: Prim, dtype: DType, operands: &[impl AsRef<str>]) -> String {
    let result = apply(prim.wgsl(dtype).expect("operations check their dtypes"), operands);
    if dtype.is_float() && prim.only_selects() { result } else { rounded(result, prim.result(dtype)) }
}

fn cast(x: &str, from: DType, to: DType) -> String {
    let converted = match (from.is_float(), to) {
        (true, DType::Bool) => format!("!is_zero({x})"),
        (true, DType::F32) => return x.to_owned(),
        (true, DType::I32 | DType::U32) => format!("to_{to}({x})"),
        (true, DType::U8) => format!("min(to_u32({x}), 255u)"),
        _ => format!("{}({x})", register(to)),
    };
    rounded(converted, to)
}

/// Fills `operands` into a row of the table of primitives.
pub fn apply(form: &str, operands: &[impl AsRef<str>]) -> String {
    ["$a", "$b", "$c"].iter().zip(operands).fold(form.to_owned(), |form, (hole, x)| form.replace(hole, x.as_ref()))
}

impl Builder<'_> {
    /// A name for element `at` of `value`.
    pub(super) fn element(&mut self, value: Value, at: &Index) -> String {
        if let Some(name) = self.provided.get(&value) {
            return name.clone();
        }
        let key = (value, at.clone());
        if let Some(name) = self.scope.values.get(&key) {
            return name.clone();
        }
        let name = self.lane_element(value, at).unwrap_or_else(|| self.compute(value, at));
        self.scope.values.insert(key, name.clone());
        name
    }

    /// Names for `count` elements from `first` on. Where their alignment is known, they are loaded 16 bytes at a time.
    pub(super) fn neighbours(&mut self, value: Value, first: &Index, count: usize) -> Vec<String> {
        self.loads_wide = count > 1 && !self.is_frugal;
        let names = (0..count as i64).map(|i| self.element(value, &(first.clone() + i))).collect();
        self.loads_wide = false;
        names
    }

    fn is_loaded(&self, value: Value) -> bool {
        match &self.lanes {
            Some(lanes) if self.program.regions[value] >= lanes.region => false,
            Some(_) => self.program.stored[value] || !self.program.is_free(value),
            None => self.program.stored[value] && !self.computed.contains(&value),
        }
    }

    pub(super) fn compute(&mut self, value: Value, at: &Index) -> String {
        if self.is_loaded(value) {
            return self.load(value, at);
        }
        let program = self.program;
        let Node { op, inputs, ty } = &program.nodes[value];
        let operand = inputs.first().map_or(ty.dtype, |&input| program.ty(input).dtype);
        self.cost += op.pointwise_cost().unwrap_or(0) as u64;
        let expression = match (program.roles[value], op) {
            (Role::Scalar(input), _) => from_word(&self.param(Param::Scalar(input)), ty.dtype),
            (Role::Step, _) => {
                let step = self.step(value);
                format!("word({})", self.render(&step))
            }
            (_, Op::Const(bits)) => constant(*bits, ty.dtype),
            (_, Op::Iota) => from_word(&self.render(at), ty.dtype),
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
            (_, Op::Elementwise(prim)) => self.multiply_add(*prim, inputs, at).unwrap_or_else(|| {
                let operands: Vec<String> = inputs.iter().map(|&input| self.element(input, at)).collect();
                match *prim == Prim::Multiply && ty.dtype == DType::F32 && self.is_safe_in_the_open(value) {
                    true => operands.join(" * "),
                    false => elementwise(*prim, operand, &operands),
                }
            }),
            (_, Op::Cast) => cast(&self.element(inputs[0], at), operand, ty.dtype),
            (_, Op::Bitcast) => from_memory(&to_bits(&self.element(inputs[0], at), operand), "0u", ty.dtype),
            (_, Op::Checked(check)) => self.checked(value, check, at),
            (_, Op::Dequantize(format)) => rounded(self.dequantized(*format, inputs, at), ty.dtype),
            (_, Op::Search(search)) => self.searched(search, inputs, at),
            _ => unreachable!("fusion stores every {op:?}"),
        };
        self.name(expression)
    }

    /// Whether the f32 product `value` needs no barrier, because its one user gives a driver nothing to rearrange.
    /// Norms, which every workgroup of a matvec repeats, are mostly such products.
    fn is_safe_in_the_open(&self, value: Value) -> bool {
        let factors = &self.program.nodes[value].inputs;
        self.program.only_user(value).is_some_and(|user| match user.op {
            Op::Cast => matches!(user.ty.dtype, DType::F16 | DType::BF16),
            // Squares have no common factor to take out of their sum. A loop kernel may compute one sum in two places.
            Op::Reduce(reduce) => reduce.kind == Reduction::Sum && factors[0] == factors[1] && self.lanes.is_none(),
            _ => false,
        })
    }

    /// The factors of `value`, if it is an f32 product that may be contracted with the sum that uses it.
    ///
    /// That sum must be its only use. Any other would see it rounded, and a value has the same bits at every use.
    pub(super) fn contractible(&self, value: Value) -> Option<[Value; 2]> {
        let Node { op: Op::Elementwise(Prim::Multiply), inputs, ty } = &self.program.nodes[value] else { return None };
        let is_private = self.program.only_user(value).is_some() && !self.program.stored[value];
        (is_private && ty.dtype == DType::F32 && !self.is_loaded(value)).then(|| [inputs[0], inputs[1]])
    }

    /// Element `at` of a sum or a difference as one `fma`, if one of its `terms` is a contractible product.
    fn multiply_add(&mut self, prim: Prim, terms: &[Value], at: &Index) -> Option<String> {
        if !matches!(prim, Prim::Add | Prim::Subtract) {
            return None;
        }
        let (position, factors) = [1, 0].into_iter().find_map(|i| Some((i, self.contractible(terms[i])?)))?;
        let ([a, b], other) = (factors.map(|factor| self.element(factor, at)), self.element(terms[1 - position], at));
        self.cost += 2;
        Some(match (prim, position) {
            (Prim::Add, _) => format!("opaque(fma({a}, {b}, {other}))"),
            (_, 0) => format!("opaque(fma({a}, {b}, negate({other})))"),
            _ => format!("opaque(fma(negate({a}), {b}, {other}))"),
        })
    }

    /// The bytes of `value` that `at` can touch.
    pub(super) fn reach(&self, value: Value, at: &Index) -> Range<u64> {
        let ((low, high), size) = (self.bounds(at), self.program.ty(value).dtype.size() as u64);
        low.max(0) as u64 * size..(high + 1) as u64 * size
    }

    pub(super) fn load(&mut self, value: Value, at: &Index) -> String {
        let dtype = self.program.ty(value).dtype;
        let per_load = 16 / dtype.size();
        if let Some(place) = self.loads_wide.then(|| self.remainder(at, per_load).constant()).flatten() {
            let (buffer, at) = (self.access(value, Mode::Read, 16, self.reach(value, at)), self.quotient(at, per_load));
            let words = format!("{buffer}({})", self.render(&at));
            let word = format!("{}[{}]", self.name(words), place as usize * dtype.size() / 4);
            return self.name(from_memory(&word, &format!("{place}u"), dtype));
        }
        // A word that is kept for later would need its index kept too, to tell which half is meant. NVIDIA loads a half
        // with its sign extended, and would wait for it at once to clear that.
        let is_alone = dtype.size() == 2 && self.caps.int16 && self.loads.is_some() && !self.is_frugal;
        let buffer = self.access(value, Mode::Read, if is_alone { 2 } else { 4 }, self.reach(value, at));
        let (word, at) = match (self.render(at), 4 / dtype.size()) {
            (at, _) if is_alone => (format!("u32(i32(i16({buffer}({at}))))"), "0u".to_owned()),
            (at, 1) => (format!("{buffer}({at})"), at),
            (at, per_word) => (format!("{buffer}({at} / {per_word}u)"), at),
        };
        if let Some(loads) = &mut self.loads {
            loads.push(word.clone());
        }
        self.name(from_memory(&word, &at, dtype))
    }

    fn step(&mut self, step: Value) -> Index {
        if let Some(index) = self.lanes.as_ref().and_then(|lanes| lanes.steps.get(&step)) {
            return index.clone();
        }
        let depth = self.counters.iter().position(|counter| counter.0 == step).expect("a step is used in its loop");
        let name = self.param(Param::Counter(depth));
        self.variable(&name, self.counters[depth].1.clone())
    }

    /// Where element `at` of a gather comes from, or that of a scatter goes.
    pub(super) fn indexed(&mut self, indexed: &Indexed, indices: Value, at: &Index) -> Index {
        let base = self.program.base(indices);
        // Knowing which steps can occur keeps the window on a long stack small.
        let index = if self.program.roles[base] == Role::Step {
            self.step(base)
        } else {
            let name = self.element(indices, at);
            self.variable(&name, 0..indexed.limit)
        };
        self.locate(&indexed.base, at) + &(&index * indexed.stride as i64)
    }

    fn checked(&mut self, value: Value, check: &Check, at: &Index) -> String {
        let input = self.program.nodes[value].inputs[0];
        let (given, limit) = (self.element(input, at), self.size(check.limit));
        let number = self.size(self.program.checks[&value]);
        let wraps = check.wraps && self.program.ty(input).dtype == DType::I32;
        let shift = if wraps { format!(" + select(0u, {limit}, {given} < 0i)") } else { String::new() };
        self.reports_status = true;
        format!("checked(u32({given}){shift}, u32({given}), {limit}, {number})")
    }

    /// Reads each piece that `at` could be in, at a position that is inside it, and selects the right one.
    fn concatenated(&mut self, widths: &[usize], pieces: &[Value], at: &Index) -> String {
        let width = widths.iter().sum();
        let (row, column) = (self.quotient(at, width), self.remainder(at, width));
        let (low, high) = self.bounds(&column);
        let (mut start, mut chosen) = (0, None);
        for (&width, &piece) in widths.iter().zip(pieces) {
            if high >= start as i64 && low < (start + width) as i64 {
                let inside = self.clamp(&column, start..start + width) + -(start as i64);
                let mut element = self.element(piece, &(&row * width as i64 + &inside));
                if let Some(earlier) = chosen {
                    let past = format!("{} >= {}", self.render(&column), self.number(start as i64));
                    element = self.name(format!("select({earlier}, {element}, {past})"));
                }
                chosen = Some(element);
            }
            start += width;
        }
        chosen.expect("the pieces cover the row")
    }

    /// A binary search without branches: each power of two is added to the count if the element there comes before.
    fn searched(&mut self, search: &Search, inputs: &[Value], at: &Index) -> String {
        let key = Prim::SortKey.wgsl(self.program.ty(inputs[0]).dtype).expect("every dtype has an order");
        let (words, _) = inputs.as_chunks::<2>();
        let wanted = Vec::from_iter(words.iter().map(|&[_, values]| {
            let wanted = apply(key, &[self.element(values, at)]);
            self.name(wanted)
        }));
        let (len, row) = (self.size(search.len), &self.quotient(at, search.values) * search.len as i64);
        let mut count = "0u".to_owned();
        for bit in (0..=search.len.ilog2()).rev() {
            let candidate = self.name(format!("min({count} + {}u, {len})", 1u32 << bit));
            let last = self.name(format!("word({candidate}) - 1u"));
            let last = self.variable(&last, 0..search.len) + &row;
            let mut comes_before = None;
            for (&[sorted, _], wanted) in words.iter().zip(&wanted).rev() {
                let there = apply(key, &[self.element(sorted, &last)]);
                comes_before = Some(match comes_before {
                    None => format!("({there}) {} {wanted}", if search.right { "<=" } else { "<" }),
                    Some(by_rest) => format!("select(({there}) < {wanted}, {by_rest}, ({there}) == {wanted})"),
                });
            }
            count = self.name(format!("select({count}, {candidate}, {})", comes_before.expect("a key has a word")));
        }
        format!("i32({count})")
    }

    /// The scale and bias of `group`, as a vec2f.
    pub(super) fn scale_and_bias(&mut self, spec: &Spec, parts: &[Value], group: &Index) -> String {
        let element = |(&(_, values), &part): (&(_, usize), _)| {
            let at = self.quotient(group, values / spec.group_size);
            self.element(part, &at)
        };
        let elements: Vec<String> = spec.parts.iter().zip(&parts[1..]).map(element).collect();
        self.name(apply(spec.decoder, &elements))
    }

    fn dequantized(&mut self, format: Format, parts: &[Value], at: &Index) -> String {
        let spec = format.spec();
        let (bits, period) = (spec.bits, spec.aligned_values());
        let (first, bit) =
            (&self.quotient(at, period) * (period * bits / 32) as i64, &self.remainder(at, period) * bits as i64);
        let (word, shift) = (self.quotient(&bit, 32), self.remainder(&bit, 32));
        let shift = self.render(&shift);
        let mut code = format!("({} >> {shift})", self.element(parts[0], &(word.clone() + &first)));
        if !bits.is_power_of_two() {
            let last = self.quotient(&(bit + (bits as i64 - 1)), 32) + &first;
            code = format!("({code} | (({} << 1u) << (31u - {shift})))", self.element(parts[0], &last));
        }
        let code = if spec.float_codes {
            format!("e2m1_pair({code}).x * 0x1p14f")
        } else {
            format!("f32({code} & {}u)", (1 << bits) - 1)
        };
        let group = self.quotient(at, spec.group_size);
        format!("fma({0}.x, {code}, {0}.y)", self.scale_and_bias(&spec, parts, &group))
    }
}
