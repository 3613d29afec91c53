//! Many small clusters of equal masses, in which every pair attracts, moved by the leapfrog method.

use super::model::{Model, Problem, Sizes, Summary};
use lazuli::random::Key;
use lazuli::{Array, KeepDims, Result, fori_loop, vmap};

const BODIES: usize = 32;
const TIME_STEP: f32 = 0.01;
/// Added to each squared distance, so that close encounters stay gentle and a body does not pull on itself.
const SOFTENING: f32 = 0.01;

pub const GRAVITY: Model = Model {
    name: "n-body",
    full: Sizes { items: 1024, steps: 500 },
    small: Sizes { items: 12, steps: 20 },
    data,
    run,
    batched_by_hand: None,
    summarize,
};

/// The positions and the velocities.
fn data(problem: &Problem, key: Key) -> Vec<Array> {
    let ([for_positions, for_velocities], shape) = (key.split(), [problem.sizes.items, BODIES, 3]);
    vec![for_positions.normal(shape), 0.3 * for_velocities.normal(shape)]
}

fn accelerations(positions: &Array) -> Array {
    let offsets = positions.expand_dims(0) - positions.expand_dims(1);
    let inverse_distances = (offsets.square().sum(KeepDims(2)) + SOFTENING).rsqrt();
    (offsets * inverse_distances.square() * inverse_distances).mean(1)
}

fn run(problem: &Problem, data: &[Array]) -> Vec<Array> {
    let leapfrog = |_, [positions, velocities]: [Array; 2]| {
        let positions = positions + 0.5 * TIME_STEP * &velocities;
        let velocities = velocities + TIME_STEP * accelerations(&positions);
        [positions + 0.5 * TIME_STEP * &velocities, velocities]
    };
    vmap([data[0].clone(), data[1].clone()], |start| fori_loop(0..problem.sizes.steps as i32, start, leapfrog)).into()
}

fn summarize(_: &Problem, outputs: &[Array]) -> Result<Vec<Summary>> {
    Ok(vec![
        Summary::relative("mean square position", outputs[0].square().mean(..), 1e-3)?,
        Summary::relative("mean square velocity", outputs[1].square().mean(..), 1e-3)?,
    ])
}
