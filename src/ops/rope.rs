//! Rotary position embedding.

use super::operand::fixed;
use crate::{Array, DType, Device, Operand, concatenate};

/// The frequencies and the pairing of a rotary position embedding. Make it once, and use it for every layer.
#[derive(Clone, Debug)]
pub struct Rope {
    frequencies: Array,
    pairs: bool,
    gain: Option<f32>,
}

impl Rope {
    /// Rotates the first `dims` features. Feature `i` is paired with `i + dims / 2`, and turns by
    /// `scale * base^(-2i / dims)` radians for each position.
    #[track_caller]
    pub fn new(device: &Device, dims: usize, base: f64, scale: f64) -> Self {
        assert!(dims.is_multiple_of(2), "rope: cannot pair {dims} features");
        let frequencies = (0..dims / 2).map(|i| (scale * base.powf(-2.0 * i as f64 / dims as f64)) as f32);
        Self::with_frequencies(device.from_vec(frequencies.collect(), [dims / 2]))
    }

    /// Turns pair `i` by `frequencies[i]` radians for each position. With `[batch, pairs]`, each sequence has its own.
    #[track_caller]
    pub fn with_frequencies(frequencies: Array) -> Self {
        assert!(matches!(frequencies.ndim(), 1 | 2), "rope: the frequencies are {frequencies:?}, not a vector");
        Self { frequencies: frequencies.astype(DType::F32), pairs: false, gain: None }
    }

    /// Multiplies the rotated features by `gain`, as YaRN and LongRoPE do.
    pub fn scaled(self, gain: f32) -> Self {
        Self { gain: Some(gain).filter(|&gain| gain != 1.0), ..self }
    }

    /// Pairs feature `2i` with `2i + 1` instead. MLX calls this traditional.
    pub fn pairs(self) -> Self {
        Self { pairs: true, ..self }
    }
}

impl Array {
    /// Rotates the features of `[..., positions, features]`, where the first position is number `offset`.
    ///
    /// The offset is one number, or a vector with one for each position of the first axis, such as a batch.
    ///
    /// Each pair `(a, b)` becomes `(a cos θ - b sin θ, b cos θ + a sin θ)`, with `θ = position * frequency`. It is
    /// elementwise, so it fuses into its neighbours, such as the write to a cache.
    ///
    /// ```
    /// # let gpu = lazuli::Device::new()?;
    /// let rope = lazuli::Rope::new(&gpu, 64, 10_000.0, 1.0);
    /// let keys = gpu.ones([1, 8, 5, 64], lazuli::DType::F32).rope(&rope, 100);
    /// # keys.eval()?;
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    #[track_caller]
    pub fn rope(&self, rope: &Rope, offset: impl Into<Operand>) -> Array {
        self.rope_along(-2, rope, offset)
    }

    /// As [`Array::rope`], with the positions along `axis`, which counts from the end.
    #[track_caller]
    pub(crate) fn rope_along(&self, axis: isize, rope: &Rope, offset: impl Into<Operand>) -> Array {
        let (device, half) = (self.device(), rope.frequencies.dim(-1));
        assert!(
            self.ndim() >= 2 && self.dim(-1) >= 2 * half,
            "rope: {self:?} does not have {} features to rotate",
            2 * half
        );
        let offset = offset.into().resolve("rope", device, DType::F32);
        // An array's first axis goes with this one's, and it ends with `last`.
        let by_sequence = |x: &Array, last: usize| {
            if x.size() == last {
                return x.shaped(&[last]);
            }
            let fits = self.ndim() > 2 && x.dim(0) == self.dim(0) && x.size() == x.dim(0) * last;
            assert!(fits, "rope: {x:?} is not the same for all of {self:?}, nor one for each of its sequences");
            x.shaped(&[&[x.dim(0)], &vec![1; self.ndim() - 2][..], &[last]].concat())
        };
        let steps = device.iota(self.dim(axis)).astype(DType::F32);
        let positions = (axis..-1).fold(steps, |steps, _| steps.expand_dims(-1)) + by_sequence(&offset, 1);
        let (pair_axis, split) = if rope.pairs { (-1, [half, 2]) } else { (-2, [2, half]) };
        let angles = (positions * by_sequence(&rope.frequencies, half)).expand_dims(pair_axis);
        let signs = device.iota(2).equal(fixed(0)).select(fixed(-1.0), fixed(1.0)).expand_dims(-3 - pair_axis);

        let turning = self.slice(-1, ..2 * half);
        let turned = turning.shaped(&turning.shape_with(self.ndim() - 1, &split)).in_f32(|x| {
            let turned = x * angles.cos() + x.flip(pair_axis) * signs * angles.sin();
            rope.gain.map_or(turned.clone(), |gain| turned * gain)
        });
        concatenate(&[turned.shaped(turning.shape()), self.slice(-1, 2 * half..)], -1)
    }
}
