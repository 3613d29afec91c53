//! Gradients that are not the ones which the operations would give.

use super::check_like;
use super::tape::{Pass, Slot};
use crate::array::Spec;
use crate::array::trace::Tracer;
use crate::graph::{Callee, Function, Node, Op};
use crate::transform::tree::{flatten, unflatten};
use crate::{Array, Tree};
use std::sync::Arc;

/// [`Array::stop_gradient`] for each array of a tree.
pub fn stop_gradient<X: Tree>(x: X) -> X {
    let (arrays, structure) = flatten(x);
    unflatten(&structure, arrays.iter().map(Array::stop_gradient))
}

/// `forward(x)`, whose gradient `backward` gives: from `x`, the result and the result's cotangent, it makes that of `x`.
///
/// Each is called at most once. `backward` is traced at once, so it cannot use this same rule. What it gives for arrays
/// that are not floats is ignored. What `forward` captures has no gradient: pass it in `x`.
///
/// ```
/// # use lazuli::{Array, custom_vjp, grad};
/// # let gpu = lazuli::Device::new()?;
/// let straight_through = |x: Array| custom_vjp(x, |x| x.round(), |_x, _y, cotangent| cotangent);
/// let gradient = grad(gpu.scalar(2.2f32), |x| straight_through(x).square());
/// assert_eq!(gradient.item::<f32>()?, 4.0);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn custom_vjp<X: Tree, Y: Tree>(x: X, forward: impl FnOnce(X) -> Y, backward: impl FnOnce(X, Y, Y) -> X) -> Y {
    let (xs, input) = flatten(x);
    let y = forward(unflatten(&input, xs.iter().map(Array::stop_gradient)));
    let Some(device) = xs.iter().find(|x| x.is_traced()).map(Array::device) else { return y };
    let (ys, output) = flatten(y);
    let [x_specs, y_specs] = [&xs, &ys].map(|arrays| Vec::from_iter(arrays.iter().map(Spec::of)));

    let mut tracer = Tracer::new(device);
    let x = unflatten(&input, tracer.params(x_specs.clone()));
    let [y, cotangent] = [(); 2].map(|()| unflatten(&output, tracer.params(y_specs.iter().cloned())));
    let (gradients, structure) = flatten(backward(x, y, cotangent));
    check_like("custom_vjp: the gradient", (&gradients, &structure), (&x_specs, &input));
    let rule = tracer.finish::<Arc<Function>>(&gradients);

    unflatten(&output, with_gradient(&xs, &ys, rule.function, &rule.captures))
}

/// `ys`, whose cotangents `rule` takes to those of `xs`. Its parameters are `xs`, `ys`, the cotangents and `captures`.
pub(in crate::transform) fn with_gradient(
    xs: &[Array],
    ys: &[Array],
    rule: Arc<Function>,
    captures: &[Array],
) -> Vec<Array> {
    // A call that only hands the results on, and so costs nothing, keeps all that the rule needs in reach.
    let (device, inputs) = (xs[0].device(), Vec::from_iter(xs.iter().chain(ys).chain(captures)));
    let params = inputs.iter().map(|input| Node::input(input.ty())).collect();
    let identity = Function::new(inputs.len(), params, (xs.len()..xs.len() + ys.len()).collect());
    let op = Op::Call(Arc::new(identity), Callee::WithGradient(rule));
    device.parts(op, device.ids(inputs), &Vec::from_iter(ys.iter().map(Spec::of)))
}

impl Pass<'_> {
    /// Goes back through a [`custom_vjp`].
    pub(super) fn custom(
        &mut self,
        rule: &Arc<Function>,
        inputs: &[Slot],
        outputs: &[Option<Slot>],
        cotangents: &[Option<Array>],
    ) {
        let (tape, (xs, rest)) = (self.tape, inputs.split_at(rule.results.len()));
        let (ys, captures) = rest.split_at(cotangents.len());
        let mut arguments = Vec::from_iter(xs.iter().map(|&x| tape.value(x).clone()));
        // The call's own outputs, so that a second derivative goes through the rule again.
        arguments.extend(outputs.iter().flatten().map(|&output| tape.value(output).clone()));
        for (&y, cotangent) in ys.iter().zip(cotangents) {
            let like = tape.value(y);
            arguments.push(cotangent.as_ref().map_or_else(|| like.zeros_like(), |given| given.astype(like.dtype())));
            assert!(
                cotangent.is_none() || !self.needs_cotangent(y),
                "grad: an array that `custom_vjp` captures has no gradient: pass it as an input"
            );
        }
        arguments.extend(captures.iter().map(|&capture| tape.value(capture).clone()));
        let specs = Vec::from_iter(rule.result_types().map(Spec::flat));
        let gradients = tape.device.parts(Op::Call(rule.clone(), Callee::Plain), tape.device.ids(&arguments), &specs);
        xs.iter().zip(gradients).for_each(|(&x, gradient)| self.add(x, || gradient));
    }
}
