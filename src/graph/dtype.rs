//! Element types.

use std::fmt;

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// True or false, in one byte.
    Bool,
    /// 8-bit unsigned integer.
    U8,
    /// 32-bit unsigned integer.
    U32,
    /// 32-bit signed integer.
    I32,
    /// IEEE half precision.
    F16,
    /// bfloat16: the range of f32 with 8 bits of precision.
    BF16,
    /// IEEE single precision.
    F32,
}

impl DType {
    /// Bytes in one element, on every adapter.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
        }
    }

    /// Whether this is f16, bf16 or f32.
    pub fn is_float(self) -> bool {
        self >= Self::F16
    }

    /// Whether this is u8, u32 or i32.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::U8 | Self::U32 | Self::I32)
    }

    /// The dtype in which two others are combined. There is none for i32 with u32: no dtype here holds both.
    pub fn promote(self, other: Self) -> Option<Self> {
        match (self.min(other), self.max(other)) {
            (Self::U32, Self::I32) => None,
            (Self::F16, Self::BF16) => Some(Self::F32),
            (_, wider) => Some(wider),
        }
    }

    /// This dtype if it is a float, and otherwise f32.
    pub(crate) fn floating(self) -> Self {
        if self.is_float() { self } else { Self::F32 }
    }

    /// The dtype in which sums of this one accumulate.
    pub(crate) fn accumulator(self) -> Self {
        match self {
            Self::Bool => Self::I32,
            Self::U8 | Self::U32 => Self::U32,
            Self::I32 => Self::I32,
            Self::F16 | Self::BF16 | Self::F32 => Self::F32,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The type of a value in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub dtype: DType,
    pub len: usize,
}

impl Type {
    /// The type of an operation with several outputs, which has no value of its own.
    pub const TUPLE: Self = Self::new(DType::U8, 1);

    pub const fn new(dtype: DType, len: usize) -> Self {
        Self { dtype, len }
    }

    pub fn bytes(self) -> u64 {
        (self.len as u64).saturating_mul(self.dtype.size() as u64)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.len)
    }
}
