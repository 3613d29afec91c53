//! The operations of linear algebra. Each is a call of its definition, on batches of matrices.

/// Each variant gives the matrices that go in and come out. They are f32, except for a row order, which is u32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinearAlgebra {
    /// From the lower triangle of `A` to `L`.
    Cholesky { size: usize },
    /// From `A` to `L` and `U`, packed in one matrix without the ones on the diagonal of `L`, and the row order.
    Lu { size: usize },
    /// From `A`, which has at least as many rows as columns, to `Q` and `R`.
    Qr { rows: usize, columns: usize },
    /// From a symmetric `A` to a row of eigenvalues, and the eigenvectors as columns.
    Eigh { size: usize },
    /// From `A`, which has at least as many rows as columns, to `U`, a row of singular values, and `V`.
    Svd { rows: usize, columns: usize },
    /// From `A`, whatever else the `system` needs, and `B`, to the `X` with `A X = B`.
    Solve { size: usize, columns: usize, system: System },
}

/// What is known of the matrix of a linear system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum System {
    /// Nothing. It is small enough to be eliminated anew for each solve.
    Small,
    /// It is triangular.
    Triangular(Triangular),
    /// The results of [`LinearAlgebra::Lu`] follow it, and are those of its transpose if `transposed`. The solution is
    /// computed from them, and its gradient goes to the matrix.
    Factored { transposed: bool },
}

/// The part of a matrix that a triangular solve reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Triangular {
    pub lower: bool,
    /// Whether the diagonal is taken to be ones.
    pub unit: bool,
}

impl Triangular {
    pub const LOWER: Self = Self { lower: true, unit: false };
    pub const UPPER: Self = Self { lower: false, unit: false };
    pub const UNIT_LOWER: Self = Self { lower: true, unit: true };

    pub fn transposed(self) -> Self {
        Self { lower: !self.lower, ..self }
    }
}

impl LinearAlgebra {
    /// The rows and columns of each input.
    pub fn input_shapes(self) -> Vec<[usize; 2]> {
        match self {
            Self::Cholesky { size } | Self::Lu { size } | Self::Eigh { size } => vec![[size, size]],
            Self::Qr { rows, columns } | Self::Svd { rows, columns } => vec![[rows, columns]],
            Self::Solve { size, columns, system: System::Factored { .. } } => {
                vec![[size, size], [size, size], [1, size], [size, columns]]
            }
            Self::Solve { size, columns, .. } => vec![[size, size], [size, columns]],
        }
    }

    /// The rows and columns of each output.
    pub fn output_shapes(self) -> Vec<[usize; 2]> {
        match self {
            Self::Cholesky { size } => vec![[size, size]],
            Self::Lu { size } => vec![[size, size], [1, size]],
            Self::Qr { rows, columns } => vec![[rows, columns], [columns, columns]],
            Self::Eigh { size } => vec![[1, size], [size, size]],
            Self::Svd { rows, columns } => vec![[rows, columns], [1, columns], [columns, columns]],
            Self::Solve { size, columns, .. } => vec![[size, columns]],
        }
    }
}
