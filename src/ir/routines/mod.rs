//! The ways in which threads work together, each written once for every kernel that needs it.

mod prefix;
mod reduce;

pub use prefix::Prefix;
pub use reduce::{Exchange, in_pairs};

use super::Expr;

/// Makes one value of two of the same type, such as their sum.
pub type Combine<'a> = &'a dyn Fn(Expr, Expr) -> Expr;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{Builtin, Code, Function, Type};
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    #[test]
    fn totals_and_running_totals_take_values_of_several_words() {
        let (mut code, thread) = (Code::default(), Expr::builtin(Builtin::Thread));
        let body = code.block(|code| {
            let (own, add) = (Expr::vector(&[thread.clone(), 1.into()]), &|a: Expr, b| a + b);
            for lanes in [None, Some(32)] {
                let (thread, member) = (thread.clone(), thread.clone());
                let exchange = Exchange { threads: 64, members: 64, spacing: 1, thread, member, lanes };
                let start = code.reserve_words(exchange.words(own.ty()));
                assert_eq!(exchange.total(code, own.clone(), add, start, false).ty(), Type::U32.vector(2));
            }
            let start = code.reserve_words(Prefix::words(64, own.ty()));
            Prefix::across(code, [64, 64], &thread, &own, &Expr::vector(&[0.into(), 0.into()]), add, start);
        });
        code.shader.functions.push(Function { name: "main".into(), parameters: Vec::new(), body, threads: Some(64) });
        assert_eq!(code.shader.workgroup_words, 2 * (64 + 64 / 32 + 64 + 64 / 16));
        let module = naga::front::wgsl::parse_str(&code.shader.to_string()).unwrap();
        Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    }
}
