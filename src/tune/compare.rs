//! Comparing the results of a kernel with those of the portable one.

use crate::{Array, DType, Result};

/// The elements of a result, and the dtype that they were rounded to.
pub struct Values(Vec<f32>, DType);

pub fn read(result: &Array) -> Result<Values> {
    Ok(Values(result.astype(DType::F32).to_vec()?, result.dtype()))
}

/// What is wrong with `results`, if they are not the `wanted` ones but for rounding.
pub fn disagreement(results: &[Values], wanted: &[Values]) -> Option<String> {
    results.iter().zip(wanted).find_map(|(Values(got, dtype), Values(want, _))| {
        let peak = want.iter().fold(0.0, |peak, x| x.abs().max(peak));
        let bound = peak * if *dtype == DType::F32 { 1e-4 } else { 1e-2 };
        let (got, want) = got.iter().zip(want).find(|(got, want)| (*got - *want).abs() > bound || got.is_nan())?;
        Some(format!("it gave {got}, and the portable kernel {want}"))
    })
}
