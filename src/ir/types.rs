//! The types of values in registers.

use crate::graph::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    Bool,
    U16,
    I16,
    U32,
    I32,
    F32,
}

/// A scalar, a vector of `width` of them, or an array of either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub scalar: Scalar,
    pub width: u8,
    pub array_len: Option<u16>,
}

impl Type {
    pub const BOOL: Self = Self::new(Scalar::Bool);
    pub const U32: Self = Self::new(Scalar::U32);
    pub const I32: Self = Self::new(Scalar::I32);
    pub const F32: Self = Self::new(Scalar::F32);

    pub const fn new(scalar: Scalar) -> Self {
        Self { scalar, width: 1, array_len: None }
    }

    /// What holds an element of `dtype` between loading and storing.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::BOOL,
            DType::U8 | DType::U32 => Self::U32,
            DType::I32 => Self::I32,
            DType::F16 | DType::BF16 | DType::F32 => Self::F32,
        }
    }

    pub fn vector(self, width: usize) -> Self {
        Self { width: width as u8, ..self }
    }

    pub fn array(self, len: usize) -> Self {
        Self { array_len: Some(len as u16), ..self }
    }

    /// The type and the number of its parts, if it is a vector or an array.
    pub fn parts(self) -> Option<(Self, usize)> {
        match self.array_len {
            Some(len) => Some((Self { array_len: None, ..self }, len.into())),
            None => (self.width > 1).then_some((Self::new(self.scalar), self.width.into())),
        }
    }

    /// The words of workgroup memory that hold it.
    pub fn words(self) -> usize {
        usize::from(self.width) * usize::from(self.array_len.unwrap_or(1))
    }
}
