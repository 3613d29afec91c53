//! Running totals and first-order linear recurrences, which one parallel algorithm computes.

use super::{Reduction, Rows};

/// Each element of a row is computed from the one before it, or from the one after it if it is in `reverse`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prefix {
    pub kind: Running,
    pub rows: Rows,
    pub reverse: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Running {
    /// `y[t] = combine(y[t - 1], x[t])`
    Totals(Reduction),
    /// `y[t] = factors[t] * y[t - 1] + x[t]` in f32, where zero times anything is zero. The gradients of all running
    /// totals are of this form.
    Recurrence(Factors),
}

/// How the factors of a recurrence are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Factors {
    Plain,
    /// By their logarithms. The rounding errors of a long product of factors near 1 would add up.
    Logarithms,
}

impl Factors {
    /// What makes one factor of several.
    pub fn reduction(self) -> Reduction {
        match self {
            Self::Plain => Reduction::Product,
            Self::Logarithms => Reduction::Sum,
        }
    }
}

impl Running {
    /// The arrays that it reads: `x`, and the factors if it has them.
    pub fn inputs(self) -> usize {
        match self {
            Self::Totals(_) => 1,
            Self::Recurrence(_) => 2,
        }
    }
}
