//! Keeps drivers from regrouping or folding floats. `shaders/arithmetic.wgsl` says how the barriers work.

use crate::graph::DType;
use crate::ir::{Expr, Function, Kind, Type};

/// Gives each `Round` its instructions, and hides each float constant. If the adapter `rounds_halves`, it does that.
pub fn add_rounding(function: &mut Function, rounds_halves: bool) {
    let f16_bits = if rounds_halves { "converted_f16_bits" } else { "f16_bits" };
    function.rewrite(&mut |expression| match (expression.kind(), expression.operands()) {
        (&Kind::Literal(bits), _) if expression.ty() == Type::F32 => {
            Some(Expr::call("constant", [Expr::literal(bits, Type::U32)], Type::F32))
        }
        (&Kind::Round(dtype), [x]) => Some(rounded(x, dtype, f16_bits)),
        (Kind::Call(name), [x]) if name == "f16_bits" => Some(Expr::call(f16_bits, [x.clone()], Type::U32)),
        _ => None,
    });
}

fn rounded(x: &Expr, dtype: DType, f16_bits: &'static str) -> Expr {
    let through = |barrier| Expr::call(barrier, [x.clone()], Type::F32);
    match (dtype, x.kind()) {
        // Its result has the bits of an operand, which has been rounded.
        (_, Kind::Primitive(prim, from)) if dtype.is_float() && *from == dtype && prim.only_selects() => x.clone(),
        (DType::F32, _) => through("opaque"),
        (DType::F16, _) => Expr::call("f16_at", [Expr::call(f16_bits, [x.clone()], Type::U32), 0.into()], Type::F32),
        (DType::BF16, _) => through("round_bf16"),
        (DType::U8, _) => x & 0xff,
        (DType::Bool | DType::U32 | DType::I32, _) => x.clone(),
    }
}
