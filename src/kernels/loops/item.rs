//! Where the threads of one item keep its values, and when they must wait for each other.

use crate::ir::{Builtin, Expr, Memory, Statement, Type};
use crate::kernels::Builder;
use crate::kernels::index::Index;
use crate::program::{LoopSchedule, Mapping, Method, Share, Value};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// What the builder knows inside a loop kernel.
pub struct Item<'a> {
    /// Values of this region and later ones are computed in the kernel. Earlier ones are loaded.
    pub region: usize,
    pub schedule: &'a LoopSchedule,
    pub steps: FxHashMap<Value, Index>,
    number: Index,
    pub(super) is_first_item: Expr,
    /// This thread's number among those of the item.
    pub(super) thread: Expr,
    /// The item's number among those that share its memory.
    pub(super) place: Expr,
    /// The thread's own elements of each value that it has in registers, by their positions in the whole value.
    pub(super) registers: FxHashMap<Value, Vec<(Index, Expr)>>,
    /// The memory that has been read or written since the last barrier.
    touched: Vec<Touch>,
}

struct Touch {
    words: Range<usize>,
    is_write: bool,
}

/// One element that a thread computes.
pub struct Element {
    /// Its position in the item's share, and in the whole value.
    pub local: Index,
    pub at: Index,
    /// Whether this thread is the one to store it, unless that is certain.
    pub is_writer: Option<Expr>,
}

impl<'a> Builder<'a> {
    /// Makes the thread part of the item `number`, which is one of `items`.
    pub(super) fn enter_item(&mut self, region: usize, schedule: &'a LoopSchedule, number: &Expr, items: Range<usize>) {
        let (own, threads) = (Expr::builtin(Builtin::Thread), schedule.threads);
        let (thread, place) = match (threads, schedule.sharers()) {
            (1, _) => (0.into(), 0.into()),
            (_, 1) => (own, 0.into()),
            _ => (self.code.snapshot("member", &own % threads), self.code.snapshot("place", &own / threads)),
        };
        let shader = &mut self.code.shader;
        *(if threads > 1 { &mut shader.workgroup_words } else { &mut shader.private_words }) =
            schedule.memory_words * schedule.sharers();
        let (is_first_item, number) = (number.equals(0), self.variable(number, items));
        let (steps, registers, touched) = Default::default();
        self.item = Some(Item { region, schedule, steps, number, is_first_item, thread, place, registers, touched });
    }

    pub(super) fn item(&mut self) -> &mut Item<'a> {
        self.item.as_mut().expect("only loop kernels have items")
    }

    pub(super) fn schedule(&mut self) -> &'a LoopSchedule {
        self.item().schedule
    }

    pub(super) fn item_memory(&mut self) -> Memory {
        if self.schedule().threads > 1 { Memory::Workgroup } else { Memory::Private }
    }

    /// The position in the whole value of element `local` of `share`.
    pub(super) fn global(&mut self, share: Share, local: &Index) -> Index {
        let Some(inner) = share.inner else { return local.clone() };
        let (outer, items) = (self.quotient(local, inner), self.schedule().items);
        &(&outer * items as i64 + &self.item().number) * inner as i64 + &self.remainder(local, inner)
    }

    /// The position in `share` of element `at` of the whole value.
    pub(super) fn local(&mut self, share: Share, at: &Index) -> Index {
        let Some(inner) = share.inner else { return at.clone() };
        let span = self.schedule().items * inner;
        let outer = if share.len > inner { self.quotient(at, span) } else { Index::default() };
        &outer * inner as i64 + &self.remainder(at, inner)
    }

    /// Which of `len` things `member` takes in `round`, when `members` take them in turns. One that has none left takes
    /// the last again, so that all do the same. The second result tells those apart, if there are any.
    pub(super) fn in_turn(&mut self, member: &Expr, members: usize, round: usize, len: usize) -> (Index, Option<Expr>) {
        let first = round * members;
        if first + members <= len {
            return (self.variable(member, 0..members) + first as i64, None);
        }
        (self.variable(&(member + first).min(len - 1), first..len), Some(member.less(len - first)))
    }

    /// Has `each` generate the code for every element of `share` that the thread takes.
    pub(super) fn for_own(&mut self, share: Share, each: &mut dyn FnMut(&mut Self, Element)) {
        let (threads, thread) = (self.schedule().threads, self.item().thread.clone());
        let mut one = |b: &mut Self, (local, is_writer): (Index, Option<Expr>)| {
            let at = b.global(share, &local);
            each(b, Element { local, at, is_writer });
        };
        match Mapping::new(share.len, threads) {
            Mapping::Replicated => {
                (0..share.len).for_each(|local| one(self, (local.into(), (threads > 1).then(|| thread.equals(0)))))
            }
            Mapping::Spread(rounds) => {
                for round in 0..rounds {
                    let turn = self.in_turn(&thread, threads, round, share.len);
                    one(self, turn);
                }
            }
            Mapping::Looped(rounds) => self.count_to(rounds, |b, round| {
                let wanted = b.code.snapshot("element", round * threads + &thread);
                let is_writer = (!share.len.is_multiple_of(threads)).then(|| wanted.less(share.len));
                let local =
                    if is_writer.is_some() { b.code.snapshot("element", wanted.min(share.len - 1)) } else { wanted };
                let local = b.variable(&local, 0..share.len);
                one(b, (local, is_writer));
            }),
        }
    }

    /// A loop of `trips`, whose body gets the counter.
    pub(super) fn count_to(&mut self, trips: usize, write: impl FnOnce(&mut Self, &Expr)) {
        let counter = self.code.local("round", Type::U32);
        let body = self.block(|b| write(b, &counter));
        self.code.push(Statement::For { counter, count: trips.into(), most_trips: trips as u64, unroll: 1, body });
    }

    /// Does `write` where `condition` is true, or always if there is none.
    pub(super) fn provided(&mut self, condition: Option<Expr>, write: impl FnOnce(&mut Self)) {
        match condition {
            Some(condition) => self.when(condition, write),
            None => write(self),
        }
    }

    /// Element `at` of `value`, in a loop kernel.
    pub(in crate::kernels) fn element_in_loop(&mut self, value: Value, at: &Index) -> Expr {
        let Some(stage) = self.schedule().stages.get(&value) else { return self.define(value, at) };
        let own = self.item().registers.get(&value).into_iter().flatten().find(|own| own.0 == *at);
        if let Some((_, register)) = own {
            return register.clone();
        }
        let local = self.local(stage.share, at);
        if let Some(start) = stage.memory {
            return self.load_local(start..start + stage.share.len, &local, Type::of(self.program.ty(value).dtype));
        }
        let registers = Vec::from_iter(self.item().registers[&value].iter().map(|own| own.1.clone()));
        assert_eq!(registers.len(), stage.share.len, "what other threads read is in memory");
        if let Some(local) = local.constant() {
            return registers[local as usize].clone();
        }
        let wanted = self.computed(&local);
        let picked = (0..).zip(registers).reduce(|(_, earlier), (number, register): (usize, _)| {
            (number, self.code.name(wanted.equals(number).select(register, earlier)))
        });
        picked.expect("a share has elements").1
    }

    /// Element `at` of `value`, by what its operation means.
    pub(super) fn define(&mut self, value: Value, at: &Index) -> Expr {
        let is_computed_here = self.program.region(value) >= self.item().region;
        match self.terms(value).filter(|_| is_computed_here) {
            Some(terms) => self.sum_alone(terms, at),
            None => self.compute(value, at),
        }
    }

    /// Computes the value of a stage, and keeps it.
    pub(super) fn run_stage(&mut self, value: Value) {
        let stage = self.schedule().stages[&value];
        match stage.method {
            Method::Carry { .. } | Method::Stack => {}
            Method::Elements | Method::Sums { members: 1 } | Method::SortedSums { members: 1 } => {
                self.keep(value, &mut |b, element| b.define(value, &element.at))
            }
            Method::Sums { members } | Method::SortedSums { members } => self.sum_together(value, stage.share, members),
            Method::Prefix { members } => self.running_sums(value, members),
            Method::Update { values } | Method::Scatter { values } => self.write_into(value, values),
        }
    }

    /// Keeps what `compute` gives for each element of `value`.
    pub(super) fn keep(&mut self, value: Value, compute: &mut dyn FnMut(&mut Self, &Element) -> Expr) {
        let (stage, threads, mut registers) = (self.schedule().stages[&value], self.schedule().threads, Vec::new());
        self.in_step(|b| {
            b.for_own(stage.share, &mut |b, element| {
                let x = compute(b, &element);
                stage.memory.into_iter().for_each(|start| b.store_local(start..start + stage.share.len, &element, &x));
                registers.push((element.at, x));
            });
        });
        if !matches!(Mapping::new(stage.share.len, threads), Mapping::Looped(_)) {
            self.item().registers.insert(value, registers);
        }
    }

    fn address(&mut self, start: usize, local: &Index) -> Expr {
        (self.computed(local) + start) * self.schedule().sharers() + &self.item().place
    }

    /// Element `local` of the array at those `words` of the item's memory.
    pub(super) fn load_local(&mut self, words: Range<usize>, local: &Index, ty: Type) -> Expr {
        let word = Expr::load(self.item_memory(), self.address(words.start, local), Type::U32);
        self.touch(words, false);
        self.code.snapshot("kept", Expr::from_words(ty, &[word]))
    }

    pub(super) fn store_local(&mut self, words: Range<usize>, element: &Element, x: &Expr) {
        let (memory, index, value) =
            (self.item_memory(), self.address(words.start, &element.local), x.to_words().remove(0));
        self.touch(words, true);
        self.provided(element.is_writer.clone(), |b| {
            b.code.push(Statement::Store { memory, index, value, mask: None })
        });
    }

    pub(super) fn touch(&mut self, words: Range<usize>, is_write: bool) {
        let (is_shared, touched) = (self.schedule().threads > 1, &mut self.item().touched);
        if is_shared && !touched.iter().any(|old| (&old.words, old.is_write) == (&words, is_write)) {
            touched.push(Touch { words, is_write });
        }
    }

    /// Generates some work in which no thread depends on another, after a barrier if it depends on earlier work.
    pub(super) fn in_step(&mut self, write: impl FnOnce(&mut Self)) {
        let (start, earlier) = (self.code.statements().len(), std::mem::take(&mut self.item().touched));
        write(self);
        let meet = |a: &Touch, b: &Touch| {
            (a.is_write || b.is_write) && a.words.start < b.words.end && b.words.start < a.words.end
        };
        if !self.item().touched.iter().any(|now| earlier.iter().any(|before| meet(before, now))) {
            self.item().touched.extend(earlier);
        } else if self.code.statements().get(start) != Some(&Statement::Barrier) {
            self.code.statements().insert(start, Statement::Barrier);
        }
    }

    /// Waits until all that the item's threads have done to its memory is over.
    pub(super) fn settle(&mut self) {
        if !std::mem::take(&mut self.item().touched).is_empty() {
            self.code.push(Statement::Barrier);
        }
    }
}
