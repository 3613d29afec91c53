//! Loops that carry a state and stack their outputs.

use super::repeat::{Repeat, check_carry};
use super::tree::{flatten, unflatten};
use crate::graph::Trips;
use crate::{Array, Tree};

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
/// # lazuli::Result::Ok(())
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
/// # lazuli::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Scan {
    length: Option<usize>,
    reverse: bool,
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

    /// Like [`scan`], with these settings.
    #[track_caller]
    pub fn run<C: Tree, X: Tree, Y: Tree>(self, init: C, xs: X, body: impl FnOnce(C, X) -> (C, Y)) -> (C, Y) {
        let ((inits, carry_structure), (xs, x_structure)) = (flatten(init), flatten(xs));
        let Some(steps) = self.length.or_else(|| xs.first()?.shape().first().copied()) else {
            panic!("scan: it needs a length, or inputs with a first axis")
        };
        for (leaf, x) in xs.iter().enumerate() {
            assert!(
                x.shape().first() == Some(&steps),
                "scan: `{}` is {x:?}, not {steps} rows",
                x_structure.paths("xs")[leaf]
            );
        }
        let Some(device) = inits.iter().chain(&xs).next().map(|array| array.device().clone()) else {
            panic!("scan: it has no arrays")
        };

        let repeat = Repeat::new(&device, inits);
        let row = |x: &Array| {
            if steps == 0 { device.zeros(&x.shape()[1..], x.dtype()) } else { x.take_trusted(&repeat.step, 0) }
        };
        let (carry, y) =
            body(unflatten(&carry_structure, repeat.carries.clone()), unflatten(&x_structure, xs.iter().map(row)));
        let ((next, next_structure), (rows, y_structure)) = (flatten(carry), flatten(y));
        check_carry("scan", (&repeat.carries, &carry_structure), (&next, &next_structure));
        let (lasts, stacks) = repeat.finish(Trips::Counted { steps, reverse: self.reverse }, next, rows);
        (unflatten(&carry_structure, lasts), unflatten(&y_structure, stacks))
    }
}
