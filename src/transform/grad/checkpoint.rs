//! Computing again on the way back, in place of storing.

use super::tape::{Pass, Slot, Tape};
use crate::array::Spec;
use crate::array::trace::{Traced, Tracer};
use crate::graph::{Callee, Function, Op};
use crate::transform::tree::{flatten, unflatten};
use crate::{Array, Tree};

/// `function(x)`, of which a gradient stores only the inputs. It computes the rest again when it gets there.
///
/// Around each of `n` layers, it keeps the intermediate arrays of one layer alive at a time and not those of all `n`.
///
/// ```
/// # use lazuli::{Array, checkpoint, grad};
/// # let gpu = lazuli::Device::new()?;
/// let layer = |x: Array| checkpoint(x, |x| x.square() + 1);
/// assert_eq!(grad(gpu.scalar(1.0f32), |x| layer(layer(x))).item::<f32>()?, 8.0);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[doc(alias = "remat")]
#[track_caller]
pub fn checkpoint<X: Tree, Y: Tree>(x: X, function: impl FnOnce(X) -> Y) -> Y {
    let (arguments, input) = flatten(x);
    let Some(device) = arguments.first().map(Array::device) else { return function(unflatten(&input, [])) };
    let mut tracer = Tracer::new(device);
    let (results, output) = flatten(function(unflatten(&input, tracer.params(arguments.iter().map(Spec::of)))));
    let traced: Traced = tracer.finish(&results);
    let inputs = traced.inputs(device, &arguments);
    unflatten(&output, device.parts(Op::Call(traced.function, Callee::Checkpoint), inputs, &traced.outputs))
}

impl Pass<'_> {
    /// Goes back through a [`checkpoint`] by another, which computes `callee` and then its gradient.
    pub(super) fn checkpoint(&mut self, callee: &Function, inputs: &[Slot], cotangents: &[Option<Array>]) {
        let outer = self.tape;
        let wanted = Vec::from_iter((0..inputs.len()).filter(|&number| self.needs_cotangent(inputs[number])));
        let arguments = Vec::from_iter(inputs.iter().map(|&input| outer.value(input).clone()));
        let gradients = checkpoint((arguments, cotangents.to_vec()), |(arguments, cotangents)| {
            let mut tape = Tape::new(&outer.device);
            let given = arguments.iter().zip(outer.activity(inputs));
            let params = Vec::from_iter(given.map(|(argument, active)| tape.input(argument, active)));
            let results = tape.record(callee, &params);
            let mut pass = Pass::new(&tape);
            for (result, cotangent) in results.into_iter().zip(cotangents) {
                cotangent.into_iter().for_each(|cotangent| pass.add(result, || cotangent));
            }
            pass.run();
            Vec::from_iter(wanted.iter().map(|&number| pass.take(params[number])))
        });
        wanted.iter().zip(gradients).for_each(|(&number, gradient)| self.add(inputs[number], || gradient));
    }
}
