//! Products that skip most of their rows, as in PowerInfer.

use crate::graph::{Matmul, Op};
use crate::{Array, DType, Weight};

/// Which rows of a [`sparse_matmul`](Array::sparse_matmul) are computed.
#[derive(Clone, Debug)]
pub struct Sparsity {
    scores: Array,
    threshold: f32,
    row_map: Option<RowMap>,
}

/// Which neuron each stored row is. Any integer vector converts into one.
#[derive(Clone, Debug)]
pub struct RowMap {
    neurons: Array,
    /// The number of neurons that it has been checked against.
    checked_for: Option<usize>,
}

impl From<Array> for RowMap {
    fn from(neurons: Array) -> Self {
        Self { neurons, checked_for: None }
    }
}

impl RowMap {
    /// A map into `count` neurons that is checked once, not by each product that uses it.
    #[track_caller]
    pub fn new(neurons: &Array, count: usize) -> Self {
        let device = neurons.device();
        assert!(neurons.ndim() == 1, "sparse_matmul: the row map is {neurons:?}, not a vector");
        let map =
            neurons.checked(count, false, "sparse_matmul: the row map names neuron {index}, and there are {limit}");
        // Every row claims its neuron, and must then find its own claim.
        let rows = device.iota(map.size());
        let claims = device.node(Op::Empty, &[], DType::U32, &[count]).put_trusted(&map, &rows, 0);
        let distinct = claims.take_trusted(&map, 0).equal(rows).select(&map, count);
        Self {
            neurons: distinct.checked(count, false, "sparse_matmul: the row map names a neuron twice"),
            checked_for: Some(count),
        }
    }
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
    pub fn row_map(self, row_map: impl Into<RowMap>) -> Self {
        Self { row_map: Some(row_map.into()), ..self }
    }

    /// For each token and each of `rows` stored rows, whether it is kept; and the neuron of each row, if it is mapped.
    #[track_caller]
    fn resolve(&self, operation: &str, tokens: &[usize], rows: usize) -> (Array, Option<Array>) {
        let Self { scores, threshold, row_map } = self;
        let neurons = if row_map.is_some() { scores.shape().last().copied().unwrap_or(0) } else { rows };
        let shape = [tokens, &[neurons]].concat();
        assert!(scores.shape() == shape, "{operation}: the scores are {scores:?}, and must have the shape {shape:?}");
        let keep = !scores.shaped(&[tokens.iter().product(), neurons]).astype(DType::F32).less(*threshold);
        let Some(RowMap { neurons: map, checked_for }) = row_map else { return (keep, None) };
        assert!(map.shape() == [rows], "{operation}: the row map is {map:?}, and must have the shape [{rows}]");
        let map = if *checked_for == Some(neurons) { map.clone() } else { RowMap::new(map, neurons).neurons };
        (keep.take_trusted(&map, 1), Some(map))
    }
}

impl Array {
    /// `self @ weights.t()` for the neurons that `sparsity` keeps, and exactly 0 for the others.
    ///
    /// This array is `[..., width]`, the weights `[rows, width]`, and the result `[..., neurons]`. The rows that are
    /// skipped are not read, provided that the weights are contiguous and their width a multiple of 8. Many tokens in a
    /// half type go to the matrix units if there are any, which compute every row sooner. The result is the same.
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
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn sparse_matmul(&self, weights: impl Into<Weight>, sparsity: &Sparsity) -> Array {
        let weights = weights.into();
        let (rows, width, tokens) = self.sparse_shapes("sparse_matmul", &weights);
        assert!(self.dim(-1) == width, "sparse_matmul: {self:?} cannot be multiplied by [{rows}, {width}]");
        let (keep, map) = sparsity.resolve("sparse_matmul", tokens, rows);
        let (count, shape) = (keep.dim(0), sparsity.scores.shape());
        let stored = self.shaped(&[count, width]).product("sparse_matmul", &weights, Some(&keep), false);
        let Some(map) = map else { return stored.shaped(shape) };
        self.device()
            .zeros([count, shape[tokens.len()]], stored.dtype())
            .put_trusted(&map.expand_dims(0), &stored, 1)
            .shaped(shape)
    }

    /// `self @ weights` over only the neurons that `sparsity` keeps: the down projection of a sparse layer.
    ///
    /// This array is `[..., neurons]`, the weights `[rows, width]` with one row for each neuron, and the result
    /// `[..., width]`. Skipped rows are not read, as in [`sparse_matmul`](Array::sparse_matmul), and the sum is taken in
    /// the same order on every run.
    ///
    /// ```text
    /// for each token b and stored row g, with r = row_map[g]:
    ///     if not scores[b, r] < threshold:
    ///         out[b] += self[b, r] * weights[g]
    /// ```
    #[doc(alias = "axpy")]
    #[track_caller]
    pub fn sparse_matmul_down(&self, weights: impl Into<Weight>, sparsity: &Sparsity) -> Array {
        const NAME: &str = "sparse_matmul_down";
        let weights = weights.into();
        let (k, n, tokens) = self.sparse_shapes(NAME, &weights);
        let (keep, map) = sparsity.resolve(NAME, tokens, k);
        assert!(
            self.shape() == sparsity.scores.shape(),
            "{NAME}: {self:?} does not have one value for each of {:?}",
            sparsity.scores
        );
        let (m, dtype, shape) = (keep.dim(0), weights.result_dtype(NAME, self), [tokens, &[n]].concat());
        if k == 0 {
            return self.device().zeros(shape, dtype);
        }
        let all = self.shaped(&[m, self.dim(-1)]);
        let factors = map.map_or(all.clone(), |map| all.take_trusted(&map, 1));
        let op = Op::Matmul(Matmul {
            batch: 1,
            m,
            n,
            k,
            format: weights.format(),
            transposed: true,
            masked: true,
            routing: None,
            skips_zeros: false,
        });
        self.device().node(op, &[vec![&factors], weights.arrays(), vec![&keep]].concat(), dtype, &shape)
    }

    /// The rows and width of `weights`, and this array's leading axes.
    #[track_caller]
    fn sparse_shapes(&self, operation: &str, weights: &Weight) -> (usize, usize, &[usize]) {
        let is_usable = self.dtype().is_float() && weights.is_stored_by_rows();
        let (&[rows, width], Some((_, tokens)), true) = (&weights.shape()[..], self.shape().split_last(), is_usable)
        else {
            panic!(
                "{operation}: it takes floats and a matrix of floats, packed along its rows, not {self:?} and {weights:?}"
            )
        };
        (rows, width, tokens)
    }
}
