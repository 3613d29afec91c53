//! Prints the IR as WGSL.

use super::{Builtin, Expr, Function, Kind, Local, Memory, Operator, Scalar, Shader, Statement, Type};
use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

/// A storage buffer of a shader.
pub struct Binding {
    /// Its name, if a file of `shaders/` uses it.
    pub name: Option<&'static str>,
    pub element: Type,
    pub is_written: bool,
    pub is_atomic: bool,
}

/// What a shader is given. Its parameters are vectors of four words, which come after the bindings if `is_uniform`.
pub struct Interface<'a> {
    pub bindings: &'a [Binding],
    pub param_vectors: usize,
    pub is_uniform: bool,
}

impl Display for Interface<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "struct Params {{")?;
        (0..self.param_vectors).try_for_each(|number| write!(f, " w{number}: vec4u,"))?;
        match self.is_uniform {
            true => writeln!(f, " }}\n@group(0) @binding({}) var<uniform> params: Params;", self.bindings.len())?,
            false => writeln!(f, " }}\nvar<immediate> params: Params;")?,
        }
        for (number, Binding { name, element, is_written, is_atomic }) in self.bindings.iter().enumerate() {
            let name = name.map_or_else(|| Memory::Binding(number).to_string(), str::to_owned);
            let access = if *is_written { "read_write" } else { "read" };
            let element = if *is_atomic { format!("atomic<{element}>") } else { element.to_string() };
            writeln!(f, "@group(0) @binding({number}) var<storage, {access}> {name}: array<{element}>;")?;
        }
        Ok(())
    }
}

impl Display for Shader {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.workgroup_words > 0 {
            writeln!(f, "var<workgroup> {}: array<u32, {}>;", Memory::Workgroup, self.workgroup_words)?;
        }
        if self.private_words > 0 {
            writeln!(f, "var<private> {}: array<u32, {}>;", Memory::Private, self.private_words)?;
        }
        self.privates.iter().try_for_each(|variable| writeln!(f, "var<private> {variable}: {};", variable.ty()))?;
        self.functions.iter().try_for_each(|function| function.fmt(f))
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(threads) = self.threads {
            writeln!(f, "@compute @workgroup_size({threads})")?;
        }
        write!(f, "fn {}(", self.name)?;
        self.parameters.iter().try_for_each(|parameter| write!(f, "{parameter}: {}, ", parameter.ty()))?;
        for builtin in self.threads.map(|_| builtins(self)).into_iter().flatten() {
            f.write_str(match builtin {
                Builtin::Workgroup => "@builtin(workgroup_id) group: vec3u, ",
                Builtin::Thread => "@builtin(local_invocation_index) thread: u32, ",
                Builtin::Subgroup => "@builtin(subgroup_id) subgroup: u32, ",
                Builtin::Subgroups => "@builtin(num_subgroups) subgroups: u32, ",
                Builtin::SubgroupSize => "@builtin(subgroup_size) subgroupsize: u32, ",
                Builtin::Lane => "@builtin(subgroup_invocation_id) lane: u32, ",
            })?;
        }
        match self.body.last() {
            Some(Statement::Return(Some(result))) => writeln!(f, ") -> {} {{", result.ty())?,
            _ => writeln!(f, ") {{")?,
        }
        block(f, &self.body, 1)?;
        writeln!(f, "}}")
    }
}

/// Only those that are used are declared, since those of subgroups need a feature.
fn builtins(function: &Function) -> BTreeSet<Builtin> {
    let mut used = BTreeSet::new();
    function.visit(&mut |expression| {
        used.extend(if let Kind::Builtin(builtin) = expression.kind() { Some(*builtin) } else { None })
    });
    used
}

fn block(f: &mut Formatter<'_>, statements: &[Statement], depth: usize) -> fmt::Result {
    let indent = 4 * depth;
    let inner = |f: &mut Formatter<'_>, head: fmt::Arguments, body: &[Statement], tail: fmt::Arguments| {
        writeln!(f, "{:indent$}{head}{{", "")?;
        block(f, body, depth + 1)?;
        writeln!(f, "{:indent$}}}{tail}", "")
    };
    let (nothing, line) =
        (format_args!(""), |f: &mut Formatter<'_>, text: fmt::Arguments| writeln!(f, "{:indent$}{text}", ""));
    statements.iter().try_for_each(|statement| match statement {
        Statement::Let(name, value) => line(f, format_args!("let {name} = {value};")),
        Statement::Declare(name, value) => line(f, format_args!("var {name}: {} = {value};", name.ty())),
        Statement::Assign(name, value) => line(f, format_args!("{name} = {value};")),
        Statement::Store { memory, index, value, mask: None } => line(f, format_args!("{memory}[{index}] = {value};")),
        Statement::Store { memory, index, value, mask: Some(mask) } => {
            line(f, format_args!("atomicAnd(&{memory}[{index}], ~{} | {});", Operand(mask), Operand(value)))?;
            line(f, format_args!("atomicOr(&{memory}[{index}], {value});"))
        }
        Statement::Call(call) => line(f, format_args!("{call};")),
        Statement::If { condition, then, otherwise } => {
            inner(f, format_args!("if {condition} "), then, nothing)?;
            if otherwise.is_empty() { Ok(()) } else { inner(f, format_args!("else "), otherwise, nothing) }
        }
        Statement::For { counter, count, unroll, body, .. } => {
            line(f, format_args!("var {counter} = 0u;"))?;
            if *unroll > 1 {
                line(f, format_args!("while {} - {counter} >= {unroll}u {{", Operand(count)))?;
                (0..*unroll).try_for_each(|_| inner(f, nothing, body, format_args!(" {counter}++;")))?;
                line(f, format_args!("}}"))?;
            }
            inner(f, format_args!("for (; {counter} < {}; {counter}++) ", Operand(count)), body, nothing)
        }
        Statement::While { condition, body, .. } => inner(f, format_args!("while {condition} "), body, nothing),
        Statement::Barrier => line(f, format_args!("workgroupBarrier();")),
        Statement::Return(None) => line(f, format_args!("return;")),
        Statement::Return(Some(value)) => line(f, format_args!("return {value};")),
    })
}

/// An expression, in parentheses unless it binds tightly.
struct Operand<'a>(&'a Expr);

impl Display for Operand<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0.kind() {
            Kind::Binary(_) | Kind::Primitive(..) | Kind::Formula(_) => write!(f, "({})", self.0),
            _ => self.0.fmt(f),
        }
    }
}

fn call(f: &mut Formatter<'_>, callee: impl Display, operands: &[Expr]) -> fmt::Result {
    write!(f, "{callee}(")?;
    operands.iter().enumerate().try_for_each(|(number, x)| write!(f, "{}{x}", if number > 0 { ", " } else { "" }))?;
    f.write_str(")")
}

fn formula(f: &mut Formatter<'_>, text: &str, operands: &[Expr]) -> fmt::Result {
    let mut pieces = text.split('$');
    f.write_str(pieces.next().unwrap_or_default())?;
    pieces.try_for_each(|piece| {
        write!(f, "{}{}", Operand(&operands[usize::from(piece.as_bytes()[0] - b'a')]), &piece[1..])
    })
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (operands, ty) = (self.operands(), self.ty());
        match self.kind() {
            Kind::Literal(bits) => match ty.scalar {
                Scalar::U32 if *bits < 1 << 20 => write!(f, "{bits}u"),
                Scalar::U32 => write!(f, "{bits:#x}u"),
                Scalar::Bool => write!(f, "{}", *bits != 0),
                _ => Expr::literal(*bits, Type::U32).at_run_time().bitcast(ty).fmt(f),
            },
            Kind::Local(Local { hint, number }) => write!(f, "{hint}_{number}"),
            Kind::Param(slot) => write!(f, "params.w{}.{}", slot / 4, ["x", "y", "z", "w"][slot % 4]),
            Kind::Builtin(Builtin::Workgroup) => f.write_str("group.x"),
            Kind::Builtin(builtin) => f.write_str(&format!("{builtin:?}").to_lowercase()),
            Kind::Binary(operator) => write!(f, "{} {operator} {}", Operand(&operands[0]), Operand(&operands[1])),
            Kind::Primitive(prim, dtype) => {
                formula(f, prim.wgsl(*dtype).expect("operations check their dtypes"), operands)
            }
            Kind::Formula(text) => formula(f, text, operands),
            Kind::Call(name) => call(f, name, operands),
            Kind::Round(_) => unreachable!("the rounding pass replaces it"),
            Kind::Convert | Kind::Construct => call(f, ty, operands),
            // WGSL refuses a constant that is not finite, and a call is not a constant.
            Kind::Bitcast if (ty, operands[0].ty()) == (Type::F32, Type::U32) => call(f, "from_bits", operands),
            Kind::Bitcast => call(f, format_args!("bitcast<{ty}>"), operands),
            Kind::Part(number) => write!(f, "{}[{number}]", Operand(&operands[0])),
            Kind::Load(memory) => write!(f, "{memory}[{}]", operands[0]),
        }
    }
}

impl Display for Memory {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Buffer(_) => unreachable!("a buffer is given its bindings before it is printed"),
            Self::Binding(number) => write!(f, "buffer{number}"),
            Self::Workgroup => f.write_str("workgroup_memory"),
            Self::Private => f.write_str("private_memory"),
        }
    }
}

impl Display for Operator {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Add => "+",
            Self::Subtract => "-",
            Self::Multiply => "*",
            Self::Divide => "/",
            Self::Remainder => "%",
            Self::And => "&",
            Self::Or => "|",
            Self::ShiftLeft => "<<",
            Self::ShiftRight => ">>",
            Self::Equal => "==",
            Self::NotEqual => "!=",
            Self::Less => "<",
            Self::LessEqual => "<=",
        })
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.parts(), self.array_len) {
            (Some((element, len)), Some(_)) => write!(f, "array<{element}, {len}>"),
            (Some((scalar, width)), None) => write!(f, "vec{width}<{scalar}>"),
            (None, _) => f.write_str(match self.scalar {
                Scalar::Bool => "bool",
                Scalar::U16 => "u16",
                Scalar::I16 => "i16",
                Scalar::U32 => "u32",
                Scalar::I32 => "i32",
                Scalar::F32 => "f32",
            }),
        }
    }
}
