//! Products in which each row picks its own matrix, as in a mixture of experts.

use super::operand::common_shape;
use crate::graph::{Matmul, Op, Routing};
use crate::{Array, Weight};

impl Array {
    /// Multiplies chosen matrices of this array by chosen matrices of `weights`, as MLX's `gather_mm` does.
    ///
    /// ```text
    /// out[i] = self[lhs_indices[i]] @ weights[rhs_indices[i]]
    /// ```
    ///
    /// This array is `[..., m, k]` and the weights `[..., k, n]`, and indices count through their leading axes. The two
    /// arrays of indices broadcast, and one that is `None` names every matrix in turn, in the shape of those axes.
    /// Indices are checked as in [`take`](Array::take), and are never read back. Only the chosen weights are read.
    ///
    /// ```
    /// # use lazuli::DType;
    /// # let gpu = lazuli::Device::new()?;
    /// let (tokens, experts) = (gpu.ones([5, 1, 1, 64], DType::F32), gpu.ones([8, 32, 64], DType::F32));
    /// let chosen = gpu.array(&[0, 7, 1, 7, 2, 7, 3, 7, 4, 7], [5, 2]);
    /// let out = tokens.gather_matmul(experts.t(), None, Some(&chosen));
    /// assert_eq!(out.shape(), [5, 2, 1, 32]);
    /// # out.eval()?;
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[doc(alias = "gather_mm", alias = "gather_qmm")]
    #[track_caller]
    pub fn gather_matmul(
        &self,
        weights: impl Into<Weight>,
        lhs_indices: Option<&Array>,
        rhs_indices: Option<&Array>,
    ) -> Array {
        let (weights, device) = (weights.into(), self.device());
        let (dtype, weight_shape) = (weights.result_dtype("gather_matmul", self).floating(), weights.shape());
        let matrices = self
            .shape()
            .split_last_chunk()
            .zip(weight_shape.split_last_chunk())
            .filter(|(x, w): &((_, &[_; 2]), (_, &[_; 2]))| x.1[1] == w.1[0]);
        let Some(((sources, &[m, k]), (experts, &[_, n]))) = matrices else {
            panic!("gather_matmul: {self:?} cannot be multiplied by {weight_shape:?}")
        };
        let (source_count, expert_count) = (sources.iter().product(), experts.iter().product());
        let lhs = match lhs_indices {
            Some(indices) => indices.checked(
                source_count,
                true,
                "gather_matmul: the left index is {index}, and there are {limit} matrices",
            ),
            None => device.iota(source_count).shaped(sources),
        };
        let rhs = match rhs_indices {
            Some(indices) => indices.checked(
                expert_count,
                true,
                "gather_matmul: the right index is {index}, and there are {limit} matrices",
            ),
            None => device.iota(expert_count).shaped(experts),
        };
        let rows = [common_shape("gather_matmul", &[lhs.shape(), rhs.shape()]), vec![m]].concat();
        let (count, shape) = (rows.iter().product::<usize>(), [&rows[..], &[n]].concat());
        if k * count == 0 {
            return device.zeros(shape, dtype);
        }

        let source = if m == 1 { lhs.expand_dims(-1) } else { lhs.expand_dims(-1) * m + device.iota(m) };
        let (source, expert) = (source.broadcast_to(&rows), rhs.expand_dims(-1).broadcast_to(&rows).flatten());
        let routing = Routing { sources: source_count * m, experts: expert_count };

        let stored = Some(weights.t())
            .filter(Weight::is_stored_by_rows)
            .unwrap_or_else(|| weights.t().to_dense().astype(dtype).into());
        let op = Op::Matmul(Matmul {
            batch: 1,
            m: count,
            n,
            k,
            format: stored.format(),
            transposed: false,
            masked: false,
            routing: Some(routing),
            skips_zeros: false,
        });
        let x = self.astype(if self.dtype().is_float() { self.dtype() } else { dtype });
        device.node(op, &[vec![&x], stored.arrays(), vec![&source, &expert]].concat(), dtype, &shape)
    }
}
