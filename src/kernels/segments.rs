//! Products of the same vectors that share a dispatch. Each is a segment, with workgroups and a `run` function of its
//! own.

use super::Builder;
use super::index::overlap;
use crate::graph::Matmul;
use crate::ir::{Expr, Statement, Type};
use crate::program::{Matrices, Program};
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
