//! Quantized arrays.

use crate::array::Spec;
use crate::graph::Op;
use crate::quant::{Format, ggml};
use crate::{Array, DType, Device, Error, Result};

/// Values packed in a block [`Format`] along their last axis: a few plain arrays, and the format.
///
/// ```
/// # use lazuli::quant::Format;
/// # let gpu = lazuli::Device::new()?;
/// let w = gpu.linspace(-1.0, 1.0, 8 * 64).reshape([8, 64]);
/// let packed = w.quantize(Format::Affine { bits: 4, group_size: 64 })?;
/// assert_eq!(packed.codes().shape(), [8, 8]);
/// assert!((packed.dequantize() - w).abs().max(..).item::<f32>()? < 0.02);
/// # lazuli::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Quantized {
    format: Format,
    /// Codes, scales and, if the format has them, biases.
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
        format.check(width)?;
        let (spec, device) = (format.spec(), self.device());
        let part = |dtype, values| Spec::new(dtype, &self.shape_with(self.ndim() - 1, &[width / values]));
        let mut parts = vec![part(DType::U32, spec.codes_per_word())];
        match spec.zero {
            Some(_) => parts.push(part(DType::F16, spec.group_size)),
            None => parts.resize(3, part(self.dtype(), spec.group_size)),
        }
        Ok(Quantized {
            format,
            parts: device.parts(Op::Quantize(format), device.ids([self]), &parts),
            transposed: false,
        })
    }
}

impl Quantized {
    /// Puts together arrays that are already packed, such as those of an MLX checkpoint.
    ///
    /// For values of `[..., width]`, `codes` is u32 `[..., width * bits / 32]` with the first value in the lowest bits,
    /// and `scales` and `biases` are floats of `[..., width / group_size]`. Q4_0 has no biases.
    pub fn from_parts(format: Format, codes: Array, scales: Array, biases: Option<Array>) -> Result<Self> {
        let spec = format.spec();
        let width = scales.shape().last().map_or(0, |groups| groups.saturating_mul(spec.group_size));
        format.check(width)?;
        let fits = scales.ndim() > 0
            && scales.dtype().is_float()
            && (codes.dtype(), codes.shape())
                == (DType::U32, &scales.shape_with(scales.ndim() - 1, &[width / spec.codes_per_word()]))
            && biases.as_ref().map(Spec::of) == spec.zero.is_none().then(|| Spec::of(&scales));
        if !fits {
            return Err(Error::Invalid(format!(
                "the codes {codes:?}, scales {scales:?} and biases {biases:?} are not {format}"
            )));
        }
        Ok(Self { format, parts: [codes, scales].into_iter().chain(biases).collect(), transposed: false })
    }

    /// Reads values of `shape` from blocks in GGML's byte layout.
    pub fn from_ggml(device: &Device, format: Format, blocks: &[u8], shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let (Format::Q4_0, Some((&width, rows))) = (format, shape.split_last()) else {
            return Err(Error::Invalid(format!("GGML has no {format} of shape {shape:?}")));
        };
        format.check(width)?;
        let groups = width / format.group_size();
        if rows.iter().chain(&[ggml::Q4_0_BYTES]).try_fold(groups, |bytes, &size| bytes.checked_mul(size))
            != Some(blocks.len())
        {
            return Err(Error::Invalid(format!("{} bytes are not {format} of shape {shape:?}", blocks.len())));
        }
        let (codes, scales) = ggml::split_q4_0(blocks);
        let codes = device.from_vec(codes, [rows, &[width / format.spec().codes_per_word()]].concat());
        Self::from_parts(format, codes, device.from_vec(scales, [rows, &[groups]].concat()), None)
    }

    /// How it is packed.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The packed codes, as u32.
    pub fn codes(&self) -> &Array {
        &self.parts[0]
    }

    /// One scale for each group.
    pub fn scales(&self) -> &Array {
        &self.parts[1]
    }

    /// One bias for each group, if the format has them.
    pub fn biases(&self) -> Option<&Array> {
        self.parts.get(2)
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

    pub(crate) fn is_transposed(&self) -> bool {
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
        self.unpacked(self.biases().map_or(DType::F32, Array::dtype))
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
