//! One dispatch of a fast Fourier transform.

use crate::graph::{FourierKind, Rows};

/// One step of Stockham's algorithm over whole rows, whose radix `len` is as much as a workgroup can transform.
///
/// Each row is dealt into `rows.len / len` lines. Line `j` is the elements `j + t * rows.len / len`. It is multiplied
/// by twiddle factors and transformed, and its result `k` goes to `j / done * done * len + j % done + k * done`. A
/// short row is one line, and takes one pass.
///
/// A pass always transforms forwards. For an inverse, the first conjugates what it reads and the last what it writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FftPass {
    /// The complex rows that this pass and its fellows transform.
    pub rows: Rows,
    pub len: usize,
    /// The product of the `len` of the passes before it.
    pub done: usize,
    pub source: FftSource,
    /// What it makes of its results, if they are those of the whole operation. Otherwise it stores them as they are.
    pub sink: Option<FftSink>,
    /// The radices of the stages that transform a line, and then zeros. A stage of radix 1 only moves elements from one
    /// thread to another.
    pub radices: [u8; 8],
    /// The lines of a workgroup.
    pub lines: usize,
    pub threads: usize,
}

impl FftPass {
    /// The words of workgroup memory that must be free beyond one for each element of a workgroup.
    pub const PADDING_WORDS: usize = 512;

    pub fn lines_per_row(self) -> usize {
        self.rows.len / self.len
    }

    /// How many lines there are in all: they are numbered as `[outer, lines_per_row, inner]`.
    pub fn line_count(self) -> usize {
        self.rows.outer * self.lines_per_row() * self.rows.inner
    }

    /// Whether neighbours in the input belong to neighbouring lines, and not to one line.
    pub fn loads_across(self) -> bool {
        self.lines_per_row() * self.rows.inner > 1
    }

    /// Whether neighbours in the output belong to neighbouring lines.
    pub fn stores_across(self) -> bool {
        self.done * self.rows.inner > 1
    }

    /// Whether it ends by separating the spectrum of a real signal from that of its pairs of samples.
    pub fn unpacks(self) -> bool {
        self.sink.is_some_and(|sink| (sink.kind, sink.method) == (FourierKind::RealForward, FftMethod::Packed))
    }
}

/// How the operation's rows become the complex rows that are transformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FftMethod {
    /// They have the same length.
    Direct,
    /// Each two real samples are one complex number, which halves the work.
    Packed,
    /// They are multiplied by a chirp and padded with zeros, to be convolved with the conjugate chirp.
    Bluestein,
}

/// What a pass reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FftSource {
    /// The inputs of the operation, whose signal has `len` samples.
    Operands { kind: FourierKind, len: usize, method: FftMethod },
    /// The results of the pass before.
    Previous,
    /// Nothing: it makes Bluestein's filter for a signal of `len`.
    Filter { len: usize },
    /// The spectra of the rows and of the filter, of which it takes the conjugate of the product.
    Product,
}

/// The results of the operation, whose signal has `len` samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FftSink {
    pub kind: FourierKind,
    pub len: usize,
    pub method: FftMethod,
    /// The bits of the f32 that multiplies them.
    pub scale: u32,
}
