//! Cuts the values of a loop into items that do not depend on each other.
//!
//! The analysis goes backwards, from what an item must produce to what it must read. Wherever an item reads beyond its
//! own part of a value, every item computes the whole of that value. So each cut is right, and they differ only in how
//! much work they repeat.

use crate::graph::{Indexed, Layout, Matmul, Op, Prefix, Rows, Scatter, Search};
use crate::program::{Body, Node, Program, Share, Value};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::rc::Rc;

/// An item with more elements of one carry would fit in no workgroup's memory.
const MAX_ITEM_LEN: usize = 1 << 14;

/// What an item needs of a value.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    /// Its own part, where the value is `[outer, items, inner]` with this `inner`.
    Part(usize),
    Whole,
}

/// One way to cut a loop.
#[derive(Clone)]
pub struct Cut<'a> {
    program: &'a Program,
    pub items: usize,
    /// The loop's first node, and what is needed of each from there on.
    first: Value,
    needs: Vec<Need>,
    /// For each carry and each output of an inner loop, the values that it is made from.
    sources: Rc<FxHashMap<Value, Vec<Value>>>,
    /// What an item stores of each row.
    pub rows: Vec<Share>,
    /// The instructions that every item repeats, and those that are its own.
    pub repeated_work: usize,
    pub own_work: usize,
}

/// The cuts of the loop `node` that divide its largest carry or row, from the finest on. The last has one item.
pub fn cuts<'a>(program: &'a Program, node: Value, body: &'a Body) -> impl Iterator<Item = Cut<'a>> {
    let (first, needs, sources) =
        (body.step, vec![Need::Nothing; node - body.step], sources(program, node, body).into());
    let blank = Cut { program, items: 1, first, needs, sources, rows: Vec::new(), repeated_work: 0, own_work: 0 };
    let largest = body.carries.iter().chain(&body.rows).copied().min_by_key(|&value| Reverse(program.ty(value).len));
    let largest = largest.expect("a loop has an output");
    let len = program.ty(largest).len;
    let widths = (1..len.min(MAX_ITEM_LEN)).filter(move |width| len.is_multiple_of(*width));
    // The items are the first axis, or the last.
    let seeds = widths.flat_map(move |width| {
        [(len / width, Need::Part(width)), (len / width, Need::Part(1))].into_iter().take(width)
    });
    seeds.chain([(1, Need::Whole)]).filter_map(move |(items, need)| {
        let mut cut = Cut { items, ..blank.clone() };
        cut.require(largest, need);
        (largest < first || cut.need(largest) == need).then(|| cut.completed(node, body))
    })
}

fn sources(program: &Program, node: Value, outermost: &Body) -> FxHashMap<Value, Vec<Value>> {
    let mut sources = FxHashMap::default();
    for body in inner_loops(program, node, outermost).map(|inner| &program.bodies[&inner]) {
        sources.extend(
            body.outputs.iter().zip(body.carries.iter().chain(&body.rows)).map(|(&output, &from)| (output, vec![from])),
        );
        sources.extend(
            body.carries
                .iter()
                .zip(body.inits.iter().zip(&body.next))
                .map(|(&carry, (&init, &next))| (carry, vec![init, next])),
        );
    }
    sources.extend(outermost.carries.iter().zip(&outermost.next).map(|(&carry, &next)| (carry, vec![next])));
    sources
}

/// The loops in the body of the loop `node`, however deep.
pub fn inner_loops(program: &Program, node: Value, body: &Body) -> impl Iterator<Item = Value> {
    (body.step..node).filter(|&value| matches!(program.nodes[value].op, Op::Loop(_)))
}

impl Cut<'_> {
    fn need(&self, value: Value) -> Need {
        self.needs[value - self.first]
    }

    /// Whether `value` is computed before the loop.
    pub fn is_outside(&self, value: Value) -> bool {
        value < self.first
    }

    /// What an item has of `value`, which is in the loop.
    pub fn share(&self, value: Value) -> Share {
        // The last value of a carry is that carry, of which the loop may need more than what follows it does.
        let node = &self.program.nodes[value];
        let carry =
            if let Op::Part(part) = node.op { self.program.bodies[&node.inputs[0]].carries.get(part) } else { None };
        let value = carry.copied().unwrap_or(value);
        self.share_for(self.need(value), self.program.ty(value).len)
    }

    /// The most elements or terms that an item has of any one operation.
    pub fn widest(&self) -> usize {
        let needed = (self.first..).zip(&self.needs).filter(|(_, need)| **need != Need::Nothing);
        let widths = needed.map(|(value, &need)| {
            let node = &self.program.nodes[value];
            let terms = match &node.op {
                Op::Reduce(reduce) => reduce.rows.len,
                Op::Matmul(matmul) => matmul.k,
                Op::Scatter(Scatter { place, axis, .. }) => place.base.axes[*axis].0,
                _ => usize::from(!self.program.is_free(value)),
            };
            self.share_for(need, node.ty.len).len * terms
        });
        widths.chain(self.rows.iter().map(|row| row.len)).max().unwrap_or(1)
    }

    fn share_for(&self, need: Need, len: usize) -> Share {
        if let Need::Part(inner) = need {
            Share { len: len / self.items, inner: Some(inner) }
        } else {
            Share { len, inner: None }
        }
    }

    /// What an item writes of the values of the update or scatter `value`.
    pub fn share_of_values(&self, value: Value, place: &Indexed) -> Share {
        let need = self.of_values(place, self.need(value), self.program.ty(value).len);
        self.share_for(need.expect("`require` has seen to that"), place.base.len())
    }

    /// Adds the other carries and the rows, each cut in the way that repeats least.
    fn completed(mut self, node: Value, body: &Body) -> Self {
        let mut carries = body.carries.clone();
        carries.sort_by_key(|&carry| Reverse(self.program.ty(carry).len));
        for carry in carries {
            if self.need(carry) == Need::Nothing && Some(carry) != body.condition() {
                self.require_somehow(carry);
            }
        }
        for &row in &body.rows {
            let need = self.require_somehow(row);
            self.rows.push(self.share_for(need, self.program.ty(row).len));
        }
        // A condition that masks nothing says nothing of which items it is for.
        let bodies = inner_loops(self.program, node, body).map(|inner| &self.program.bodies[&inner]).chain([body]);
        for condition in Vec::from_iter(bodies.filter_map(Body::condition)).into_iter().rev() {
            if self.need(condition) == Need::Nothing {
                self.require(condition, Need::Whole);
            }
        }
        self
    }

    fn require_somehow(&mut self, value: Value) -> Need {
        let len = self.program.ty(value).len;
        let known = if value >= self.first { self.need(value) } else { Need::Nothing };
        let parts = [known, Need::Part(len / self.items), Need::Part(1)].into_iter();
        let parts =
            parts.filter(|&need| matches!(need, Need::Part(_)) && self.items > 1 && len.is_multiple_of(self.items));
        let tried = parts.chain([Need::Whole]).map(|need| {
            let mut cut = self.clone();
            cut.require(value, need);
            (cut, need)
        });
        let need;
        (*self, need) = tried.min_by_key(|(cut, _)| cut.repeated_work).expect("the whole is one way");
        need
    }

    /// Notes that an item needs this of `value`, and all that follows from that.
    fn require(&mut self, value: Value, need: Need) {
        let mut pending = vec![(value, need)];
        while let Some((value, need)) = pending.pop() {
            let Some(old) = value.checked_sub(self.first).map(|place| self.needs[place]) else { continue };
            let node = &self.program.nodes[value];
            let asked = if old == Need::Nothing || old == need { need } else { Need::Whole };
            let (new, inputs) = match self.of_inputs(value, node, asked) {
                Some(inputs) => (asked, inputs),
                None => (Need::Whole, self.of_inputs(value, node, Need::Whole).expect("the whole can be computed")),
            };
            if new != old {
                let work =
                    if self.program.is_free(value) { 0 } else { node.ty.len * node.op.pointwise_cost().unwrap_or(1) };
                match new {
                    Need::Whole => self.repeated_work += work,
                    _ => self.own_work += work / self.items,
                }
                self.needs[value - self.first] = new;
                pending.extend(inputs);
            }
        }
    }

    /// What computing that part of `value` needs of other values. It is none if no such part can be computed alone.
    fn of_inputs(&self, value: Value, Node { op, inputs, ty, .. }: &Node, need: Need) -> Option<Vec<(Value, Need)>> {
        let (sources, len) = (self.sources.get(&value), |input: usize| self.program.ty(inputs[input]).len);
        let all = sources.map_or(&inputs[..], Vec::as_slice);
        let Need::Part(inner) = need else { return Some(all.iter().map(|&input| (input, need)).collect()) };
        let through = |input: usize, axes: &[(usize, usize)], terms| {
            self.through(&Layout::strided(axes), terms, inner, len(input))
        };
        let span = self.items * inner;
        let needs = match op {
            _ if sources.is_some() => {
                self.program.ty(all[0]).len.is_multiple_of(span).then(|| vec![need; all.len()])?
            }
            Op::View(layout) => vec![self.through(layout, (1, 0), inner, len(0))],
            Op::Gather(place) => vec![self.through(&place.base, (place.limit, place.stride), inner, len(0)), need],
            Op::Update(place) | Op::Scatter(Scatter { place, .. }) => {
                let values = self.of_values(place, need, ty.len)?;
                vec![need, values, values]
            }
            Op::Concat(widths) => {
                let total: usize = widths.iter().sum();
                let piece = |&width: &usize| match inner.is_multiple_of(total) {
                    true => Need::Part(inner / total * width),
                    false if widths.iter().all(|width| width.is_multiple_of(span)) => need,
                    false => Need::Whole,
                };
                widths.iter().map(piece).collect()
            }
            Op::Reduce(reduce) => {
                let Rows { outer, len, inner } = reduce.rows;
                vec![through(0, &[(outer, len * inner), (inner, 1)], (len, inner))]
            }
            &Op::Prefix(Prefix { rows: Rows { outer, len, inner }, .. }) => {
                (through(0, &[(outer, len * inner), (len, 0), (inner, 1)], (len, inner)) == need)
                    .then(|| vec![need; inputs.len()])?
            }
            &Op::Matmul(Matmul { batch, m, n, k, format, transposed, .. }) => {
                let (column, term) = if transposed { (1, n) } else { (k, 1) };
                let weights = through(1, &[(batch, n * k), (m, 0), (n, column)], (k, term));
                [through(0, &[(batch * m, k), (n, 0)], (k, 1))]
                    .into_iter()
                    .chain(format.is_none().then_some(weights))
                    .collect()
            }
            &Op::Search(Search { len, values, .. }) => {
                [through(0, &[(ty.len / values, len), (values, 0)], (len, 1)), need].repeat(inputs.len() / 2)
            }
            Op::Elementwise(_) | Op::Cast | Op::Bitcast | Op::Copy | Op::Checked(_) => vec![need; inputs.len()],
            _ => Vec::new(),
        };
        Some(all.iter().copied().zip(needs.into_iter().chain(std::iter::repeat(Need::Whole))).collect())
    }

    /// The values that go to the needed part of a target of `len`, if an item's own are just those.
    fn of_values(&self, place: &Indexed, need: Need, len: usize) -> Option<Need> {
        let Need::Part(inner) = need else { return Some(need) };
        let axes = place.base.axes.iter().zip(Layout::contiguous(&place.base.shape()).axes);
        let dividing = axes.filter(|(axis, _)| axis.1 > 0 && inner.is_multiple_of(axis.1 as usize));
        let mut guesses = dividing.map(|(axis, own)| inner / axis.1 as usize * own.1 as usize);
        let fits = |&guess: &usize| {
            place.base.len().is_multiple_of(self.items * guess)
                && self.through(&place.base, (place.limit, place.stride), guess, len) == need
        };
        guesses.find(fits).map(Need::Part)
    }

    /// What an item needs of a value of `len` that it reads through `layout`, of which it has the part `inner`. From
    /// each position it reads `terms`: a count and a stride.
    fn through(&self, layout: &Layout, terms: (usize, usize), inner: usize, len: usize) -> Need {
        let (span, mut below, mut item_stride) = (self.items * inner, 1, 0);
        let mut others = vec![(terms.0, terms.1 as isize)];
        for (size, stride) in layout.collapsed().axes.into_iter().rev() {
            let end = below * size;
            if end <= inner || below >= span {
                others.push((size, stride));
            } else if inner.is_multiple_of(below) && end.is_multiple_of(span) {
                item_stride = stride * (inner / below) as isize;
                others.extend([(inner / below, stride), (end / span, item_stride * self.items as isize)]);
            } else {
                return Need::Whole;
            }
            below = end;
        }
        let block = item_stride * self.items as isize;
        if block <= 0 || !len.is_multiple_of(block as usize) {
            return Need::Whole;
        }
        // Strides that are multiples of the block pass over all the items, and the rest must stay within one.
        others.retain(|axis| axis.1 % block != 0);
        let (start, (before, after)) = (layout.offset % block as usize, Layout::new(others).reach());
        if before <= start && start + after < item_stride as usize {
            Need::Part(item_stride as usize)
        } else {
            Need::Whole
        }
    }
}
