//! FP8 weights as transformers and vLLM store them: E4M3 codes in `P.weight`, and scales in a tensor beside it.
//!
//! A scale belongs to a block of the matrix, a row, or all of it. Here the two tensors become one, in which each group
//! of codes carries its own scale, so that it can be stacked and cut by rows like any other.

use super::convert::derived;
use super::{Files, Tensor, TensorType};
use crate::quant::Format;
use crate::{DType, Result, Source, f16};
use serde_json::Value;
use std::ops::Range;
use std::sync::Arc;

/// What follows the name of the codes in that of their scales. Both are multipliers.
const SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// The ends of the names of scales for activations and caches, which lazuli does not quantize.
const UNUSED: [&str; 7] =
    ["activation_scale", ".input_scale", ".input_scale_ub", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"];

pub fn is_codes(tensor: &Tensor) -> bool {
    matches!(tensor.dtype(), TensorType::Other(name) if name == "F8_E4M3")
}

/// Whether the `quantization_config` of transformers is for FP8 weights that need nothing but their scales.
#[cfg(feature = "lm")]
pub fn describes_fp8(settings: &Value) -> bool {
    let is_unset = |key: &str| settings[key].as_object().is_none_or(|entries| entries.is_empty());
    match settings["quant_method"].as_str() {
        Some("fp8" | "fbgemm_fp8") => true,
        Some("compressed-tensors") => {
            settings["format"] == "float-quantized" && is_unset("transform_config") && is_unset("sparsity_config")
        }
        _ => false,
    }
}

/// The block that a `config.json` gives, in transformers' way or in that of compressed-tensors.
pub fn block_size(config: &Value) -> Option<[usize; 2]> {
    [config, &config["text_config"]].into_iter().find_map(|config| {
        let settings = &config["quantization_config"];
        let groups = settings["config_groups"].as_object().into_iter().flatten();
        let given = groups.map(|group| &group.1["weights"]["block_structure"]).chain([&settings["weight_block_size"]]);
        given.filter_map(|block| serde_json::from_value(block.clone()).ok()).find(|block: &[_; 2]| !block.contains(&0))
    })
}

/// The codes of a stack of matrices, and their scales.
struct Scaled {
    name: String,
    codes: Tensor,
    scales: Tensor,
    /// The rows and columns of one matrix, and of one of its blocks.
    size: [usize; 2],
    block: [usize; 2],
    /// From the scales of one matrix to those of the next. It is 0 if they share them.
    matrix_step: usize,
}

impl Scaled {
    fn new(name: &str, codes: &Tensor, scales: &Tensor, configured: Option<[usize; 2]>) -> Result<Self> {
        let misfit = || codes.fault(name, format!("is {codes:?}, and the scales {scales:?} do not fit it"));
        let (stack, &size) = codes.shape().split_last_chunk().filter(|_| codes.len() > 0).ok_or_else(misfit)?;
        let grid = match scales.shape().strip_prefix(stack) {
            _ if scales.len() == 1 => [1, 1],
            Some([] | [1]) => [1, 1],
            Some(&[rows]) if rows == size[0] => [rows, 1],
            Some(&[rows, columns]) if rows > 0 && columns > 0 => [rows, columns],
            _ => return Err(misfit()),
        };
        let covers = |block: &[usize; 2]| [0, 1].map(|axis| size[axis].div_ceil(block[axis].max(1))) == grid;
        // The last block of an axis may be short, so the shapes alone do not tell how large the others are.
        let is_plain = (grid[0] == 1 || grid[0] == size[0]) && grid[1] == 1;
        let block = match configured.filter(covers) {
            Some(block) => block,
            None if !size[0].is_multiple_of(grid[0]) || !size[1].is_multiple_of(grid[1]) => return Err(misfit()),
            None if is_plain || configured.is_some() => [size[0] / grid[0], size[1] / grid[1]],
            None => return Err(codes.fault(name, "has scales for blocks, and config.json has no weight_block_size")),
        };
        if scales.float_dtype().is_none() && !is_exponents(scales) {
            return Err(codes.fault(name, format!("has the scales {scales:?}, which are not floats")));
        }
        let matrix_step = if scales.len() == 1 { 0 } else { grid[0] * grid[1] };
        Ok(Self { name: name.into(), codes: codes.clone(), scales: scales.clone(), size, block, matrix_step })
    }

    /// The place among the scales of that of the first block of `row`, which counts through the whole stack.
    fn first_scale(&self, row: usize) -> usize {
        row / self.size[0] * self.matrix_step + row % self.size[0] / self.block[0] * self.blocks_across()
    }

    fn blocks_across(&self) -> usize {
        self.size[1].div_ceil(self.block[1])
    }

    /// The codes of some `groups` of `group_size` values, and the scale of each group.
    fn groups(&self, groups: Range<usize>, group_size: usize) -> Result<(Vec<u8>, Vec<f32>)> {
        let codes: Vec<u8> = self.codes.elements(groups.start * group_size..groups.end * group_size)?;
        if codes.iter().fold(false, |found, code| found | (code & 0x7f == 0x7f)) {
            return Err(self.codes.fault(&self.name, "has a value that is NaN"));
        }
        let width = self.size[1];
        let rows = [groups.start, groups.end - 1].map(|group| group * group_size / width);
        let (first, end) = (self.first_scale(rows[0]), self.first_scale(rows[1]) + self.blocks_across());
        let scales = match is_exponents(&self.scales) {
            true => self.scales.elements(first..end)?.into_iter().map(power_of_two).collect(),
            false => self.scales.numbers(first..end)?,
        };
        let scale = |at: usize| scales[self.first_scale(at / width) + at % width / self.block[1] - first];
        Ok((codes, groups.map(|group| scale(group * group_size)).collect()))
    }

    /// In blocks of [`Format::Fp8`], or as f32 if the groups that the kernels take would cross a row or a block.
    fn into_tensor(self) -> Tensor {
        let (shape, len, width) = (self.codes.shape().to_vec(), self.codes.len(), self.size[1]);
        let fits = |&size: &usize| width.is_multiple_of(size) && self.block[1].min(width).is_multiple_of(size);
        let Some(group_size) = [128, 64, 32].into_iter().find(fits) else {
            return derived(len, shape, DType::F32, move |range| {
                let (codes, scales) = self.groups(range, 1)?;
                Ok(codes.into_iter().zip(scales).flat_map(|(code, scale)| (e4m3(code) * scale).to_le_bytes()).collect())
            });
        };
        let (format, bytes) = (Format::Fp8 { group_size }, (len / group_size * (4 + group_size)) as u64);
        Tensor::from_runs(TensorType::Blocks(format), shape, [(Arc::new(Blocks(self, group_size)) as _, 0..bytes)])
    }
}

/// Groups of this many codes, each after its scale.
struct Blocks(Scaled, usize);

impl Source for Blocks {
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let (Self(scaled, group_size), start) = (self, offset as usize);
        let block_bytes = 4 + group_size;
        let groups = start / block_bytes..(start + into.len()).div_ceil(block_bytes);
        let (codes, scales) = scaled.groups(groups, *group_size)?;
        let mut blocks = Vec::with_capacity(scales.len() * block_bytes);
        for (codes, scale) in codes.chunks(*group_size).zip(scales) {
            blocks.extend(scale.to_le_bytes());
            blocks.extend(codes);
        }
        blocks.read((start % block_bytes) as u64, into)
    }
}

/// Whether `scales` are E8M0, which some files label as bytes.
fn is_exponents(scales: &Tensor) -> bool {
    [TensorType::Dense(DType::U8), TensorType::Other("F8_E8M0".into())].contains(scales.dtype())
}

fn power_of_two(exponent: u8) -> f32 {
    if exponent == u8::MAX { f32::NAN } else { 2f64.powi(i32::from(exponent) - 127) as f32 }
}

/// Its bits are moved into place as an f16, which is 2⁸ too small.
fn e4m3(code: u8) -> f32 {
    f16::from_bits(u16::from(code & 0x7f) << 7 | u16::from(code & 0x80) << 8).to_f32() * 256.0
}

impl Files {
    /// The tensor `name` joined with its scales, if it is the codes of an FP8 weight.
    pub(super) fn fp8_weight(&self, name: &str) -> Result<Option<Tensor>> {
        let Some(codes) = self.tensors.get(name).filter(|tensor| is_codes(tensor)) else { return Ok(None) };
        let scales = SCALES.iter().find_map(|ending| self.tensors.get(&format!("{name}{ending}")));
        let scales =
            scales.ok_or_else(|| codes.fault(name, format!("is FP8, and there is no `{name}{}`", SCALES[0])))?;
        Ok(Some(Scaled::new(name, codes, scales, self.fp8_block)?.into_tensor()))
    }

    /// Joins each FP8 weight with its scales, and drops the scales of activations. Nothing is read.
    ///
    /// [`Checkpoint::weights`](super::Checkpoint::weights) does this. Do it yourself before you rename, stack or cut
    /// tensors. The result can be loaded, but not saved.
    pub fn join_fp8_scales(mut self) -> Result<Self> {
        let joined = self.tensors.keys().filter_map(|name| Some((name.clone(), self.fp8_weight(name).transpose()?)));
        let joined = Vec::from_iter(joined);
        let is_scale = |name: &str| {
            let mut owners = SCALES.iter().filter_map(|ending| self.tensors.get(name.strip_suffix(ending)?));
            owners.any(is_codes) || !joined.is_empty() && UNUSED.iter().any(|ending| name.ends_with(ending))
        };
        self.tensors = self.tensors.clone().into_iter().filter(|(name, _)| !is_scale(name)).collect();
        for (name, tensor) in joined {
            self.tensors.insert(name, tensor?);
        }
        Ok(self)
    }
}
