//! Keeps drivers from regrouping or folding floats. `shaders/arithmetic.wgsl` says how the barriers work.

use crate::graph::DType;
use crate::ir::{Expr, Function, Kind, Type};

/// Gives each `Round` its instructions, and hides each float constant.
pub fn add_rounding(function: &mut Function) {
    function.rewrite(&mut |expression| match (expression.kind(), expression.operands()) {
        (&Kind::Literal(bits), _) if expression.ty() == Type::F32 => {
            Some(Expr::call("constant", [Expr::literal(bits, Type::U32)], Type::F32))
        }
        (&Kind::Round(dtype), [x]) => Some(rounded(x, dtype)),
        _ => None,
    });
}

fn rounded(x: &Expr, dtype: DType) -> Expr {
    let through = |barrier| Expr::call(barrier, [x.clone()], Type::F32);
    match (dtype, x.kind()) {
        // Its result has the bits of an operand, which has been rounded.
        (_, Kind::Primitive(prim, from)) if dtype.is_float() && *from == dtype && prim.only_selects() => x.clone(),
        (DType::F32, _) => through("opaque"),
        (DType::F16, _) => through("round_f16"),
        (DType::BF16, _) => through("round_bf16"),
        (DType::U8, _) => x & 0xff,
        (DType::Bool | DType::U32 | DType::I32, _) => x.clone(),
    }
}
