//! Running a function of one example on many.

mod axes;
mod convolution;
mod rules;

pub use axes::TreeAxes;

use super::tree::{flatten, unflatten};
use crate::Tree;
use crate::array::Spec;
use crate::array::trace::Tracer;
use crate::graph::Function;
use rules::{Batcher, Lanes};

/// Runs `function` on each row of `x`, all at once, and stacks the results.
///
/// ```text
/// for i in 0..N:
///     y[i] = function(x[i])
/// ```
///
/// `x` and the result are [`Tree`]s, and what `function` captures is shared by all the rows, which are called lanes. It
/// is traced once, and may hold any operation, loop, draw or gradient. Each lane has its own conditions in
/// [`while_loop`](crate::while_loop) and [`cond`](crate::cond). [`Vmap`] maps other axes.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let halvings = lazuli::vmap(gpu.array(&[1, 8, 1000], [3]), |n| {
///     lazuli::while_loop((n, gpu.scalar(0)), |(n, _)| n.greater(1), |(n, count)| (n >> 1, count + 1)).1
/// });
/// assert_eq!(halvings.to_vec::<i32>()?, [0, 3, 9]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn vmap<X: Tree, Y: Tree>(x: X, function: impl FnOnce(X) -> Y) -> Y {
    Vmap::new().run(x, function)
}

/// The settings of a [`vmap`].
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (x, scale) = (gpu.arange(6).reshape([2, 3]), gpu.array(&[1, 10], [2]));
/// let scaled = lazuli::Vmap::new().in_axes((1, None)).out_axes(1).run((x, scale), |(column, scale)| column * scale);
/// assert_eq!(scaled.to_vec::<i32>()?, [0, 1, 2, 30, 40, 50]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Vmap {
    in_axes: TreeAxes,
    out_axes: TreeAxes,
}

impl Vmap {
    /// The lanes are the first axis of every input and output.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the axis of the lanes in the inputs. Every lane gets the whole of an input whose axis is `None`.
    pub fn in_axes(self, axes: impl Into<TreeAxes>) -> Self {
        Self { in_axes: axes.into(), ..self }
    }

    /// Sets the axis of the lanes in the outputs. An output whose axis is `None` must not depend on the lane.
    pub fn out_axes(self, axes: impl Into<TreeAxes>) -> Self {
        Self { out_axes: axes.into(), ..self }
    }

    /// Like [`vmap`], with these settings.
    #[track_caller]
    pub fn run<X: Tree, Y: Tree>(&self, x: X, function: impl FnOnce(X) -> Y) -> Y {
        let (arguments, input) = flatten(x);
        let (mut inputs, mut specs, mut first) = (Vec::new(), Vec::new(), None);
        for ((array, axis), path) in
            arguments.iter().zip(self.in_axes.of_leaves("in_axes", &input)).zip(input.paths("x"))
        {
            let Some(axis) = axis else {
                specs.push(Spec::of(array));
                inputs.push(Lanes::Shared(array.flatten()));
                continue;
            };
            let rank = array.ndim() as isize;
            assert!((-rank..rank).contains(&axis), "vmap: `{path}` is {array:?}, which has no axis {axis}");
            let rows = array.move_axis(axis, 0);
            let (lanes, first_path) = first.get_or_insert((rows.dim(0), path.clone()));
            assert!(rows.dim(0) == *lanes, "vmap: `{first_path}` has {lanes} lanes, and `{path}` has {}", rows.dim(0));
            specs.push(Spec::new(rows.dtype(), &rows.shape()[1..]));
            inputs.push(Lanes::Own(rows.flatten()));
        }
        let Some((lanes, _)) = first else { panic!("vmap: no input has an axis to map") };

        let batcher = Batcher { device: arguments[0].device().clone(), lanes };
        let mut tracer = Tracer::new(&batcher.device);
        let (results, output) = flatten(function(unflatten(&input, tracer.params(specs))));
        let traced = tracer.finish::<Function>(&results);
        inputs.extend(traced.captures.into_iter().map(Lanes::Shared));

        let mut outputs = Vec::new();
        let places = self.out_axes.of_leaves("out_axes", &output).into_iter().zip(output.paths("y"));
        for ((result, spec), (axis, path)) in
            batcher.call(&traced.function, inputs).iter().zip(traced.outputs).zip(places)
        {
            let rank = spec.shape.len() as isize + 1;
            outputs.push(match (axis, result) {
                (None, Lanes::Shared(shared)) => shared.shaped(&spec.shape),
                (None, _) => panic!("vmap: `{path}` depends on the lane, so it needs an axis"),
                (Some(axis), _) => {
                    assert!((-rank..rank).contains(&axis), "vmap: `{path}` is {spec:?}, and cannot get an axis {axis}");
                    batcher.spread(result).shaped(&[&[lanes], &spec.shape[..]].concat()).move_axis(0, axis)
                }
            });
        }
        unflatten(&output, outputs)
    }
}
