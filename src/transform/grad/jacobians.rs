//! Whole matrices of derivatives, as a [`vmap`] over the rows of an identity matrix.

use super::{check_floats, jvp, vjp};
use crate::transform::tree::{flatten, unflatten};
use crate::{Array, DType, Tree, vmap};

/// The Jacobian of `function` at `x`, by one [`jvp`] for each element of `x`. It suits few inputs and many outputs.
///
/// The result is a tree like `x`. Each of its arrays has the axes of the function's result, and then its own.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let jacobian = lazuli::jacfwd(gpu.array(&[2.0f32, 3.0], [2]), |x| &x * x.at(0, 0));
/// assert_eq!(jacobian.to_vec::<f32>()?, [4.0, 0.0, 3.0, 2.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn jacfwd<X: Tree>(x: X, function: impl FnOnce(X) -> Array) -> X {
    let (arguments, input) = flatten(x);
    let device = check_floats("jacfwd", &arguments, &input);
    let ends = Vec::from_iter(arguments.iter().scan(0, |end, argument| {
        *end += argument.size();
        Some(*end)
    }));
    let (&total, cuts) = ends.split_last().expect("there are arrays");
    let columns = vmap(device.eye(total, DType::F32), |direction| {
        let tangents = direction.split_at(cuts, 0).into_iter().zip(&arguments).map(|(part, x)| part.shaped(x.shape()));
        jvp(unflatten::<X>(&input, arguments.clone()), unflatten(&input, tangents), function).1
    });
    let blocks = columns.move_axis(0, -1).split_at(cuts, -1).into_iter().zip(&arguments);
    unflatten(&input, blocks.map(|(block, x)| block.shaped(&[&columns.shape()[1..], x.shape()].concat())))
}

/// The same Jacobian as [`jacfwd`]'s, by one [`vjp`] for each element of the result. It suits many inputs and few
/// outputs.
#[track_caller]
pub fn jacrev<X: Tree>(x: X, function: impl FnOnce(X) -> Array) -> X {
    let (y, pullback) = vjp(x, function);
    let (rows, input) = flatten(vmap(y.device().eye(y.size(), DType::F32), |row| pullback.call(row.shaped(y.shape()))));
    unflatten(&input, rows.iter().map(|rows| rows.shaped(&[y.shape(), &rows.shape()[1..]].concat())))
}

/// The second derivatives of `function` at `x`. It has the axes of the function's result, and then those of `x` twice.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let curvature = lazuli::hessian(gpu.array(&[2.0f32, 3.0], [2]), |x| x.at(0, 0).square() * x.at(0, 1));
/// assert_eq!(curvature.to_vec::<f32>()?, [6.0, 4.0, 4.0, 0.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn hessian(x: Array, function: impl FnOnce(Array) -> Array) -> Array {
    jacfwd(x, |x| jacrev(x, function))
}
