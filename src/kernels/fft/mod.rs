//! One pass of a fast Fourier transform, which reads and writes each element once.
//!
//! A workgroup takes a few lines, and each thread holds about 16 elements in registers. The first stage loads the
//! inputs of its butterflies straight from memory, and the last stores its results straight there. Between two stages
//! the elements change threads through workgroup memory. There are no loops. Threads that have no butterfly in a round
//! repeat the last one and store nothing, so all of them reach every barrier.

mod butterfly;
mod complex;
mod ends;
mod stage;

use super::builder::Launch;
use super::index::{span, wrapped};
use super::{Builder, KernelGenerator};
use crate::ir::{Builtin, Code, Expr, Statement, Type};
use crate::program::{FftPass, Group, Value};
use crate::wgsl::Module;
use complex::{add, complex_type, conjugate, multiply, root_of_unity, subtract};
use stage::{Exchange, Stage};
use std::ops::Range;

/// A unit is one line.
pub struct Fft<'a> {
    pub group: &'a Group,
    pub pass: FftPass,
    pub inputs: &'a [Value],
}

impl KernelGenerator for Fft<'_> {
    fn units(&self) -> usize {
        self.pass.line_count()
    }

    fn write(&self, b: &mut Builder, units: Range<usize>) -> Launch {
        let (pass, rows) = (self.pass, self.pass.rows);
        let axes = [span(&units, pass.lines_per_row() * rows.inner, 1, rows.outer), wrapped(&units, rows.inner)];
        ends::write_load(b, pass, self.inputs, &axes);
        ends::write_store(b, pass, self.group, &axes);
        let per_element = b.instructions() + 60 + 10 * u64::from(pass.len.ilog2());

        let [first, last] = [units.start, units.end - 1].map(|line| b.runtime_u32(line));
        let inner = if rows.inner == 1 { 1.into() } else { b.runtime_u32(rows.inner) };
        let most_words = b.caps.workgroup_bytes / 4;
        b.entry_point(pass.threads, |Builder { code, .. }| {
            let first = code.snapshot("first", first + Expr::builtin(Builtin::Workgroup) * pass.lines);
            Workgroup { code, pass, first, last, inner, most_words }.transform();
        });
        b.include(Module::new(""), &["complex"]);
        b.go_unchecked();
        Launch {
            label: format!("fft {}x{}", pass.line_count(), pass.len),
            workgroups: units.len().div_ceil(pass.lines),
            work: (units.len() * pass.len) as u64 * per_element,
            iterations: 0,
        }
    }
}

/// What a thread does in one round of a stage.
struct Butterfly {
    /// Its line in the workgroup.
    line: Expr,
    /// Its number in that line.
    number: Expr,
    /// Whether the thread has it for itself, if some do not.
    exists: Option<Expr>,
    elements: Vec<Expr>,
}

/// Where a line is among all the rows.
struct Line {
    /// The `outer` and the `inner` of its row.
    row: [Expr; 2],
    /// Its number in that row.
    number: Expr,
    exists: Expr,
}

/// The code of the entry point.
struct Workgroup<'a> {
    code: &'a mut Code,
    pass: FftPass,
    /// The first line of the workgroup, and the last of the dispatch.
    first: Expr,
    last: Expr,
    inner: Expr,
    /// The workgroup memory that the adapter has.
    most_words: usize,
}

impl Workgroup<'_> {
    fn transform(&mut self) {
        let stages = Stage::all(self.pass);
        let mut held = self.butterflies(stages[0]);
        held.iter_mut().for_each(|butterfly| self.load(stages[0], butterfly));
        for (number, &stage) in stages.iter().enumerate() {
            for Butterfly { number, elements, .. } in held.iter_mut().filter(|_| stage.radix > 1) {
                if stage.done > 1 {
                    let k = self.code.name(&*number % stage.done);
                    butterfly::twiddle(self.code, elements, &k, stage.done * stage.radix);
                }
                *elements = butterfly::transform(self.code, elements);
            }
            match stages.get(number + 1) {
                Some(&next) => {
                    held = self.exchange(&held, stage, next, self.pass.unpacks() && number + 2 == stages.len())
                }
                None => held.iter().for_each(|butterfly| self.store(stage, butterfly)),
            }
        }
    }

    /// The thread's butterflies in `stage`, without their elements.
    fn butterflies(&mut self, stage: Stage) -> Vec<Butterfly> {
        let ([slow_count, fast_count], threads) = (stage.shape(), self.pass.threads);
        let (thread, count) = (Expr::builtin(Builtin::Thread), slow_count * fast_count);
        let round = |start: usize| {
            // Rounds that agree in their fast number then share what follows from it, such as twiddle factors.
            let own = &thread + start % fast_count;
            let (mut slow, fast) = (self.code.name(&own / fast_count + start / fast_count), own % fast_count);
            let exists = (start + threads > count).then(|| self.code.name(slow.less(slow_count)));
            if exists.is_some() {
                slow = self.code.name(slow.min(slow_count - 1));
            }
            let [line, number] = stage.ordered([slow, self.code.name(fast)]);
            Butterfly { line, number, exists, elements: Vec::new() }
        };
        (0..count).step_by(threads).map(round).collect()
    }

    fn line(&mut self, butterfly: &Butterfly) -> Line {
        let wanted = self.code.name(&self.first + &butterfly.line);
        let line = self.code.name(wanted.min(&self.last));
        let (rest, per_row) = (self.code.name(&line / &self.inner), self.pass.lines_per_row());
        let [outer, number, inner] = [&rest / per_row, &rest % per_row, &line - &rest * &self.inner];
        let exists = butterfly.exists.iter().fold(wanted.equals(&line), |exists, own| exists & own);
        Line { row: [outer, inner].map(|index| self.code.name(index)), number: self.code.name(number), exists }
    }

    fn load(&mut self, stage: Stage, butterfly: &mut Butterfly) {
        let (line, FftPass { len, done, .. }) = (self.line(butterfly), self.pass);
        for r in 0..stage.radix {
            let at = self.code.name(&butterfly.number + r * stage.butterflies);
            let in_row = &at * self.pass.lines_per_row() + &line.number;
            let mut z = Expr::call("load", line.row.iter().cloned().chain([in_row]), complex_type());
            if done > 1 {
                z = multiply(&z, &root_of_unity(&line.number % done * at, done * len));
            }
            butterfly.elements.push(self.code.name(z));
        }
    }

    fn store(&mut self, stage: Stage, butterfly: &Butterfly) {
        let (line, FftPass { len, done, .. }) = (self.line(butterfly), self.pass);
        let Butterfly { number, elements, .. } = butterfly;
        let results = if self.pass.unpacks() {
            let (even, odd) = ends::even_and_odd(&elements[0], &conjugate(&elements[1]), number, 2 * len);
            let [even, odd] = [even, odd].map(|part| self.code.name(part));
            vec![(number.clone(), add(&even, &odd)), (Expr::from(len) - number, conjugate(&subtract(&even, &odd)))]
        } else {
            let start = self.code.name(&line.number / done * (done * len) + &line.number % done + number * done);
            Vec::from_iter(elements.iter().enumerate().map(|(r, z)| (&start + r * stage.done * done, z.clone())))
        };
        self.code.when(line.exists, |code| {
            for (at, z) in results {
                code.push(Statement::Call(Expr::call("store", line.row.iter().cloned().chain([at, z]), Type::U32)));
            }
        });
    }

    /// Hands the results that `writer` has `held` to the butterflies of `reader`, which may each take a `mirrored`
    /// pair.
    ///
    /// The real and the imaginary parts take turns if workgroup memory cannot hold both.
    fn exchange(&mut self, held: &[Butterfly], writer: Stage, reader: Stage, mirrored: bool) -> Vec<Butterfly> {
        let (layout, len) = (Exchange::between(writer, reader, self.most_words), self.pass.len);
        let mut next = self.butterflies(reader);
        let mut places_of = |Butterfly { line, number, .. }: &Butterfly| {
            let own = self.code.name(layout.of_element(line.clone(), number.clone()));
            if mirrored {
                let mirror = self.code.name((Expr::from(len) - number) % len);
                return vec![own, self.code.name(layout.of_element(line.clone(), mirror))];
            }
            Vec::from_iter((0..reader.radix).map(|r| &own + layout.of_element(0, r * reader.butterflies)))
        };
        let places = Vec::from_iter(next.iter().map(&mut places_of));

        let at_once = if 2 * layout.words() <= self.most_words { 2 } else { 1 };
        let mut received = [Vec::new(), Vec::new()];
        for parts in [0, 1].chunks(at_once) {
            let planes = || parts.iter().enumerate().map(|(plane, &part)| (part, plane * layout.words()));
            // What was left there before must have been read.
            if self.code.shader.workgroup_words > 0 {
                self.code.push(Statement::Barrier);
            }
            self.code.shader.workgroup_words = self.code.shader.workgroup_words.max(at_once * layout.words());
            for Butterfly { line, number, exists, elements } in held {
                let own = self.code.name(layout.of_butterfly(line.clone(), number.clone()));
                let write = |code: &mut Code| {
                    for (r, z) in elements.iter().enumerate() {
                        let first = r * layout.result_stride;
                        planes().for_each(|(part, start)| code.share(start + first, &own, &z.part(part)));
                    }
                };
                match exists {
                    Some(exists) => self.code.when(exists.clone(), write),
                    None => write(self.code),
                }
            }
            self.code.push(Statement::Barrier);
            for (part, start) in planes() {
                received[part].extend(places.iter().flatten().map(|place| self.code.shared(start, place, Type::F32)));
            }
        }
        let [re, im] = received;
        let mut elements = re.into_iter().zip(im).map(|(re, im)| complex::complex(re, im));
        for (butterfly, places) in next.iter_mut().zip(&places) {
            butterfly.elements.extend(elements.by_ref().take(places.len()));
        }
        next
    }
}
