//! Arrays and plain numbers as operands: their common dtype and shape.

use crate::array::Data;
use crate::graph::Op;
use crate::{Array, DType, Device, bf16, f16};

/// An array or a plain number. Operations take anything that converts into one.
///
/// A number takes the dtype of the array that it meets, as in NumPy: `halves * 0.5` is still f16, and `bytes + 1`
/// still u8. A float meeting integers gives f32. Numbers are passed to shaders when they run, so changing one compiles
/// nothing.
#[derive(Clone, Debug)]
pub struct Operand(pub(crate) Kind);

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Array(Array),
    Number(Number),
    /// A number of the library's own, which is fixed in the shader.
    Fixed(Number),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Bool(bool),
    Integer(i128),
    Float(f64),
}

impl From<Array> for Operand {
    fn from(array: Array) -> Self {
        Self(Kind::Array(array))
    }
}

impl From<&Array> for Operand {
    fn from(array: &Array) -> Self {
        Self(Kind::Array(array.clone()))
    }
}

macro_rules! numbers {
    ($($type:ty: $number:ident($convert:expr)),*) => {$(
        impl From<$type> for Operand {
            fn from(number: $type) -> Self {
                Self(Kind::Number(Number::$number($convert(number))))
            }
        }
    )*};
}

numbers! {
    bool: Bool(bool::from), u8: Integer(i128::from), i32: Integer(i128::from), u32: Integer(i128::from),
    usize: Integer(|n| n as i128), f16: Float(f64::from), bf16: Float(f64::from), f32: Float(f64::from), f64: Float(f64::from)
}

/// A constant that is part of an operation's definition, and so may be compiled into its shader.
pub(crate) fn fixed(number: impl Into<Operand>) -> Operand {
    match number.into().0 {
        Kind::Number(number) => Operand(Kind::Fixed(number)),
        other => Operand(other),
    }
}

impl Number {
    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Bool(bit) => f64::from(bit),
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// The bits of the register that holds this as a `dtype`.
    #[track_caller]
    pub(crate) fn bits(self, operation: &str, dtype: DType) -> u32 {
        let float = self.to_f64();
        let integer = match self {
            Self::Bool(bit) => Some(bit.into()),
            Self::Integer(integer) => Some(integer),
            Self::Float(float) => (float.fract() == 0.0).then_some(float as i128),
        };
        let bits = match dtype {
            DType::F32 => Some((float as f32).to_bits()),
            DType::F16 => Some(f16::from_f64(float).to_f32().to_bits()),
            DType::BF16 => Some(bf16::from_f64(float).to_f32().to_bits()),
            DType::Bool => Some(u32::from(float != 0.0)),
            DType::U8 => integer.and_then(|n| u8::try_from(n).ok()).map(u32::from),
            DType::U32 => integer.and_then(|n| u32::try_from(n).ok()),
            DType::I32 => integer.and_then(|n| i32::try_from(n).ok()).map(i32::cast_unsigned),
        };
        let Some(bits) = bits else { panic!("{operation}: {float} does not fit in {dtype}") };
        bits
    }
}

impl Operand {
    pub(crate) fn array(&self) -> Option<&Array> {
        if let Kind::Array(array) = &self.0 { Some(array) } else { None }
    }

    /// This as an array of `dtype`. A number has no axes.
    #[track_caller]
    pub(crate) fn resolve(&self, operation: &str, device: &Device, dtype: DType) -> Array {
        match &self.0 {
            Kind::Array(array) => array.astype(dtype),
            Kind::Number(number) => device.leaf(Data::Scalar(number.bits(operation, dtype)), dtype, &[]),
            Kind::Fixed(number) => device.node(Op::Const(number.bits(operation, dtype)), &[], dtype, &[]),
        }
    }
}

/// The dtype in which `operands` are combined.
#[track_caller]
pub(crate) fn common_dtype(operation: &str, operands: &[Operand]) -> DType {
    let mut dtype = DType::Bool;
    for array in operands.iter().filter_map(Operand::array) {
        let Some(both) = dtype.promote(array.dtype()) else {
            panic!("{operation}: no dtype holds both i32 and u32, so cast one")
        };
        dtype = both;
    }
    operands.iter().fold(dtype, |dtype, operand| match operand.0 {
        Kind::Number(Number::Float(_)) | Kind::Fixed(Number::Float(_)) => dtype.floating(),
        Kind::Number(Number::Integer(_)) | Kind::Fixed(Number::Integer(_)) if dtype == DType::Bool => DType::I32,
        _ => dtype,
    })
}

/// The shape that all of `shapes` broadcast to.
#[track_caller]
pub(crate) fn common_shape(operation: &str, shapes: &[&[usize]]) -> Vec<usize> {
    let mut common = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        for (common, &size) in common.iter_mut().rev().zip(shape.iter().rev()) {
            assert!(
                size == *common || size == 1 || *common == 1,
                "{operation}: the shapes {} do not broadcast",
                Vec::from_iter(shapes.iter().map(|shape| format!("{shape:?}"))).join(" and ")
            );
            if size != 1 {
                *common = size;
            }
        }
    }
    common
}
