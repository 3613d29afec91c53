//! The Rust types that match each dtype.

use crate::{DType, bf16, f16};

/// A Rust type that an array can be made from and read into: `f32`, [`f16`](struct@f16), [`bf16`], `i32`, `u32`, `u8` or `bool`.
#[diagnostic::on_unimplemented(note = "arrays hold f32, f16, bf16, i32, u32, u8 or bool. There are no 64-bit types")]
pub trait Element: sealed::Bytes + Send + Sync {
    /// The dtype of an array of these.
    const DTYPE: DType;
}

mod sealed {
    pub trait Bytes: bytemuck::NoUninit {
        #[doc(hidden)]
        fn extend(values: &mut Vec<Self>, bytes: &[u8]);
    }
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Bytes for $type {
            fn extend(values: &mut Vec<Self>, bytes: &[u8]) {
                values.extend_from_slice(bytemuck::cast_slice(bytes));
            }
        }
    )*};
}

elements!(f32: F32, f16: F16, bf16: BF16, i32: I32, u32: U32, u8: U8);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Bytes for bool {
    fn extend(values: &mut Vec<Self>, bytes: &[u8]) {
        values.extend(bytes.iter().map(|&byte| byte != 0));
    }
}
