//! Symbolic positions, so that views cost no division where none is needed, and so that the range of every access
//! is known.

use super::Builder;
use crate::graph::Layout;
use crate::ir::{Expr, Type};
use crate::plan::Param;
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use std::ops::{Add, Mul, Range};

/// The u32 values that a kernel makes its positions of, each with the least and the greatest that it can be.
pub type Atoms = IndexSet<(Expr, (i64, i64)), FxBuildHasher>;

/// A constant plus multiples of atoms.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Index {
    /// An atom's number and its coefficient, sorted.
    terms: Vec<(usize, i64)>,
    constant: i64,
}

impl Index {
    pub fn constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }
}

impl From<usize> for Index {
    fn from(constant: usize) -> Self {
        Self { terms: Vec::new(), constant: constant as i64 }
    }
}

impl Add<&Index> for Index {
    type Output = Self;

    fn add(mut self, other: &Self) -> Self {
        for &(atom, coefficient) in &other.terms {
            match self.terms.binary_search_by_key(&atom, |term| term.0) {
                Ok(at) => self.terms[at].1 += coefficient,
                Err(at) => self.terms.insert(at, (atom, coefficient)),
            }
        }
        self.terms.retain(|term| term.1 != 0);
        self.constant += other.constant;
        self
    }
}

impl Add<i64> for Index {
    type Output = Self;

    fn add(self, constant: i64) -> Self {
        Self { constant: self.constant + constant, ..self }
    }
}

impl Mul<i64> for &Index {
    type Output = Index;

    fn mul(self, factor: i64) -> Index {
        let terms = self.terms.iter().filter(|_| factor != 0).map(|&(atom, coefficient)| (atom, coefficient * factor));
        Index { terms: terms.collect(), constant: self.constant * factor }
    }
}

/// The row-major position of `axes` in a shape whose sizes after the first are `inner`.
pub fn flatten(axes: &[Index], inner: &[usize]) -> Index {
    let Some((first, rest)) = axes.split_first() else { return Index::default() };
    rest.iter().zip(inner).fold(first.clone(), |outer, (axis, &size)| &outer * size as i64 + axis)
}

impl Builder<'_> {
    /// A u32 that the caller guarantees to be in `range`.
    pub fn variable(&mut self, value: &Expr, range: Range<usize>) -> Index {
        self.atom(value.clone(), (range.start as i64, range.end as i64 - 1))
    }

    fn atom(&mut self, value: Expr, bounds: (i64, i64)) -> Index {
        if bounds.0 >= bounds.1 {
            return Index::default() + bounds.0;
        }
        Index { terms: vec![(self.atoms.insert_full((value, bounds)).0, 1)], constant: 0 }
    }

    fn derived(&mut self, expression: Expr, bounds: (i64, i64)) -> Index {
        let name = self.code.name(expression);
        self.atom(name, bounds)
    }

    /// The least and the greatest value that `index` can have.
    pub fn bounds(&self, index: &Index) -> (i64, i64) {
        index.terms.iter().fold((index.constant, index.constant), |(low, high), &(atom, coefficient)| {
            let (a, b) = self.atoms[atom].1;
            (low + (a * coefficient).min(b * coefficient), high + (a * coefficient).max(b * coefficient))
        })
    }

    /// `index` as an expression. Arithmetic wraps, so negative coefficients need no care.
    pub fn computed(&mut self, index: &Index) -> Expr {
        let mut parts = Vec::new();
        for &(atom, coefficient) in &index.terms {
            let atom = self.atoms[atom].0.clone();
            parts.push(if coefficient == 1 { atom } else { atom * self.stride(coefficient) });
        }
        if index.constant != 0 || parts.is_empty() {
            parts.push(self.stride(index.constant));
        }
        let sum = parts.into_iter().reduce(|sum, part| sum + part).expect("there is a part");
        if sum.operands().is_empty() { sum } else { self.code.name(sum) }
    }

    /// Splits `index` into `whole * divisor + rest`, where the least value of `rest` is in `0..divisor`.
    fn split(&self, index: &Index, divisor: i64) -> (Index, Index) {
        let (mut whole, rest): (Vec<(usize, i64)>, Vec<_>) = index.terms.iter().partition(|term| term.1 % divisor == 0);
        whole.iter_mut().for_each(|term| term.1 /= divisor);
        let rest = Index { terms: rest, constant: index.constant };
        let carried = self.bounds(&rest).0.div_euclid(divisor);
        (Index { terms: whole, constant: carried }, rest + -carried * divisor)
    }

    /// `index` as a number of aligned runs and a constant place in one, if `divisor` is whole runs too.
    fn in_aligned_runs(&self, index: &Index, divisor: usize) -> Option<(Index, Index)> {
        let (runs, within) = self.split(index, self.alignment as i64);
        (self.alignment > 1 && divisor.is_multiple_of(self.alignment) && within.constant().is_some())
            .then_some((runs, within))
    }

    /// `index` as a number of blocks and a place in one, and the size of those, if `divisor` is whole blocks too.
    ///
    /// Then only their number has to be divided. It is often the same for all the terms that a thread adds up.
    fn in_blocks(&self, index: &Index, divisor: usize) -> Option<(Index, Index, usize)> {
        let sizes = index.terms.iter().filter_map(|term| usize::try_from(term.1).ok());
        let splits = sizes.filter(|&size| size > 1 && divisor.is_multiple_of(size)).map(|size| {
            let (blocks, within) = self.split(index, size as i64);
            (blocks, within, size)
        });
        let is_inside = |(_, within, size): &(Index, Index, usize)| {
            within.constant().is_none() && self.bounds(within).1 < *size as i64
        };
        let aligned = || self.in_aligned_runs(index, divisor).map(|(runs, within)| (runs, within, self.alignment));
        splits.filter(is_inside).max_by_key(|split| split.2).or_else(aligned)
    }

    pub fn quotient(&mut self, index: &Index, divisor: usize) -> Index {
        let (whole, rest) = self.split(index, divisor as i64);
        let most = self.bounds(&rest).1 / divisor as i64;
        if most == 0 {
            return whole;
        }
        if let Some((blocks, _, size)) = self.in_blocks(&rest, divisor) {
            return whole + &self.quotient(&blocks, divisor / size);
        }
        let expression = self.computed(&rest) / self.divisor(divisor);
        whole + &self.derived(expression, (0, most))
    }

    pub fn remainder(&mut self, index: &Index, divisor: usize) -> Index {
        let (_, rest) = self.split(index, divisor as i64);
        if self.bounds(&rest).1 < divisor as i64 {
            return rest;
        }
        if let Some((blocks, within, size)) = self.in_blocks(&rest, divisor) {
            return &self.remainder(&blocks, divisor / size) * size as i64 + &within;
        }
        let expression = self.computed(&rest) % self.divisor(divisor);
        self.derived(expression, (0, divisor as i64 - 1))
    }

    /// `index` where it is in `range`, which it overlaps, and some position in that range elsewhere.
    pub fn clamp(&mut self, index: &Index, range: Range<usize>) -> Index {
        let (low, high) = self.bounds(index);
        let (first, last) = (range.start as i64, range.end as i64 - 1);
        if low >= first && high <= last {
            return index.clone();
        }
        if let Some((runs, within)) = self.in_aligned_runs(index, range.start | range.end) {
            let runs = self.clamp(&runs, range.start / self.alignment..range.end / self.alignment);
            return &runs * self.alignment as i64 + &within;
        }
        let expression = Expr::call("clamp", [self.computed(index), self.stride(first), self.stride(last)], Type::U32);
        self.derived(expression, (low.max(first), high.min(last)))
    }

    /// Where `layout` puts its element `index`.
    pub fn locate(&mut self, layout: &Layout, index: &Index) -> Index {
        let Layout { offset, axes, shift } = layout.collapsed();
        let (mut position, mut outer) = (Index::from(offset), index.clone());
        if let Some(shift) = shift {
            let steps = self.param(Param::Scalar(shift.input as usize));
            position = position + &(&self.variable(&steps, 0..shift.count as usize) * shift.step.into());
        }
        let outermost = axes.iter().position(|axis| axis.1 != 0).unwrap_or(axes.len());
        for (axis, &(size, stride)) in axes.iter().enumerate().skip(outermost).rev() {
            if stride != 0 {
                let digit = if axis == 0 { outer.clone() } else { self.remainder(&outer, size) };
                position = position + &(&digit * stride as i64);
            }
            if axis > outermost {
                outer = self.quotient(&outer, size);
            }
        }
        position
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

/// Those of `units` that are in a `segment`, counted from its first.
pub fn overlap(units: &Range<usize>, segment: &Range<usize>) -> Option<Range<usize>> {
    let (start, end) = (units.start.max(segment.start), units.end.min(segment.end));
    (start < end).then(|| start - segment.start..end - segment.start)
}
