//! What a guarded device adds: a check of each index, and a report at each exit. `shaders/guards.wgsl` has both.

use crate::ir::{Expr, Function, Kind, Memory, Statement, Type};

/// `bounds` gives the first element of a memory that may be touched, and the end of those.
pub fn add_guards(function: &mut Function, bounds: impl Fn(Memory) -> [Expr; 2]) {
    let guarded =
        |memory, index: &Expr| Expr::call("guarded", [index.clone()].into_iter().chain(bounds(memory)), Type::U32);
    function.rewrite(&mut |expression| match (expression.kind(), expression.operands()) {
        (&Kind::Load(memory), [index]) => Some(Expr::load(memory, guarded(memory, index), expression.ty())),
        _ => None,
    });
    let (is_entry, report) = (function.threads.is_some(), Statement::Call(Expr::call("report", [], Type::U32)));
    function.expand(&mut |statement| {
        if let Statement::Store { memory, index, .. } = statement {
            *index = guarded(*memory, index);
        }
        (is_entry && *statement == Statement::Return(None)).then(|| vec![report.clone(), Statement::Return(None)])
    });
    function.body.extend(is_entry.then_some(report));
}
