//! Derivatives.
//!
//! For reverse mode, a function is traced, and then replayed onto a [`Tape`]. Going back along that adds ordinary
//! operations to the graph, so gradients fuse like anything else, can be taken inside a loop's body, and can be
//! differentiated again. Forward mode needs no tape, and shares the slopes of the elementwise operations.

mod activity;
mod attention;
mod checkpoint;
mod convolution;
mod custom;
mod elementwise;
mod forward;
mod fourier;
mod jacobians;
mod linalg;
mod loops;
mod movement;
mod products;
mod reductions;
mod tape;

pub use checkpoint::checkpoint;
pub(super) use custom::with_gradient;
pub use custom::{custom_vjp, stop_gradient};
pub use forward::jvp;
pub use jacobians::{hessian, jacfwd, jacrev};

use super::tree::{flatten, unflatten};
use crate::array::Spec;
use crate::array::trace::Tracer;
use crate::graph::Function;
use crate::{Array, DType, Device, Structure, Tree};
use std::marker::PhantomData;
use tape::{Pass, Slot, Tape};

/// The gradient of `function`, whose result is one float, at `x`: a [`Tree`] of floats.
///
/// `function` is called once, on arrays without values. What it captures counts as constant. If the result depends on
/// `x` through something that has no gradient, this panics and names it.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let x = gpu.array(&[1.0f32, 2.0, 3.0], [3]);
/// let slope = |x| lazuli::grad(x, |x: lazuli::Array| x.pow(3).sum(..));
/// assert_eq!(slope(x.clone()).to_vec::<f32>()?, [3.0, 12.0, 27.0]);
/// assert_eq!(lazuli::grad(x, |x| slope(x).sum(..)).to_vec::<f32>()?, [6.0, 12.0, 18.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn grad<X: Tree>(x: X, function: impl FnOnce(X) -> Array) -> X {
    value_and_grad(x, function).1
}

/// What `function` gives at `x`, and its [`grad`].
///
/// The result may be a tree, such as `(loss, predictions)`. The gradient is that of its first array.
#[track_caller]
pub fn value_and_grad<X: Tree, Y: Tree>(x: X, function: impl FnOnce(X) -> Y) -> (Y, X) {
    let (value, pullback) = vjp(x, function);
    let first = pullback.outputs.0.first();
    let Some(loss) = first.filter(|spec| spec.dtype.is_float() && spec.shape.iter().all(|&size| size == 1)) else {
        let found = first.map_or("no array".into(), |spec| format!("{}{:?}", spec.dtype, spec.shape));
        panic!("grad: the function gave {found}, not one float: sum it, or use `vjp`")
    };
    let one = pullback.tape.device.ones(&loss.shape, DType::F32);
    (value, pullback.pull(vec![one]))
}

/// What `function` gives at `x`, and the [`Pullback`] that multiplies a vector by its Jacobian.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (y, pullback) = lazuli::vjp(gpu.array(&[1.0f32, 2.0], [2]), |x| x.square());
/// assert_eq!(y.to_vec::<f32>()?, [1.0, 4.0]);
/// assert_eq!(pullback.call(gpu.array(&[10.0f32, 100.0], [2])).to_vec::<f32>()?, [20.0, 400.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn vjp<X: Tree, Y: Tree>(x: X, function: impl FnOnce(X) -> Y) -> (Y, Pullback<X, Y>) {
    let (arguments, input) = flatten(x);
    let device = check_floats("grad", &arguments, &input);
    let (mut tracer, specs) = (Tracer::new(device), Vec::from_iter(arguments.iter().map(Spec::of)));
    let (results, output) = flatten(function(unflatten(&input, tracer.params(specs.clone()))));
    let traced = tracer.finish::<Function>(&results);

    let mut tape = Tape::new(device);
    let given = arguments.iter().map(|argument| (argument, true));
    let given = given.chain(traced.captures.iter().map(|capture| (capture, false)));
    let params = Vec::from_iter(given.map(|(array, active)| tape.input(array, active)));
    let results = tape.record(&traced.function, &params);
    let values = results.iter().zip(&traced.outputs).map(|(&result, spec)| tape.value(result).shaped(&spec.shape));
    let value = unflatten(&output, values);
    (value, Pullback { tape, results, inputs: (specs, input), outputs: (traced.outputs, output), trees: PhantomData })
}

/// The second half of a [`vjp`].
///
/// It holds every intermediate array of the function, so while it lives, evaluating the result stores them all.
pub struct Pullback<X, Y> {
    tape: Tape,
    results: Vec<Slot>,
    inputs: (Vec<Spec>, Structure),
    outputs: (Vec<Spec>, Structure),
    trees: PhantomData<fn(Y) -> X>,
}

impl<X: Tree, Y: Tree> Pullback<X, Y> {
    /// The gradient of `sum(cotangent * result)`. `cotangent` has the shapes of the result.
    #[track_caller]
    pub fn call(&self, cotangent: Y) -> X {
        let (cotangents, structure) = flatten(cotangent);
        check_like("vjp: the cotangent", (&cotangents, &structure), (&self.outputs.0, &self.outputs.1));
        self.pull(cotangents)
    }

    /// The gradient, given the cotangents of the first results.
    #[track_caller]
    fn pull(&self, cotangents: Vec<Array>) -> X {
        let mut pass = Pass::new(&self.tape);
        self.results.iter().zip(cotangents).for_each(|(&result, cotangent)| pass.add(result, || cotangent));
        pass.run();
        let gradients = self.inputs.0.iter().enumerate();
        unflatten(&self.inputs.1, gradients.map(|(slot, spec)| pass.take(slot).astype(spec.dtype).shaped(&spec.shape)))
    }
}

/// Panics unless the `arguments` are floats and there is one, and gives their device.
#[track_caller]
fn check_floats<'a>(operation: &str, arguments: &'a [Array], structure: &Structure) -> &'a Device {
    let Some(first) = arguments.first() else { panic!("{operation}: there are no arrays to vary") };
    if let Some(leaf) = arguments.iter().position(|argument| !argument.dtype().is_float()) {
        let (path, argument) = (&structure.paths("x")[leaf], &arguments[leaf]);
        panic!("{operation}: `{path}` is {argument:?}, and only floats have gradients");
    }
    first.device()
}

/// Panics unless a tree has the structure and the shapes of another.
#[track_caller]
fn check_like(what: &str, given: (&[Array], &Structure), wanted: (&[Spec], &Structure)) {
    assert!(given.1 == wanted.1, "{what} has {:?}, not {:?}", given.1.paths(""), wanted.1.paths(""));
    for (leaf, (array, spec)) in given.0.iter().zip(wanted.0).enumerate() {
        let path = || given.1.paths("").remove(leaf);
        assert!(*array.shape() == *spec.shape, "{what}{} is {array:?}, not of the shape {:?}", path(), spec.shape);
    }
}
