//! Writing the statements of a shader.

use super::{Block, Expr, Kind, Local, Memory, Shader, Statement, Type};
use crate::graph::DType;
use rustc_hash::FxHashMap;

/// A block that is being written, and the names of what it has computed.
#[derive(Default)]
struct Scope {
    statements: Block,
    names: FxHashMap<Expr, Expr>,
}

#[derive(Default)]
pub struct Code {
    pub shader: Shader,
    /// The open blocks, outermost first.
    scopes: Vec<Scope>,
    locals: usize,
}

impl Code {
    /// A new name, which the caller declares.
    pub fn local(&mut self, hint: &'static str, ty: Type) -> Expr {
        self.locals += 1;
        Expr::new(Kind::Local(Local { hint, number: self.locals }), [], ty)
    }

    pub fn private(&mut self, hint: &'static str, ty: Type) -> Expr {
        let variable = self.local(hint, ty);
        self.shader.privates.push(variable.clone());
        variable
    }

    /// Sets aside some words of workgroup memory, and says where they start.
    pub fn reserve_words(&mut self, words: usize) -> usize {
        self.shader.workgroup_words += words;
        self.shader.workgroup_words - words
    }

    pub fn open(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub fn close(&mut self) -> Block {
        self.scopes.pop().expect("a block is open").statements
    }

    pub fn push(&mut self, statement: Statement) {
        self.statements().push(statement);
    }

    /// The statements of the open block so far.
    pub fn statements(&mut self) -> &mut Block {
        &mut self.scopes.last_mut().expect("a block is open").statements
    }

    /// A name for the value that `expression` has now.
    pub fn snapshot(&mut self, hint: &'static str, expression: Expr) -> Expr {
        let name = self.local(hint, expression.ty());
        self.push(Statement::Let(name.clone(), expression));
        name
    }

    /// A name for `expression`, whose value must not change. It is computed once in a block and those inside it.
    pub fn name(&mut self, expression: Expr) -> Expr {
        if let Some(name) = self.scopes.iter().rev().find_map(|scope| scope.names.get(&expression)) {
            return name.clone();
        }
        let name = self.snapshot("v", expression.clone());
        self.scopes.last_mut().expect("a block is open").names.insert(expression, name.clone());
        name
    }

    /// What `name` was before it was rounded to the half type `dtype`, if the open block did that. Storing it rounds it
    /// too.
    pub fn unrounded(&self, name: &Expr, dtype: DType) -> Expr {
        let mut definitions =
            self.scopes.last().filter(|_| dtype.size() == 2).into_iter().flat_map(|scope| &scope.names);
        let rounding =
            definitions.find(|(definition, named)| *named == name && *definition.kind() == Kind::Round(dtype));
        rounding.map_or(name, |(definition, _)| &definition.operands()[0]).clone()
    }

    pub fn variable(&mut self, hint: &'static str, start: Expr) -> Expr {
        let variable = self.local(hint, start.ty());
        self.push(Statement::Declare(variable.clone(), start));
        variable
    }

    pub fn assign(&mut self, variable: &Expr, value: Expr) {
        self.push(Statement::Assign(variable.clone(), value));
    }

    pub fn block(&mut self, write: impl FnOnce(&mut Self)) -> Block {
        self.open();
        write(self);
        self.close()
    }

    pub fn when(&mut self, condition: Expr, write: impl FnOnce(&mut Self)) {
        let then = self.block(write);
        self.push(Statement::If { condition, then, otherwise: Block::new() });
    }

    pub fn return_if(&mut self, condition: Expr) {
        self.when(condition, |code| code.push(Statement::Return(None)));
    }

    pub fn repeat_while(&mut self, condition: Expr, most_trips: usize, write: impl FnOnce(&mut Self)) {
        let body = self.block(write);
        self.push(Statement::While { condition, most_trips: most_trips as u64, body });
    }

    /// Stores `value` as element `index` of an array of its type, which starts at word `start` of workgroup memory.
    pub fn share(&mut self, start: usize, index: &Expr, value: &Expr) {
        for (word, index) in value.to_words().into_iter().zip(word_indices(start, index, value.ty())) {
            self.push(Statement::Store { memory: Memory::Workgroup, index, value: word, mask: None });
        }
    }

    /// What [`Code::share`] has stored there, as of now.
    pub fn shared(&mut self, start: usize, index: &Expr, ty: Type) -> Expr {
        let words = word_indices(start, index, ty).map(|index| Expr::load(Memory::Workgroup, index, Type::U32));
        self.snapshot("shared", Expr::from_words(ty, &Vec::from_iter(words)))
    }
}

fn word_indices(start: usize, index: &Expr, ty: Type) -> impl Iterator<Item = Expr> {
    let first = if ty.words() == 1 { index.clone() } else { index * ty.words() };
    (start..start + ty.words()).map(move |offset| if offset == 0 { first.clone() } else { &first + offset })
}
