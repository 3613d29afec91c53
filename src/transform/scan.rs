//! Loops that carry a state and stack their outputs.

use super::carry::check_carry;
use super::tree::{flatten, unflatten};
use crate::array::Spec;
use crate::array::repeat::Repeat;
use crate::array::trace::{Traced, Tracer};
use crate::graph::Trips;
use crate::{Array, DType, Device, Structure, Tree};
use std::ops::Range;

/// Runs `body` once for each row of `xs`, carrying a state from step to step and stacking what each step puts out.
///
/// ```text
/// carry = init
/// for t in 0..T:
///     carry, ys[t] = body(carry, xs[t])
/// return carry, ys
/// ```
///
/// The carry, the inputs and the outputs are [`Tree`]s. `body` is called once, on arrays without values, and must
/// return a carry with the shapes and dtypes that it was given. Time and memory are linear in `T`: each row is written
/// once, in place, and outputs that are dropped are not computed. [`Scan`] has more settings.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (total, running) = lazuli::scan(gpu.scalar(0), gpu.arange(5), |sum, x| {
///     let sum = sum + x;
///     (sum.clone(), sum)
/// });
/// assert_eq!(running.to_vec::<i32>()?, [0, 1, 3, 6, 10]);
/// assert_eq!(total.item::<i32>()?, 10);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn scan<C: Tree, X: Tree, Y: Tree>(init: C, xs: X, body: impl FnOnce(C, X) -> (C, Y)) -> (C, Y) {
    Scan::new().run(init, xs, body)
}

/// A [`scan`] of `steps` steps that has no inputs.
#[track_caller]
pub fn scan_n<C: Tree, Y: Tree>(init: C, steps: usize, body: impl FnOnce(C) -> (C, Y)) -> (C, Y) {
    Scan::new().length(steps).run(init, (), |carry, ()| body(carry))
}

/// The settings of a [`scan`].
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (_, remaining) = lazuli::Scan::new().reverse().run(gpu.scalar(0), gpu.arange(4), |sum, x| {
///     let sum = sum + x;
///     (sum.clone(), sum)
/// });
/// assert_eq!(remaining.to_vec::<i32>()?, [6, 6, 5, 3]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    length: Option<usize>,
    reverse: bool,
    pub(super) thin: usize,
}

impl Default for Scan {
    fn default() -> Self {
        Self { length: None, reverse: false, thin: 1 }
    }
}

impl Scan {
    /// A forward scan, as long as its inputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of steps, which a scan without inputs needs.
    pub fn length(self, steps: usize) -> Self {
        Self { length: Some(steps), ..self }
    }

    /// Runs from the last row to the first. Row `t` of the outputs still belongs to row `t` of the inputs.
    pub fn reverse(self) -> Self {
        Self { reverse: true, ..self }
    }

    /// Keeps the outputs of only every `every`-th step, starting with step number `every`. The others are not computed.
    ///
    /// All the steps still run, and the stacks have `steps / every` rows.
    #[track_caller]
    pub fn thin(self, every: usize) -> Self {
        assert!(every > 0, "scan: cannot keep every 0th step");
        Self { thin: every, ..self }
    }

    /// Like [`scan`], with these settings.
    #[track_caller]
    pub fn run<C: Tree, X: Tree, Y: Tree>(self, init: C, xs: X, body: impl FnOnce(C, X) -> (C, Y)) -> (C, Y) {
        let (traced, inits) = self.trace(init, xs, body);
        let (lasts, stacks) = traced.run(inits, 0..traced.steps);
        (unflatten(&traced.carry, lasts), unflatten(&traced.output, stacks))
    }

    /// Traces `body`, and gives the arrays of `init` with it.
    #[track_caller]
    pub(super) fn trace<C: Tree, X: Tree, Y: Tree>(
        self,
        init: C,
        xs: X,
        body: impl FnOnce(C, X) -> (C, Y),
    ) -> (TracedScan, Vec<Array>) {
        let ((inits, carry), (xs, input)) = (flatten(init), flatten(xs));
        let Some(steps) = self.length.or_else(|| xs.first()?.shape().first().copied()) else {
            panic!("scan: it needs a length, or inputs with a first axis")
        };
        for (leaf, x) in xs.iter().enumerate() {
            assert!(
                x.shape().first() == Some(&steps),
                "scan: `{}` is {x:?}, not {steps} rows{}",
                input.paths("xs")[leaf],
                if x.ndim() == 0 && x.dtype() == DType::U32 {
                    ". A key needs `split_n` to give one for each step"
                } else {
                    ""
                }
            );
        }
        let Some(device) = inits.iter().chain(&xs).next().map(|array| array.device().clone()) else {
            panic!("scan: it has no arrays")
        };

        let mut tracer = Tracer::new(&device);
        let carries = tracer.params(inits.iter().map(Spec::of));
        let rows = tracer.params(xs.iter().map(|x| Spec::new(x.dtype(), &x.shape()[1..])));
        let (next, y) = body(unflatten(&carry, carries), unflatten(&input, rows));
        let ((next, next_carry), (ys, output)) = (flatten(next), flatten(y));
        check_carry("scan", (&inits, &carry), (&next, &next_carry));
        (
            TracedScan { body: tracer.finish(&[next, ys].concat()), settings: self, device, steps, xs, carry, output },
            inits,
        )
    }
}

/// A scan that can be run, whole or in parts.
pub(super) struct TracedScan {
    body: Traced,
    settings: Scan,
    pub device: Device,
    pub steps: usize,
    xs: Vec<Array>,
    pub carry: Structure,
    pub output: Structure,
}

impl TracedScan {
    /// Runs the steps `visits`, counted in the order in which they happen. The first is a multiple of the thinning.
    #[track_caller]
    pub fn run(&self, inits: Vec<Array>, visits: Range<usize>) -> (Vec<Array>, Vec<Array>) {
        let Scan { reverse, thin, .. } = self.settings;
        let (groups, rest) = (visits.len() / thin, visits.len() % thin);
        let grouped = groups * thin;
        let first_row = if reverse { self.steps - visits.start - grouped } else { visits.start };

        let repeat = Repeat::new(&self.device, Trips::Counted { steps: groups, reverse }, inits);
        // A bare step lets the compiler bind only the rows of the inputs that are being read.
        let start =
            if (thin, visits.len()) == (1, self.steps) { repeat.step.clone() } else { &repeat.step * thin + first_row };
        let carries = self.advance(repeat.carries.clone(), &(&start + usize::from(reverse)), thin - 1);
        let (next, rows) =
            self.step(carries, &if reverse || thin == 1 { start } else { start + (thin - 1) }, groups > 0);
        let (lasts, stacks) = repeat.finish(next, rows);

        let rest_row = if reverse { first_row - rest } else { first_row + grouped };
        (self.advance(lasts, &self.device.full([], rest_row, DType::U32), rest), stacks)
    }

    /// Runs `steps` steps on the rows from `start` up, and keeps no outputs.
    #[track_caller]
    fn advance(&self, carries: Vec<Array>, start: &Array, steps: usize) -> Vec<Array> {
        if steps == 0 {
            return carries;
        }
        let repeat = Repeat::new(&self.device, Trips::Counted { steps, reverse: self.settings.reverse }, carries);
        let (next, _) = self.step(repeat.carries.clone(), &(start + &repeat.step), true);
        repeat.finish(next, Vec::new()).0
    }

    /// The next carries and the outputs, for `row` of the inputs. A step that never runs only needs its shapes.
    #[track_caller]
    fn step(&self, mut arguments: Vec<Array>, row: &Array, runs: bool) -> (Vec<Array>, Vec<Array>) {
        let carries = arguments.len();
        arguments.extend(
            self.xs
                .iter()
                .map(|x| if runs { x.take_trusted(row, 0) } else { self.device.zeros(&x.shape()[1..], x.dtype()) }),
        );
        let mut next = self.body.call(&self.device, &arguments);
        let rows = next.split_off(carries);
        (next, rows)
    }
}
