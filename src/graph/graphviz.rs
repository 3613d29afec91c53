//! Functions as pictures.

use super::{Callee, Composite, Function, Op, Trips};
use std::fmt::{self, Write};

impl Function {
    /// The graph in Graphviz's language, with the body of each loop and call in a box.
    pub fn to_graphviz(&self) -> String {
        let mut text = "digraph {\n".to_owned();
        self.draw(&mut text, "n").expect("a string takes anything");
        text + "}\n"
    }

    fn draw(&self, text: &mut String, prefix: &str) -> fmt::Result {
        for (index, node) in self.nodes.iter().enumerate() {
            let (name, rings) = (format!("{prefix}{index}"), 1 + usize::from(self.results.contains(&index)));
            let ty = if node.op.has_parts() { String::new() } else { format!("\n{}", node.ty) };
            writeln!(text, "{name} [label={:?}, peripheries={rings}];", label(&node.op) + &ty)?;
            node.inputs.iter().try_for_each(|input| writeln!(text, "{prefix}{input} -> {name};"))?;
            if let Some(body) = node.callee() {
                writeln!(text, "subgraph cluster_{name} {{")?;
                body.draw(text, &format!("{name}_"))?;
                writeln!(text, "}}")?;
                body.results
                    .iter()
                    .try_for_each(|result| writeln!(text, "{name}_{result} -> {name} [style=dashed];"))?;
            }
        }
        Ok(())
    }
}

fn label(op: &Op) -> String {
    match op {
        Op::Elementwise(prim) => format!("{prim:?}"),
        Op::Reduce(reduce) => format!("{:?}", reduce.kind),
        Op::Part(part) => format!("Part {part}"),
        Op::Custom(custom) => custom.name.clone(),
        Op::Call(_, Callee::Composite(composite)) => match &**composite {
            Composite::LinearAlgebra(kind) => first_word(kind),
            other => first_word(other),
        },
        Op::Call(..) => "Call".into(),
        Op::Loop(repeated) => match repeated.trips {
            Trips::Counted { steps, .. } => format!("Loop of {steps} steps"),
            Trips::IF => "If".into(),
            Trips::While { .. } => "While".into(),
        },
        other => first_word(other),
    }
}

fn first_word(of: &impl fmt::Debug) -> String {
    format!("{of:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}
