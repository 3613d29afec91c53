//! Parts a function's loads from its arithmetic.
//!
//! A thread waits for memory at the first use of a word. A kernel that calls the loads in one trip of its loop, and the
//! rest in the next, has other work to do meanwhile.

use crate::ir::{Code, Expr, Function, Kind, Statement, Type};
use indexmap::IndexSet;

/// Splits a function whose parameters and loads are all u32, and in which no address depends on a load.
///
/// The first half has its parameters, and gives them and all that it loads as an array of words. The second takes that
/// array, and gives the function's result. Both keep its name.
pub fn split_loads(code: &mut Code, mut function: Function) -> [Function; 2] {
    let mut kept = IndexSet::<Expr>::from_iter(function.parameters.iter().cloned());
    function
        .visit(&mut |expression| kept.extend(matches!(expression.kind(), Kind::Load(_)).then(|| expression.clone())));

    let mut loads = function.clone();
    loads.body.pop();
    loads.body.push(Statement::Return(Some(Expr::array(&Vec::from_iter(kept.iter().cloned())))));

    let words = code.local("words", Type::U32.array(kept.len()));
    function.rewrite(&mut |expression| {
        matches!(expression.kind(), Kind::Load(_))
            .then(|| words.part(kept.get_index_of(expression).expect("it was kept")))
    });
    let parameters = std::mem::replace(&mut function.parameters, vec![words.clone()]).into_iter().enumerate();
    function.body.splice(..0, parameters.map(|(number, parameter)| Statement::Let(parameter, words.part(number))));
    [loads, function]
}
