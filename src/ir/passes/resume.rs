//! Lets a kernel stop when it has used up its budget of work, and go on from there in the next dispatch.
//!
//! Each long loop becomes a point at which a thread can stop. It then stores the number of that point and all the
//! values that it will need. To resume, it skips everything on its way to the point, and loads them again:
//!
//! ```text
//! var x;                                       // lives across the loop, so it is declared outside
//! if resume == 0 { x = …; }                    // what came before the loop
//! if resume == 1 { x = state[…]; resume = 0; }
//! while resume != 0 || condition {
//!     if resume == 0 && spent > budget { state[…] = x; return; }
//!     …
//! }
//! ```
//!
//! The threads of a workgroup that share memory must take the same trips round every long loop.

use super::{Cost, cost};
use crate::ir::{Block, Code, Expr, Function, Kind, Memory, Statement, Type};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// What one thread may do in one dispatch.
#[derive(Clone, Copy)]
pub struct Budget {
    pub instructions: u64,
    pub iterations: u64,
}

impl Budget {
    /// A whole budget, in the units in which a thread counts what it has spent.
    pub const UNITS: u64 = 1 << 24;
    /// The most instructions between two points at which a thread can stop.
    const MAX_STRETCH: u64 = 1 << 17;

    fn charge(self, Cost { instructions, iterations, .. }: Cost) -> usize {
        let part = |used: u64, whole: u64| (used.min(whole) * Self::UNITS).div_ceil(whole);
        part(instructions, self.instructions).max(part(iterations, self.iterations)) as usize
    }
}

/// Where a thread keeps its state between dispatches.
pub struct SavedState {
    /// Word 0 says whether any thread has stopped early. The words of all the `threads` follow, in turns.
    pub buffer: Memory,
    pub threads: Expr,
    pub thread: Expr,
    /// Whether this is the first dispatch, which finds nothing in the buffer.
    pub is_first: Expr,
    /// The memory that is kept too, its size, and this thread's place among those that share it.
    pub memory: (Memory, usize),
    pub member: Expr,
    pub members: usize,
}

struct Pass<'a> {
    code: &'a mut Code,
    state: &'a SavedState,
    budget: Budget,
    /// A loop that can take more than this is long.
    short: Budget,
    /// The units that may be spent, and those that have been.
    allowed: Expr,
    spent: Expr,
    /// The point that the thread is on its way to, or 0 once it runs as usual.
    resume: Expr,
    points: usize,
    words: usize,
}

/// Adds `body` to the open block, as code that stops after `allowed` units of the `budget`. It gives the words of state
/// that each thread has.
pub fn add_resumable(code: &mut Code, body: Block, state: &SavedState, budget: Budget, allowed: Expr) -> usize {
    // All the short loops together take half of the budget at most.
    let share = 2 * cost(&body).loops.max(1);
    let short = Budget { instructions: Budget::MAX_STRETCH / share, iterations: budget.iterations / share };
    let (resume, spent) = (code.variable("resume", 0.into()), code.variable("spent", 0.into()));
    let mut pass = Pass { code, state, budget, short, allowed, spent, resume, points: 0, words: 1 };
    let (resume, point) = (pass.resume.clone(), pass.word(0.into()));
    pass.code.when(state.is_first.equals(Expr::literal(0, Type::BOOL)), |code| {
        code.assign(&resume, Expr::load(state.buffer, point.clone(), Type::U32));
        code.return_if(resume.equals(0));
    });
    let body = pass.block(body, &[]);
    pass.code.statements().extend(body);
    pass.code.push(Statement::Store { memory: state.buffer, index: point, value: 0.into(), mask: None });
    pass.words
}

/// The locals that `statements` read or assign.
fn locals(statements: &[Statement]) -> FxHashSet<Expr> {
    let (mut found, mut function) = (
        FxHashSet::default(),
        Function { name: String::new(), parameters: Vec::new(), body: statements.to_vec(), threads: None },
    );
    function
        .visit(&mut |expression| found.extend(matches!(expression.kind(), Kind::Local(_)).then(|| expression.clone())));
    function.expand(&mut |statement| {
        found.extend(if let Statement::Assign(variable, _) = statement { Some(variable.clone()) } else { None });
        None
    });
    found
}

impl Pass<'_> {
    /// The position of one of this thread's words in the buffer.
    fn word(&self, number: Expr) -> Expr {
        &self.state.threads * number + &self.state.thread + 1
    }

    fn is_long(&self, statement: &Statement) -> bool {
        let Cost { instructions, iterations, loops } = cost(std::slice::from_ref(statement));
        match statement {
            Statement::If { then, .. } => then.iter().any(|inner| self.is_long(inner)),
            _ => loops > 0 && (instructions > self.short.instructions || iterations > self.short.iterations),
        }
    }

    /// `block`, where the variables `outer` of the blocks around it must be kept too.
    fn block(&mut self, block: Block, outer: &[Expr]) -> Block {
        // Each long statement, after the stretch of others that leads to it.
        let (mut pieces, mut stretch) = (Vec::new(), Block::new());
        for statement in block {
            match statement {
                _ if !self.is_long(&statement) => stretch.push(statement),
                Statement::For { counter, count, most_trips, mut body, .. } => {
                    stretch.push(Statement::Declare(counter.clone(), 0.into()));
                    body.push(Statement::Assign(counter.clone(), &counter + 1));
                    pieces.push((
                        std::mem::take(&mut stretch),
                        Statement::While { condition: counter.less(count), most_trips, body },
                    ));
                }
                _ => pieces.push((std::mem::take(&mut stretch), statement)),
            }
        }
        // For each long statement, the locals that it or anything after it uses.
        let (mut needed, mut later) = (Vec::new(), locals(&stretch));
        for (before, long) in pieces.iter().rev() {
            later.extend(locals(std::slice::from_ref(long)));
            needed.push(later.clone());
            later.extend(locals(before));
        }

        let (mut result, mut declared) = (Block::new(), Vec::new());
        for ((mut before, long), needed) in pieces.into_iter().zip(needed.into_iter().rev()) {
            for statement in &mut before {
                if let Statement::Let(local, value) | Statement::Declare(local, value) = statement
                    && needed.contains(local)
                {
                    let zeros = vec![Expr::from(0).at_run_time(); local.ty().words()];
                    result.push(Statement::Declare(local.clone(), Expr::from_words(local.ty(), &zeros)));
                    declared.push(local.clone());
                    *statement = Statement::Assign(local.clone(), value.clone());
                }
            }
            result.push(Statement::If { condition: self.resume.equals(0), then: before, otherwise: Block::new() });
            let kept = outer.iter().chain(declared.iter().filter(|local| needed.contains(local))).cloned();
            let (points, then) = self.long(long, &Vec::from_iter(kept));
            let is_ahead = self.resume.at_least(points.start) & self.resume.less(points.end);
            result.push(Statement::If { condition: self.resume.equals(0) | is_ahead, then, otherwise: Block::new() });
        }
        result.extend(stretch);
        result
    }

    /// The points in a long `statement`, and its new form.
    fn long(&mut self, statement: Statement, kept: &[Expr]) -> (Range<usize>, Block) {
        let (first, is_resuming) = (self.points + 1, self.resume.differs_from(0));
        let block = match statement {
            Statement::If { condition, then, otherwise } => {
                vec![Statement::If { condition: is_resuming | condition, then: self.block(then, kept), otherwise }]
            }
            Statement::While { condition, most_trips, body } => {
                self.points += 1;
                let (restore, stop) = (self.transfer(first, kept, false), self.transfer(first, kept, true));
                let mut trip = self.cost_of_trip(&body);
                let rest = self.block(body, kept);
                // An adapter that runs branches for no thread counts one iteration for each loop in them.
                trip.iterations += 2 + 2 * cost(&rest).loops;
                let must_stop = self.resume.equals(0) & self.allowed.less(&self.spent);
                let mut body = vec![Statement::If { condition: must_stop, then: stop, otherwise: Block::new() }];
                body.push(Statement::Assign(self.spent.clone(), &self.spent + self.budget.charge(trip)));
                body.extend(rest);
                vec![
                    Statement::If { condition: self.resume.equals(first), then: restore, otherwise: Block::new() },
                    Statement::While { condition: is_resuming | condition, most_trips, body },
                ]
            }
            _ => unreachable!("only loops and branches are long"),
        };
        (first..self.points + 1, block)
    }

    /// What `block` takes, without its long loops, which count for themselves.
    fn cost_of_trip(&self, block: &[Statement]) -> Cost {
        let each = block.iter().map(|statement| match statement {
            Statement::If { then, .. } if self.is_long(statement) => self.cost_of_trip(then),
            _ if self.is_long(statement) => Cost::default(),
            _ => cost(std::slice::from_ref(statement)),
        });
        each.fold(Cost::default(), |sum, cost| Cost {
            instructions: sum.instructions + cost.instructions,
            iterations: sum.iterations + cost.iterations,
            loops: 0,
        })
    }

    /// Stores the variables `kept` and the memory, and stops at `point`. Or loads them, and goes on from there.
    fn transfer(&mut self, point: usize, kept: &[Expr], is_stop: bool) -> Block {
        let SavedState { buffer, memory: (memory, memory_words), ref member, members, .. } = *self.state;
        let store = |memory, index, value| Statement::Store { memory, index, value, mask: None };
        let (mut block, rounds) = (Block::new(), memory_words.div_ceil(members));
        let mut words = 1 + rounds;
        for variable in kept {
            let places = Vec::from_iter((words..words + variable.ty().words()).map(|word| self.word(word.into())));
            words += places.len();
            if is_stop {
                block.extend(
                    places.into_iter().zip(variable.to_words()).map(|(place, word)| store(buffer, place, word)),
                );
            } else {
                let loaded = Vec::from_iter(places.into_iter().map(|place| Expr::load(buffer, place, Type::U32)));
                block.push(Statement::Assign(variable.clone(), Expr::from_words(variable.ty(), &loaded)));
            }
        }
        self.words = self.words.max(words);
        if rounds > 0 {
            let counter = self.code.local("round", Type::U32);
            let (saved, own) = (self.word(&counter + 1), (&counter * members + member).min(memory_words - 1));
            let copy = match is_stop {
                true => store(buffer, saved, Expr::load(memory, own, Type::U32)),
                false => store(memory, own, Expr::load(buffer, saved, Type::U32)),
            };
            let barrier = (members > 1).then_some(Statement::Barrier);
            block.extend(barrier.clone().filter(|_| is_stop));
            block.push(Statement::For {
                counter,
                count: rounds.into(),
                most_trips: rounds as u64,
                unroll: 1,
                body: vec![copy],
            });
            block.extend(barrier.filter(|_| !is_stop));
        }
        match is_stop {
            true => block.extend([
                store(buffer, self.word(0.into()), point.into()),
                store(buffer, 0.into(), 1.into()),
                Statement::Return(None),
            ]),
            false => block.push(Statement::Assign(self.resume.clone(), 0.into())),
        }
        block
    }
}
