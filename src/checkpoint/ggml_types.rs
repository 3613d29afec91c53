//! The types that a tensor of a GGUF file may have.

use super::TensorType;
use crate::DType;
use crate::quant::Format;

/// The type that has this `number`, and the values and the bytes in one of its blocks.
pub fn by_number(number: u32) -> Option<(TensorType, u64, u64)> {
    let dense = |dtype: DType| Some((TensorType::Dense(dtype), 1, dtype.size() as u64));
    let other = |name: &str, values, bytes| Some((TensorType::Other(name.into()), values, bytes));
    let blocks = |format: Format| {
        let values = format.spec().block() as u64;
        Some((TensorType::Blocks(format), values, format.ggml_bytes(values)?))
    };
    match number {
        0 => dense(DType::F32),
        1 => dense(DType::F16),
        2 => blocks(Format::Q4_0),
        3 => blocks(Format::Q4_1),
        6 => blocks(Format::Q5_0),
        7 => blocks(Format::Q5_1),
        8 => blocks(Format::Q8_0),
        9 => other("Q8_1", 32, 36),
        10 => blocks(Format::Q2_K),
        11 => blocks(Format::Q3_K),
        12 => blocks(Format::Q4_K),
        13 => blocks(Format::Q5_K),
        14 => blocks(Format::Q6_K),
        15 => other("Q8_K", 256, 292),
        16 => other("IQ2_XXS", 256, 66),
        17 => other("IQ2_XS", 256, 74),
        18 => other("IQ3_XXS", 256, 98),
        19 => other("IQ1_S", 256, 50),
        20 => blocks(Format::IQ4_NL),
        21 => other("IQ3_S", 256, 110),
        22 => other("IQ2_S", 256, 82),
        23 => blocks(Format::IQ4_XS),
        24 => other("I8", 1, 1),
        25 => other("I16", 1, 2),
        26 => dense(DType::I32),
        27 => other("I64", 1, 8),
        28 => other("F64", 1, 8),
        29 => other("IQ1_M", 256, 56),
        30 => dense(DType::BF16),
        34 => other("TQ1_0", 256, 54),
        35 => other("TQ2_0", 256, 66),
        39 => blocks(Format::Mxfp4),
        40 => other("NVFP4", 64, 36),
        41 => other("Q1_0", 128, 18),
        _ => None,
    }
}
