//! Statements, functions and shaders.

use super::{Expr, Memory};

pub type Block = Vec<Statement>;

/// What a statement declares or assigns is an expression too, of the kind `Local`.
#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    Let(Expr, Expr),
    Declare(Expr, Expr),
    Assign(Expr, Expr),
    /// With a `mask`, only those bits of the word are written, and other threads may be writing the rest.
    Store {
        memory: Memory,
        index: Expr,
        value: Expr,
        mask: Option<Expr>,
    },
    /// A call whose result, if it has any, is not used.
    Call(Expr),
    If {
        condition: Expr,
        then: Block,
        otherwise: Block,
    },
    /// Counts from 0 to below `count`, which is at most `most_trips`. Each trip of the machine's loop takes `unroll`.
    For {
        counter: Expr,
        count: Expr,
        most_trips: u64,
        unroll: usize,
        body: Block,
    },
    While {
        condition: Expr,
        most_trips: u64,
        body: Block,
    },
    /// Waits for the whole workgroup, and makes what it has stored in its memory visible.
    Barrier,
    Return(Option<Expr>),
}

macro_rules! parts {
    ($statement:ident, $borrow:ident) => {
        match $statement {
            Self::Let(_, value) | Self::Declare(_, value) | Self::Assign(_, value) | Self::Call(value) => {
                ([Some(value), None, None], [None, None])
            }
            Self::Store { index, value, mask, .. } => ([Some(index), Some(value), mask.$borrow()], [None, None]),
            Self::If { condition, then, otherwise } => ([Some(condition), None, None], [Some(then), Some(otherwise)]),
            Self::For { count: end, body, .. } | Self::While { condition: end, body, .. } => {
                ([Some(end), None, None], [Some(body), None])
            }
            Self::Return(value) => ([value.$borrow(), None, None], [None, None]),
            Self::Barrier => ([None, None, None], [None, None]),
        }
    };
}

impl Statement {
    /// The expressions that it evaluates itself, and the blocks inside it.
    pub fn parts(&self) -> ([Option<&Expr>; 3], [Option<&Block>; 2]) {
        parts!(self, as_ref)
    }

    fn parts_mut(&mut self) -> ([Option<&mut Expr>; 3], [Option<&mut Block>; 2]) {
        parts!(self, as_mut)
    }
}

#[derive(Clone, Debug)]
pub struct Function {
    pub name: String,
    pub parameters: Vec<Expr>,
    /// If it ends by returning a value, that value's type is the function's.
    pub body: Block,
    /// The threads of a workgroup, if it is the entry point.
    pub threads: Option<usize>,
}

impl Function {
    /// Calls `visit` on each expression.
    pub fn visit(&self, visit: &mut impl FnMut(&Expr)) {
        let mut blocks = vec![&self.body];
        while let Some(block) = blocks.pop() {
            for (expressions, inner) in block.iter().map(Statement::parts) {
                expressions.into_iter().flatten().for_each(|expression| expression.visit(visit));
                blocks.extend(inner.into_iter().flatten());
            }
        }
    }

    /// Replaces each expression for which `change` gives another, as [`Expr::rewritten`] does.
    pub fn rewrite(&mut self, change: &mut impl FnMut(&Expr) -> Option<Expr>) {
        self.expand(&mut |statement| {
            statement.parts_mut().0.into_iter().flatten().for_each(|own| *own = own.rewritten(change));
            None
        });
    }

    /// Replaces each statement for which `change` gives others. It may also alter the statement.
    pub fn expand(&mut self, change: &mut impl FnMut(&mut Statement) -> Option<Block>) {
        fn expand(block: &mut Block, change: &mut impl FnMut(&mut Statement) -> Option<Block>) {
            for mut statement in std::mem::take(block) {
                statement.parts_mut().1.into_iter().flatten().for_each(|inner| expand(inner, change));
                match change(&mut statement) {
                    Some(others) => block.extend(others),
                    None => block.push(statement),
                }
            }
        }
        expand(&mut self.body, change);
    }
}

/// The generated part of a shader.
#[derive(Default)]
pub struct Shader {
    pub functions: Vec<Function>,
    /// Variables of each thread that all its functions see. They start as zero.
    pub privates: Vec<Expr>,
    /// The size of [`Memory::Workgroup`]. It is one array, because Metal allows only 31.
    pub workgroup_words: usize,
    /// The size of [`Memory::Private`].
    pub private_words: usize,
}
