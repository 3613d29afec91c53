//! Operations on several copies of their inputs at once.

use super::{Fourier, Indexed, Layout, Matmul, Op, Prefix, Reduce, Rows, Scatter, Sort};

impl Layout {
    /// This layout for each of `lanes` values that lie `stride` apart.
    pub fn batched(&self, lanes: usize, stride: usize) -> Self {
        Self { axes: [&[(lanes, stride as isize)], &self.axes[..]].concat(), ..*self }
    }
}

impl Indexed {
    /// These places in each of `lanes` arrays that lie `stride` apart. The index may vary from lane to lane.
    pub fn batched(&self, lanes: usize, stride: usize, index_varies: bool) -> Self {
        let (base, varies) = (self.base.batched(lanes, stride), [&[index_varies], &self.varies[..]].concat());
        Self { base, varies, is_distinct: self.is_distinct && stride > 0, ..*self }
    }
}

impl Op {
    /// The operation that does this one for each of `lanes`, whose inputs and results lie one after another. A lane's
    /// first input has `len` elements. Not every operation has such a form.
    pub fn batched(&self, lanes: usize, len: usize) -> Option<Self> {
        let taller = |rows: Rows| Rows { outer: lanes * rows.outer, ..rows };
        Some(match self {
            Self::Stop | Self::Elementwise(_) | Self::Cast | Self::Bitcast | Self::Copy | Self::Checked(_) => {
                self.clone()
            }
            Self::Concat(_) | Self::Search(_) | Self::Dequantize(_) | Self::Quantize(_) => self.clone(),
            Self::View(layout) => Self::View(layout.batched(lanes, len)),
            Self::Gather(place) => Self::Gather(place.batched(lanes, len, true)),
            Self::Update(place) => Self::Update(place.batched(lanes, len, true)),
            &Self::Scatter(Scatter { ref place, axis, combine }) => {
                Self::Scatter(Scatter { place: place.batched(lanes, len, true), axis: axis + 1, combine })
            }
            &Self::Reduce(Reduce { kind, rows }) => Self::Reduce(Reduce { kind, rows: taller(rows) }),
            &Self::Prefix(prefix) => Self::Prefix(Prefix { rows: taller(prefix.rows), ..prefix }),
            &Self::Sort(Sort { rows, keep }) => Self::Sort(Sort { rows: taller(rows), keep }),
            &Self::Fourier(fourier) => Self::Fourier(Fourier { rows: taller(fourier.rows), ..fourier }),
            &Self::Matmul(matmul @ Matmul { batch, masked: false, routing: None, .. }) => {
                Self::Matmul(Matmul { batch: lanes * batch, ..matmul })
            }
            _ => return None,
        })
    }
}
