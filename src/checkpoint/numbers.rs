//! Tensors of integers and floats whose width arrays do not have, as 32-bit ones.

use super::convert::derived;
use super::{Tensor, TensorType};
use crate::DType;
use bytemuck::Pod;
use std::fmt::Debug;

impl Tensor {
    /// This tensor as i32, u32 or f32, if its type is another width of one of those. Reading the result is an error if
    /// a value does not fit.
    pub(super) fn in_32_bits(&self, name: &str) -> Option<Self> {
        let TensorType::Other(other) = self.dtype() else { return None };
        Some(match other.as_str() {
            "I8" => self.mapped(name, DType::I32, |x: i8| Some(i32::from(x))),
            "I16" => self.mapped(name, DType::I32, |x: i16| Some(i32::from(x))),
            "U16" => self.mapped(name, DType::U32, |x: u16| Some(u32::from(x))),
            "I64" => self.mapped(name, DType::I32, |x: i64| i32::try_from(x).ok()),
            "U64" => self.mapped(name, DType::U32, |x: u64| u32::try_from(x).ok()),
            "F64" => self.mapped(name, DType::F32, |x: f64| Some(x as f32).filter(|y| y.is_finite() == x.is_finite())),
            _ => return None,
        })
    }

    fn mapped<From: Pod + Debug, To: Pod>(&self, name: &str, dtype: DType, convert: fn(From) -> Option<To>) -> Self {
        let (source, name) = (self.clone(), name.to_owned());
        derived(self.len(), self.shape().to_vec(), dtype, move |range| {
            let too_large =
                |x: From| source.fault(&name, format!("has the value {x:?}, which does not fit in {dtype}"));
            let values = source.elements(range)?.into_iter().map(|x| convert(x).ok_or_else(|| too_large(x)));
            Ok(bytemuck::cast_slice(&values.collect::<Result<Vec<To>, _>>()?).to_vec())
        })
    }
}
