//! The meaning of a discrete Fourier transform.

use super::Rows;

/// The discrete Fourier transform of each row, times `scale`. A complex value is two f32 values, the real part first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fourier {
    pub kind: FourierKind,
    /// Their `len` is that of the signal, even where only half of the spectrum is stored.
    pub rows: Rows,
    /// The bits of the f32 that multiplies the results.
    pub scale: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FourierKind {
    /// `y[k]` is the sum of `x[n] exp(-2πi nk / len)`.
    Forward,
    /// `y[k]` is the sum of `x[n] exp(2πi nk / len)`.
    Inverse,
    /// The first `len / 2 + 1` results of `Forward`, for a real signal. The others are their conjugates.
    RealForward,
    /// The real signal that `Inverse` gives for the spectrum of which it is given that half.
    RealInverse,
}

impl Fourier {
    /// The longest row. Angles are reduced in 32-bit integers, which hold nine times this.
    pub const MAX_LEN: usize = 1 << 28;

    /// The rows of each of its results.
    pub fn result_rows(self) -> Rows {
        let is_half = self.kind == FourierKind::RealForward;
        Rows { len: if is_half { self.rows.len / 2 + 1 } else { self.rows.len }, ..self.rows }
    }

    /// How many results it has.
    pub fn parts(self) -> usize {
        if self.kind == FourierKind::RealInverse { 1 } else { 2 }
    }

    /// The transform in the other direction, with the same scale.
    pub fn reversed(self) -> Self {
        let kind = match self.kind {
            FourierKind::Forward => FourierKind::Inverse,
            FourierKind::Inverse => FourierKind::Forward,
            FourierKind::RealForward => FourierKind::RealInverse,
            FourierKind::RealInverse => FourierKind::RealForward,
        };
        Self { kind, ..self }
    }
}
