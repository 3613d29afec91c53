//! Expressions: typed trees, which are cheap to clone and to compare.

use super::{Scalar, Type};
use crate::graph::{DType, Prim};
use smallvec::SmallVec;
use std::borrow::Cow;
use std::rc::Rc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expr(Rc<Tree>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Tree {
    kind: Kind,
    operands: SmallVec<[Expr; 3]>,
    ty: Type,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A scalar with these bits.
    Literal(u32),
    Local(Local),
    /// One of the words that the shader gets at dispatch.
    Param(usize),
    Builtin(Builtin),
    Binary(Operator),
    /// A row of the table of primitives, for a first operand of this dtype. Its result is not rounded yet.
    Primitive(Prim, DType),
    /// A row of another table: WGSL over `$a`, `$b` and `$c`.
    Formula(&'static str),
    /// A function of WGSL, of the library in `shaders/`, or of the same shader.
    Call(Cow<'static, str>),
    /// Its operand as a value of this dtype. No driver may see through it.
    Round(DType),
    Convert,
    Bitcast,
    /// A vector or an array of its operands.
    Construct,
    /// One part of a vector or an array.
    Part(usize),
    /// The element of some memory that its operand names.
    Load(Memory),
}

/// A parameter, a constant or a variable. The hint is only for the reader of the shader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Local {
    pub hint: &'static str,
    pub number: usize,
}

/// What the entry point is told of its thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Builtin {
    Workgroup,
    Thread,
    Subgroup,
    Subgroups,
    SubgroupSize,
    Lane,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    /// An array in a buffer, by the number of the way in which the kernel uses it. It may take several bindings.
    Buffer(usize),
    Binding(usize),
    /// The words that the threads of a workgroup share.
    Workgroup,
    /// Words of one thread, for values that it reads at positions which are not constants.
    Private,
}

/// These are for integers and bools. Arithmetic on data is a [`Kind::Primitive`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    And,
    Or,
    ShiftLeft,
    ShiftRight,
    Equal,
    NotEqual,
    Less,
    LessEqual,
}

impl Expr {
    pub fn new(kind: Kind, operands: impl IntoIterator<Item = Expr>, ty: Type) -> Self {
        Self(Rc::new(Tree { kind, operands: operands.into_iter().collect(), ty }))
    }

    pub fn kind(&self) -> &Kind {
        &self.0.kind
    }

    pub fn operands(&self) -> &[Expr] {
        &self.0.operands
    }

    pub fn ty(&self) -> Type {
        self.0.ty
    }

    pub fn literal(bits: u32, ty: Type) -> Self {
        Self::new(Kind::Literal(bits), [], ty)
    }

    pub fn builtin(builtin: Builtin) -> Self {
        Self::new(Kind::Builtin(builtin), [], Type::U32)
    }

    pub fn call(name: impl Into<Cow<'static, str>>, operands: impl IntoIterator<Item = Expr>, ty: Type) -> Self {
        Self::new(Kind::Call(name.into()), operands, ty)
    }

    /// `prim` of `operands` that hold `dtype`, before rounding.
    pub fn primitive(prim: Prim, dtype: DType, operands: impl IntoIterator<Item = Expr>) -> Self {
        Self::new(Kind::Primitive(prim, dtype), operands, Type::of(prim.result(dtype)))
    }

    pub fn load(memory: Memory, index: Expr, ty: Type) -> Self {
        Self::new(Kind::Load(memory), [index], ty)
    }

    pub fn vector(parts: &[Expr]) -> Self {
        Self::new(Kind::Construct, parts.iter().cloned(), parts[0].ty().vector(parts.len()))
    }

    pub fn array(parts: &[Expr]) -> Self {
        Self::new(Kind::Construct, parts.iter().cloned(), parts[0].ty().array(parts.len()))
    }

    /// Part `number` of a vector or an array. A scalar is its own only part.
    pub fn part(&self, number: usize) -> Self {
        match (self.kind(), self.ty().parts()) {
            (Kind::Construct, _) => self.operands()[number].clone(),
            (_, Some((ty, _))) => Self::new(Kind::Part(number), [self.clone()], ty),
            (_, None) => self.clone(),
        }
    }

    pub fn rounded(self, dtype: DType) -> Self {
        Self::new(Kind::Round(dtype), [self], Type::of(dtype))
    }

    pub fn convert(&self, ty: Type) -> Self {
        if ty == self.ty() { self.clone() } else { Self::new(Kind::Convert, [self.clone()], ty) }
    }

    pub fn bitcast(&self, ty: Type) -> Self {
        if ty == self.ty() { self.clone() } else { Self::new(Kind::Bitcast, [self.clone()], ty) }
    }

    /// `if_true` where this bool is true, and `if_false` elsewhere.
    pub fn select(&self, if_true: impl Into<Expr>, if_false: impl Into<Expr>) -> Self {
        let if_true = if_true.into();
        Self::call("select", [if_false.into(), if_true.clone(), self.clone()], if_true.ty())
    }

    /// The same u32, kept out of WGSL's constant evaluation, which rejects overflow and division by zero.
    pub fn at_run_time(self) -> Self {
        Self::call("word", [self], Type::U32)
    }

    fn binary(&self, operator: Operator, other: impl Into<Expr>, ty: Type) -> Self {
        use Operator::{Add, Divide, Multiply, ShiftLeft, Subtract};
        let other = other.into();
        match (operator, other.kind()) {
            // These would only clutter the shader.
            (Add | Subtract | ShiftLeft, Kind::Literal(0)) | (Multiply | Divide, Kind::Literal(1)) => self.clone(),
            _ => Self::new(Kind::Binary(operator), [self.clone(), other], ty),
        }
    }

    pub fn equals(&self, other: impl Into<Expr>) -> Self {
        self.binary(Operator::Equal, other, Type::BOOL)
    }

    pub fn differs_from(&self, other: impl Into<Expr>) -> Self {
        self.binary(Operator::NotEqual, other, Type::BOOL)
    }

    pub fn less(&self, other: impl Into<Expr>) -> Self {
        self.binary(Operator::Less, other, Type::BOOL)
    }

    pub fn at_least(&self, other: impl Into<Expr>) -> Self {
        other.into().binary(Operator::LessEqual, self, Type::BOOL)
    }

    pub fn min(&self, other: impl Into<Expr>) -> Self {
        Self::call("min", [self.clone(), other.into()], self.ty())
    }

    /// Its bits, as [`Type::words`] u32.
    pub fn to_words(&self) -> Vec<Expr> {
        match self.ty().parts() {
            Some((_, count)) => (0..count).flat_map(|number| self.part(number).to_words()).collect(),
            None if self.ty().scalar == Scalar::Bool => vec![self.convert(Type::U32)],
            None => vec![self.bitcast(Type::U32)],
        }
    }

    /// The value of `ty` whose bits are `words`.
    pub fn from_words(ty: Type, words: &[Expr]) -> Self {
        match ty.parts() {
            Some((part, _)) => {
                Self::new(Kind::Construct, words.chunks(part.words()).map(|words| Self::from_words(part, words)), ty)
            }
            None if ty.scalar == Scalar::Bool => words[0].differs_from(0),
            None => words[0].bitcast(ty),
        }
    }

    /// Calls `visit` on this expression and on all that are in it.
    pub fn visit(&self, visit: &mut impl FnMut(&Expr)) {
        visit(self);
        self.operands().iter().for_each(|operand| operand.visit(visit));
    }

    /// Replaces each expression in it, innermost first, for which `change` gives another.
    pub fn rewritten(&self, change: &mut impl FnMut(&Expr) -> Option<Expr>) -> Self {
        let operands =
            SmallVec::<[Expr; 3]>::from_iter(self.operands().iter().map(|operand| operand.rewritten(change)));
        let is_same = operands.iter().zip(self.operands()).all(|(new, old)| Rc::ptr_eq(&new.0, &old.0));
        let own = if is_same { self.clone() } else { Self::new(self.kind().clone(), operands, self.ty()) };
        change(&own).unwrap_or(own)
    }
}

impl From<usize> for Expr {
    fn from(number: usize) -> Self {
        Self::literal(number as u32, Type::U32)
    }
}

impl From<&Expr> for Expr {
    fn from(expression: &Expr) -> Self {
        expression.clone()
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident: $operator:ident),*) => {$(
        impl<T: Into<Expr>> std::ops::$trait<T> for &Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.binary(Operator::$operator, other, self.ty())
            }
        }

        impl<T: Into<Expr>> std::ops::$trait<T> for Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.binary(Operator::$operator, other, self.ty())
            }
        }
    )*};
}

operators!(
    Add::add: Add, Sub::sub: Subtract, Mul::mul: Multiply, Div::div: Divide, Rem::rem: Remainder,
    BitAnd::bitand: And, BitOr::bitor: Or, Shl::shl: ShiftLeft, Shr::shr: ShiftRight
);
