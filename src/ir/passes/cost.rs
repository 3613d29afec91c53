//! Counts the instructions and the loop iterations of one thread.

use crate::ir::{Expr, Kind, Statement};

/// Larger counts are all too large, and stay so in a product.
const MOST: u64 = 1 << 40;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// A rough count, which leaves out the functions that are called.
    pub instructions: u64,
    /// An exact bound, as an adapter that caps iterations counts them.
    pub iterations: u64,
    /// The loop statements.
    pub loops: u64,
}

fn instructions(expression: &Expr) -> u64 {
    let own = match expression.kind() {
        Kind::Primitive(prim, _) => prim.cost() as u64,
        Kind::Load(_) | Kind::Convert => 1,
        Kind::Call(name) if matches!(&**name, "fma" | "checked") => 2,
        _ => 0,
    };
    own + expression.operands().iter().map(instructions).sum::<u64>()
}

pub fn cost(block: &[Statement]) -> Cost {
    let mut total = Cost::default();
    for statement in block {
        let (expressions, blocks) = statement.parts();
        let is_named = matches!(statement, Statement::Let(..));
        total.instructions += u64::from(is_named) + expressions.into_iter().flatten().map(instructions).sum::<u64>();
        // How often its blocks run at most, and how many loops it is printed as.
        let (trips, loops) = match *statement {
            Statement::For { most_trips, unroll, .. } => (most_trips, 1 + u64::from(unroll > 1)),
            Statement::While { most_trips, .. } => (most_trips, 1),
            _ => (1, 0),
        };
        for inner in blocks.into_iter().flatten().map(|block| cost(block)) {
            total.instructions += inner.instructions.saturating_mul(trips).min(MOST);
            total.iterations += (inner.iterations + loops.min(1)).saturating_mul(trips).min(MOST);
            // The pass that leaves a loop counts too. It runs the body once more with no thread active, and so counts
            // one for each loop inside.
            total.iterations += loops * (1 + inner.loops);
            total.loops += loops + inner.loops;
        }
    }
    total
}
