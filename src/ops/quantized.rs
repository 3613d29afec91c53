//! Quantized arrays.

use crate::array::Spec;
use crate::graph::Op;
use crate::quant::{Format, Stored, ggml};
use crate::{Array, DType, Device, Error, Result, Source};
use std::sync::Arc;

/// Values packed in a block [`Format`] along their last axis: a few plain arrays, and the format.
///
/// ```
/// # use lazuli::quant::Format;
/// # let gpu = lazuli::Device::new()?;
/// let w = gpu.linspace(-1.0, 1.0, 8 * 64).reshape([8, 64]);
/// let packed = w.quantize(Format::Affine { bits: 4, group_size: 64 })?;
/// assert_eq!(packed.codes().shape(), [8, 8]);
/// assert!((packed.dequantize() - w).abs().max(..).item::<f32>()? < 0.02);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Quantized {
    format: Format,
    /// The codes, and then the parts in the format's row of the table.
    parts: Vec<Array>,
    transposed: bool,
}

impl Array {
    /// Packs the last axis in `format`, lazily and on the GPU, by the exact rules of MLX or GGML.
    ///
    /// It is an error if the array is not floats, or if its last axis is no multiple of the format's group.
    #[track_caller]
    pub fn quantize(&self, format: Format) -> Result<Quantized> {
        let Some(&width) = self.shape().last().filter(|_| self.dtype().is_float()) else {
            return Err(Error::Invalid(format!("cannot quantize {self:?}: it must be floats, with at least one axis")));
        };
        format.rule(width)?;
        let (device, specs) = (self.device(), specs(format, self.shape(), self.dtype()));
        Ok(Quantized {
            format,
            parts: device.parts(Op::Quantize(format), device.ids([self]), &specs),
            transposed: false,
        })
    }
}

/// The arrays that hold values of `shape`, which were `float` before they were quantized.
fn specs(format: Format, shape: &[usize], float: DType) -> Vec<Spec> {
    let (spec, (&width, rows)) = (format.spec(), shape.split_last().expect("callers check the width"));
    let part = |dtype, len| Spec::new(dtype, &[rows, &[len]].concat());
    let others = spec.parts.iter().map(|&(stored, values)| match stored {
        Stored::Float => part(float, width / values),
        Stored::F16 => part(DType::F16, width / values),
        Stored::U8 => part(DType::U8, width / values),
        Stored::U32 => part(DType::U32, width / values),
    });
    [part(DType::U32, width / 32 * spec.bits)].into_iter().chain(others).collect()
}

/// One of the arrays of a format, taken out of GGML's blocks as it is uploaded.
struct Split {
    blocks: Arc<dyn Source>,
    layout: ggml::Layout,
    part: usize,
    /// The bytes of this array that each block gives.
    share: usize,
}

impl Source for Split {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        const BLOCKS: usize = 2048;
        let (start, Self { share, layout, .. }) = (offset as usize, self);
        let (first, count) = (start / share, (start % share + into.len()).div_ceil(*share));
        // Few enough blocks at a time that they stay in the cache between being read and being split.
        let (mut blocks, mut split) = (vec![0; count.min(BLOCKS) * layout.block_bytes], vec![0; count * share]);
        for (split, first) in split.chunks_mut(BLOCKS * share).zip((first..).step_by(BLOCKS)) {
            let blocks = &mut blocks[..split.len() / share * layout.block_bytes];
            self.blocks.read((first * layout.block_bytes) as u64, blocks)?;
            layout.extract(self.part, blocks, split);
        }
        into.copy_from_slice(&split[start % share..][..into.len()]);
        Ok(())
    }
}

impl Quantized {
    /// Puts together arrays that are already packed, such as those of an MLX checkpoint. It undoes [`Quantized::arrays`].
    ///
    /// For values of `[..., width]`, the codes come first: u32 `[..., width * bits / 32]`, with the first value in the
    /// lowest bits. Scales and biases follow, each `[..., width / group_size]`. Affine formats have floats for both,
    /// FP8 has float scales alone, and mxfp4 has u8 scales alone.
    pub fn from_arrays(format: Format, arrays: Vec<Array>) -> Result<Self> {
        format.check(0)?;
        let packed = Self { format, parts: arrays, transposed: false };
        let expected = || specs(format, &packed.stored_shape(), packed.scales().dtype().floating());
        if packed.parts.get(1).is_none_or(|scales| scales.ndim() == 0)
            || !packed.parts.iter().map(Spec::of).eq(expected())
        {
            return Err(Error::Invalid(format!(
                "the arrays {:?} are not the codes, scales and biases of {format}",
                packed.parts
            )));
        }
        format.check(packed.scales().dim(-1) * format.group_size()).map(|()| packed)
    }

    /// Reads values of `shape` from blocks in GGML's byte layout, when they are first needed.
    ///
    /// `blocks` is a `Vec<u8>` or any other [`Source`]. If it is too short, evaluation fails. GGML has no FP8, so a
    /// block of that is laid out like one of Q8_0: an f32 scale, and then a group of codes.
    pub fn from_ggml(
        device: &Device,
        format: Format,
        blocks: impl Source + 'static,
        shape: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let shape = shape.as_ref();
        let (Some(layout), Some(&width)) = (ggml::layout(format), shape.last()) else {
            return Err(Error::Invalid(format!("GGML has no {format} of shape {shape:?}")));
        };
        format.check(width)?;
        let (blocks, per_block): (Arc<dyn Source>, _) =
            (Arc::new(blocks), specs(format, &[format.spec().block()], DType::F32));
        let parts =
            specs(format, shape, DType::F32).into_iter().zip(per_block).enumerate().map(|(part, (spec, share))| {
                let split = Split { blocks: blocks.clone(), layout, part, share: share.shape[0] * share.dtype.size() };
                device.from_source(split, spec.shape, spec.dtype)
            });
        Ok(Self { format, parts: parts.collect(), transposed: false })
    }

    /// How it is packed.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The packed codes, as u32.
    pub fn codes(&self) -> &Array {
        &self.parts[0]
    }

    /// One scale for each group. For mxfp4 it is an exponent, and for the K formats and IQ4_XS a small factor.
    pub fn scales(&self) -> &Array {
        &self.parts[1]
    }

    /// One bias for each group, if the format stores them as floats.
    pub fn biases(&self) -> Option<&Array> {
        self.parts.get(2).filter(|_| self.scales().dtype().is_float())
    }

    /// The arrays that hold it, for [`Device::eval`].
    pub fn arrays(&self) -> Vec<&Array> {
        self.parts.iter().collect()
    }

    fn stored_shape(&self) -> Vec<usize> {
        let scales = self.scales();
        scales.shape_with(scales.ndim() - 1, &[scales.dim(-1) * self.format.group_size()])
    }

    /// The shape of its values.
    pub fn shape(&self) -> Vec<usize> {
        let mut shape = self.stored_shape();
        if self.transposed {
            let last = shape.len() - 1;
            shape.swap(last, last - 1);
        }
        shape
    }

    /// Whether [`Quantized::t`] has transposed it, so that its arrays run along its other axis.
    pub fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// Transposes each matrix, for use in a product. The packed arrays stay as they are.
    #[track_caller]
    pub fn t(&self) -> Self {
        assert!(self.scales().ndim() >= 2, "t: a quantized vector cannot be transposed");
        Self { transposed: !self.transposed, ..self.clone() }
    }

    /// The values, in the dtype of an affine format's scales, and otherwise in f32.
    #[track_caller]
    pub fn dequantize(&self) -> Array {
        self.unpacked(if matches!(self.format, Format::Affine { .. }) { self.scales().dtype() } else { DType::F32 })
    }

    #[track_caller]
    fn unpacked(&self, dtype: DType) -> Array {
        let values =
            self.codes().device().node(Op::Dequantize(self.format), &self.arrays(), DType::F32, &self.stored_shape());
        if self.transposed { values.t() } else { values }.astype(dtype)
    }

    #[track_caller]
    pub(crate) fn rows(&self, indices: &Array, dtype: DType) -> Array {
        if self.transposed || self.scales().ndim() == 1 {
            return self.unpacked(dtype).take(indices, 0);
        }
        let indices =
            indices.checked(self.codes().dim(0), true, "rows: index {index} is outside a table of {limit} rows");
        Self { parts: self.parts.iter().map(|part| part.take_trusted(&indices, 0)).collect(), ..*self }.unpacked(dtype)
    }
}
