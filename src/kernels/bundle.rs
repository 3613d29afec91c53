//! Several small kernels that do not need each other, in one dispatch. Each has workgroups of its own.

use super::{Builder, KernelGenerator, Launch};
use crate::ir::{Block, Builtin, Expr, Function, Kind, Statement};
use std::ops::Range;

/// Generated kernels, whose workgroups have the same number of threads. It is one unit.
pub struct Bundle<'a>(pub Vec<Box<dyn KernelGenerator + 'a>>);

/// One kernel of a bundle.
struct Member {
    /// What was its entry point.
    main: Function,
    /// The first of the dispatch's workgroups that it has.
    start: Expr,
}

/// Fits the `functions` of member `number` in with the others: they get names of their own, and count workgroups from
/// `start`.
fn set_apart(functions: &mut [Function], number: usize, start: &Expr) {
    let names = Vec::from_iter(functions.iter().map(|function| function.name.clone()));
    let renamed = |name: &str| format!("member{number}_{name}");
    for function in functions {
        function.name = renamed(&function.name);
        function.rewrite(&mut |expression| match expression.kind() {
            Kind::Builtin(Builtin::Workgroup) => Some(expression - start),
            Kind::Call(name) if names.iter().any(|own| own == name) => {
                Some(Expr::call(renamed(name), expression.operands().to_vec(), expression.ty()))
            }
            _ => None,
        });
    }
}

impl KernelGenerator for Bundle<'_> {
    fn units(&self) -> usize {
        1
    }

    fn write(&self, b: &mut Builder, _: Range<usize>) -> Launch {
        let (mut members, mut launches, mut helpers) = (Vec::new(), Vec::<Launch>::new(), Vec::new());
        let mut workgroup_words = 0;
        for (number, kernel) in self.0.iter().enumerate() {
            let start = b.runtime_u32(launches.iter().map(|launch| launch.workgroups).sum());
            launches.push(kernel.write(b, 0..kernel.units()));
            // A workgroup runs only one member, so all can use the same memory.
            workgroup_words = workgroup_words.max(std::mem::take(&mut b.code.shader.workgroup_words));
            let mut functions = std::mem::take(&mut b.code.shader.functions);
            set_apart(&mut functions, number, &start);
            members.push(Member { main: functions.pop().expect("a kernel ends with its entry point"), start });
            helpers.extend(functions);
        }
        (b.code.shader.functions, b.code.shader.workgroup_words) = (helpers, workgroup_words);

        let threads = members[0].main.threads.expect("it is an entry point");
        let choose = |earlier: Block, Member { main, start }: Member| {
            assert_eq!(main.threads, Some(threads), "the members of a bundle have equal workgroups");
            let condition = Expr::builtin(Builtin::Workgroup).at_least(start);
            if earlier.is_empty() {
                main.body
            } else {
                vec![Statement::If { condition, then: main.body, otherwise: earlier }]
            }
        };
        b.entry_point(threads, |b| b.code.statements().extend(members.into_iter().fold(Block::new(), choose)));
        Launch {
            label: Vec::from_iter(launches.iter().map(|launch| launch.label.as_str())).join(" + "),
            workgroups: launches.iter().map(|launch| launch.workgroups).sum(),
            work: launches.iter().map(|launch| launch.work).sum(),
            iterations: launches.iter().map(|launch| launch.iterations).fold(0, u64::max),
        }
    }
}
