//! Products in which each row picks its own matrix, as in a mixture of experts.

use super::operand::{common_shape, fixed};
use crate::graph::{Op, Product, Routing};
use crate::transform::as_one_node;
use crate::{Array, DType, Side, Weight};

/// From this many rows, with at least two for each expert, rows are grouped by expert and multiplied in tiles.
const GROUP_FROM_ROWS: usize = 32;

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
        let is_grouped = count >= GROUP_FROM_ROWS.max(2 * expert_count);
        let tile_rows = is_grouped.then(|| (3 * count / (2 * expert_count)).next_power_of_two().clamp(16, 64));
        let routing = Routing { sources: source_count * m, experts: expert_count, tile_rows };
        let choice = tile_rows.map_or(expert.clone(), |height| {
            as_one_node(tile_table, &expert, [expert_count, routing.tiles(count), height])
        });

        let stored = Some(weights.t())
            .filter(Weight::is_stored_by_rows)
            .unwrap_or_else(|| weights.t().to_dense().astype(dtype).into());
        let op = Op::Product(Product {
            batch: 1,
            m: count,
            n,
            k,
            format: stored.format(),
            turned: false,
            masked: false,
            routing: Some(routing),
            skips_zeros: false,
        });
        let x = self.astype(if self.dtype().is_float() { self.dtype() } else { dtype });
        device.node(op, &[vec![&x], stored.arrays(), vec![&source, &choice]].concat(), dtype, &shape)
    }
}

/// Deals rows into tiles of one expert each. A row of the result is a tile's expert and then its rows, with
/// `u32::MAX` in the places that are left over.
///
/// Its numbers are fixed, so that the products of one layer have equal tables, which the compiler merges.
fn tile_table(expert_of_row: &Array, [experts, tiles, height]: [usize; 3]) -> Array {
    let (device, rows) = (expert_of_row.device(), expert_of_row.size());
    let (pairs, numbers) = (expert_of_row.sorted_pairs(), device.iota(experts + 1));
    let (order, starts) = (pairs.at(1, 1), pairs.at(1, 0).searchsorted(&numbers, Side::Left).astype(DType::U32));
    // This leaves each expert enough tiles, and at most one empty one, with no dispatch for a running sum.
    let first_tiles = (&starts >> fixed(height.ilog2())) + numbers;

    let (tile, place) = (device.iota(tiles).expand_dims(1), device.iota(1 + height));
    let expert = first_tiles.slice(0, 1..).searchsorted(&tile, Side::Right).astype(DType::U32);
    let position =
        starts.take_trusted(&expert, 0) + (tile - first_tiles.take_trusted(&expert, 0)) * fixed(height) + &place
            - fixed(1);
    let is_used = position.less(starts.slice(0, 1..).take_trusted(&expert, 0));
    let row = is_used.select(order.take_trusted(&position.minimum(fixed(rows - 1)), 0), fixed(u32::MAX));
    place.equal(fixed(0)).select(expert, row)
}
