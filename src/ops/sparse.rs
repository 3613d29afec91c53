//! Products that skip most of their rows, as in PowerInfer.

use crate::{Array, DType, Weight};

/// Which rows of a [`sparse_matmul`](Array::sparse_matmul) are computed.
#[derive(Clone, Debug)]
pub struct Sparsity {
    scores: Array,
    threshold: f32,
    row_map: Option<Array>,
}

impl Sparsity {
    /// Skips a neuron for a token when its score is below 0. `scores` is `[..., neurons]`, one row for each token.
    pub fn new(scores: Array) -> Self {
        Self { scores, threshold: 0.0, row_map: None }
    }

    /// Skips scores below `threshold` instead. An equal score is kept, and so is NaN.
    pub fn threshold(self, threshold: f32) -> Self {
        Self { threshold, ..self }
    }

    /// Says that only some neurons are stored: row `g` of the weights is neuron `row_map[g]`.
    ///
    /// A neuron that is out of range or named twice makes the product an [`Error::Index`](crate::Error::Index).
    pub fn row_map(self, row_map: Array) -> Self {
        Self { row_map: Some(row_map), ..self }
    }
}

impl Array {
    /// `self @ weights.t()` for the neurons that `sparsity` keeps, and exactly 0 for the others.
    ///
    /// This array is `[..., width]`, the weights `[rows, width]`, and the result `[..., neurons]`. The rows that are
    /// skipped are not read, provided that the weights are contiguous and their width a multiple of 8.
    ///
    /// ```text
    /// for each token b and stored row g, with r = row_map[g]:
    ///     if not scores[b, r] < threshold:
    ///         out[b, r] = dot(weights[g], x[b])
    /// ```
    ///
    /// ```
    /// # use lazuli::{DType, Sparsity};
    /// # let gpu = lazuli::Device::new()?;
    /// let (x, w) = (gpu.ones([32], DType::F32), gpu.ones([2, 32], DType::F16));
    /// let sparsity = Sparsity::new(gpu.array(&[1.0f32, 1.0, -1.0], [3])).row_map(gpu.array(&[2, 0], [2]));
    /// assert_eq!(x.sparse_matmul(&w, &sparsity).to_vec::<f32>()?, [32.0, 0.0, 0.0]);
    /// # lazuli::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn sparse_matmul(&self, weights: impl Into<Weight>, sparsity: &Sparsity) -> Array {
        let (weights, Sparsity { scores, threshold, row_map }) = (weights.into(), sparsity);
        let (&[rows, width], Some((&own_width, tokens))) = (&weights.shape()[..], self.shape().split_last()) else {
            panic!("sparse_matmul: {self:?} cannot be multiplied by {:?}", weights.shape())
        };
        assert!(
            own_width == width && self.dtype().is_float(),
            "sparse_matmul: {self:?} cannot be multiplied by [{rows}, {width}]"
        );
        let neurons = if row_map.is_some() { scores.shape().last().copied().unwrap_or(0) } else { rows };
        let shape = [tokens, &[neurons]].concat();
        assert!(scores.shape() == shape, "sparse_matmul: the scores are {scores:?}, and must have the shape {shape:?}");

        let count = tokens.iter().product();
        let (x, keep) =
            (self.shaped(&[count, width]), !scores.shaped(&[count, neurons]).astype(DType::F32).less(*threshold));
        let Some(row_map) = row_map else { return x.product("sparse_matmul", &weights, Some(&keep)).shaped(&shape) };
        assert!(
            row_map.shape() == [rows],
            "sparse_matmul: the row map is {row_map:?}, and must have the shape [{rows}]"
        );
        let map = distinct(row_map, neurons);
        let stored = x.product("sparse_matmul", &weights, Some(&keep.take_trusted(&map, 1)));
        self.device()
            .zeros([count, neurons], stored.dtype())
            .put_trusted(&map.expand_dims(0), &stored, 1)
            .shaped(&shape)
    }
}

/// A row map, checked to name each neuron at most once: every row claims its neuron, and must find its own claim.
#[track_caller]
fn distinct(row_map: &Array, neurons: usize) -> Array {
    let device = row_map.device();
    let map = row_map.checked(neurons, false, "sparse_matmul: the row map names neuron {index}, and there are {limit}");
    let rows = device.iota(map.size());
    let claims = device.node(crate::graph::Op::Empty, &[], DType::U32, &[neurons]).put_trusted(&map, &rows, 0);
    let is_own = claims.take_trusted(&map, 0).equal(rows);
    is_own.select(&map, neurons).checked(neurons, false, "sparse_matmul: the row map names a neuron twice")
}
