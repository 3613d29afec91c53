//! Products of the same vectors that share a dispatch. Each is a segment, with workgroups and a `run` function of its
//! own.
//!
//! Segments that differ only in their arrays and their number of rows can instead be *siblings* in one `run`, as
//! `shaders/siblings.wgsl` describes. That keeps a shader short, which matters because a GPU is slow to fetch code.

use super::Builder;
use super::index::overlap;
use super::operand::Operand;
use crate::graph::Matmul;
use crate::ir::{Expr, Statement, Type};
use crate::program::{Matrices, Program, Value};
use crate::wgsl::Module;
use std::ops::Range;
use std::rc::Rc;

pub struct Segment<'a, Shape> {
    pub matrices: Matrices<'a>,
    pub shape: Shape,
    /// They follow those of the segment before.
    pub units: Range<usize>,
}

pub struct Segments<'a, Shape>(Vec<Segment<'a, Shape>>);

/// One of the segments that share a `run`.
pub struct Sibling<'s, 'a, Shape> {
    /// For the functions that are generated for it alone.
    pub module: Module,
    pub segment: &'s Segment<'a, Shape>,
    /// Those of its units that the dispatch has, counted from its first.
    pub units: Range<usize>,
}

/// The segments that a shader has, each with its first unit.
pub struct Included(Vec<(Rc<Module>, usize)>);

impl<'a, Shape> Segments<'a, Shape> {
    pub fn new(all: Vec<Matrices<'a>>, shapes: Vec<Shape>, units: impl Fn(Matmul, &Shape) -> usize) -> Self {
        let mut end = 0;
        let segment = |(matrices, shape): (Matrices<'a>, Shape)| {
            let start = end;
            end += units(matrices.matmul, &shape);
            Segment { matrices, shape, units: start..end }
        };
        Self(all.into_iter().zip(shapes).map(segment).collect())
    }

    pub fn first(&self) -> &Matrices<'a> {
        &self.0[0].matrices
    }

    pub fn units(&self) -> usize {
        self.most(|segment| segment.units.end)
    }

    /// The greatest `count` of any segment.
    pub fn most(&self, count: impl Fn(&Segment<Shape>) -> usize) -> usize {
        self.0.iter().map(count).fold(0, usize::max)
    }

    pub fn label(&self, program: &Program, kernel: &str) -> String {
        let columns = self.0.iter().map(|segment| segment.matrices.columns()).sum();
        self.first().label(program, kernel, columns)
    }

    /// Has `include` add each segment that has some of `units`, given a name and those units, counted from its first.
    pub fn include(
        &self,
        units: &Range<usize>,
        mut include: impl FnMut(&str, &Segment<Shape>, Range<usize>) -> Rc<Module>,
    ) -> Included {
        let included = self.0.iter().enumerate().filter_map(|(number, segment)| {
            Some((include(&format!("segment{number}"), segment, overlap(units, &segment.units)?), segment.units.start))
        });
        Included(included.collect())
    }
}

/// Whether the same code can decode the weights of two products.
fn have_one_decoder(program: &Program, a: &Matrices, b: &Matrices) -> bool {
    let [a_arrays, b_arrays] = [a, b].map(|it| it.weights.concat());
    let are_alike = |(&a, &b): (&Value, &Value)| {
        program.ty(a).dtype == program.ty(b).dtype && program.stored[a] && program.stored[b]
    };
    // A decoder is simplified if it loads one array twice, or if its rows have so few scales that their places fold.
    let is_general = |arrays: &[Value]| arrays.iter().enumerate().all(|(i, array)| !arrays[..i].contains(array));
    let has_long_rows = a.matmul.format.is_none_or(|format| a.matmul.k >= 4 * format.spec().block());
    Matmul { n: b.matmul.n, ..a.matmul } == b.matmul
        && has_long_rows
        && is_general(&a_arrays)
        && is_general(&b_arrays)
        && !a.matmul.masked
        && a_arrays.len() == b_arrays.len()
        && a_arrays.iter().zip(&b_arrays).all(are_alike)
}

impl<'a, Shape: PartialEq> Segments<'a, Shape> {
    /// Like [`Self::include`], but gives `include` neighbouring segments that can share their code together.
    pub fn include_siblings(
        &self,
        program: &Program,
        units: &Range<usize>,
        mut include: impl FnMut(&str, &[Sibling<Shape>]) -> Rc<Module>,
    ) -> Included {
        let all = Vec::from_iter(self.0.iter().enumerate().filter_map(|(number, segment)| {
            let module = Module::new(&format!("sibling{number}"));
            Some(Sibling { module, units: overlap(units, &segment.units)?, segment })
        }));
        let are_alike = |Sibling { segment: a, .. }: &Sibling<Shape>, Sibling { segment: b, .. }: &Sibling<Shape>| {
            a.shape == b.shape && have_one_decoder(program, &a.matrices, &b.matrices)
        };
        let included = all.chunk_by(are_alike).enumerate().map(|(number, siblings)| {
            (include(&format!("segment{number}"), siblings), siblings[0].segment.units.start)
        });
        Included(included.collect())
    }
}

impl Builder<'_> {
    /// Gives `module` what `shaders/siblings.wgsl` needs, and adds that file. Each sibling has the `operand` that is
    /// beside it for its weights. Also gives the modules of the first one's weights, which can decode those of all.
    pub(super) fn include_siblings<Shape>(
        &mut self,
        module: Module,
        siblings: &[Sibling<Shape>],
        operands: &[Operand],
    ) -> (Module, Vec<Rc<Module>>) {
        let first_unit = siblings[0].segment.units.start;
        let mut weights = Vec::new();
        for (Sibling { module, segment, .. }, operand) in siblings.iter().zip(operands) {
            weights.extend(self.weights(module.name(), operand, &segment.matrices));
            self.function(module.function("start_and_rows"), &[], &[], |b, _, _| {
                Some(Expr::vector(&[
                    b.weight_dim(segment.units.start - first_unit),
                    b.weight_dim(segment.matrices.matmul.n),
                ]))
            });
        }
        let matrices = weights.len() / siblings.len();
        let module = module
            .numbers([("SIBLINGS", siblings.len()), ("MATRICES", matrices)])
            .import("siblings", &Vec::from_iter(siblings.iter().map(|it| Rc::new(it.module.clone()))))
            .import("w", &weights);
        weights.truncate(matrices);
        (Rc::unwrap_or_clone(self.include(module, &["siblings"])), weights)
    }
}

impl Included {
    /// Calls the `run` of the segment that has `unit`, with the unit's number in that and then `arguments`.
    pub fn run(&self, b: &mut Builder, unit: Expr, arguments: &[Expr]) {
        let (unit, mut earlier) = (b.code.snapshot("unit", unit), None);
        for (module, start) in &self.0 {
            let start = if *start == 0 { 0.into() } else { b.weight_dim(*start) };
            let call =
                Statement::Call(Expr::call(module.function("run"), [&[&unit - &start], arguments].concat(), Type::U32));
            earlier = Some(match earlier {
                Some(earlier) => {
                    Statement::If { condition: unit.at_least(start), then: vec![call], otherwise: vec![earlier] }
                }
                None => call,
            });
        }
        b.code.push(earlier.expect("each unit is in a segment"));
    }
}
