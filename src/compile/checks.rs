//! Numbers the checks of indices, and finds the outputs that depend on each.

use crate::graph::Op;
use crate::plan::{Cause, CheckDependents};
use crate::program::{Program, Role};

/// On a `guarded` device, check 0 is that of the guards, and every output depends on it.
pub fn number_checks(program: &mut Program, guarded: bool) -> CheckDependents {
    let mut dependents = CheckDependents::default();
    let strayed = "a kernel reached element {index}, outside its part of an array";
    let guard = if guarded { dependents.check(strayed.into()) } else { Cause::default() };
    let mut causes: Vec<Cause> = Vec::with_capacity(program.nodes.len());
    for (value, node) in program.nodes.iter().enumerate() {
        let body = matches!(node.op, Op::Loop(_)).then(|| &program.bodies[&value]);
        let sources = node.inputs.iter().chain(body.into_iter().flat_map(|body| body.next.iter().chain(&body.rows)));
        let inherited = sources.fold(Cause::default(), |cause, &source| dependents.either(cause, causes[source]));
        let own = match (&node.op, node.role) {
            (Op::Checked(check), _) => {
                program.checks.insert(value, dependents.checks.len());
                dependents.check(check.message.replace("{limit}", &check.limit.to_string()))
            }
            (_, Role::Buffer(input)) => dependents.input(input),
            _ => Cause::default(),
        };
        causes.push(dependents.either(inherited, own));
    }
    dependents.outputs = program.results.iter().map(|&result| dependents.either(guard, causes[result])).collect();
    dependents
}
