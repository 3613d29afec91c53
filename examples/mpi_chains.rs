//! Metropolis chains, spread over ranks, adapt one step size together. Any number of ranks gives the same draws.
//!
//! ```sh
//! cargo build --features mpi --example mpi_chains && mpirun -n 4 target/debug/examples/mpi_chains
//! ```

use lazuli::distributed::{self, Group};
use lazuli::random::Key;
use lazuli::{Array, DType, Device, Error, Result, scan};

const CHAINS: usize = 240;
const WARM_UP_WINDOWS: usize = 12;
/// The steps of a window. The ranks talk only between windows.
const STEPS: usize = 100;
const TARGET_ACCEPTANCE: f32 = 0.3;

/// A banana: `x` is a unit normal, and so is `y - x²`.
fn log_density([x, y]: &[Array; 2]) -> Array {
    -0.5 * (x.square() + (y - x.square()).square())
}

/// Moves the chains with these `numbers` through a window. Gives their new positions, and how many moves they made.
fn window(start: [Array; 2], numbers: &Array, key: &Key, step_size: f32) -> ([Array; 2], Array) {
    let (end, moves) = scan(start, key.split_n(STEPS), |old, key| {
        // A chain's draws depend on its number, and not on the rank that has it.
        let [for_x, for_y, for_choice] = key.fold_in(numbers).split();
        let new = [&old[0] + for_x.normal([]) * step_size, &old[1] + for_y.normal([]) * step_size];
        let accepted = for_choice.uniform([]).log().less(log_density(&new) - log_density(&old));
        (lazuli::tree_zip(new, old, |new, old| accepted.select(new, old)), accepted)
    });
    (end, moves.astype(DType::I32).sum(..))
}

/// The last draw of every chain, and the step size.
pub fn sample(group: &Group, gpu: &Device) -> Result<([Array; 2], f32)> {
    if !CHAINS.is_multiple_of(group.size()) {
        return Err(Error::Invalid(format!("{CHAINS} chains do not divide among {} ranks", group.size())));
    }
    let own = CHAINS / group.size();
    let (numbers, key) = (gpu.arange(own) + group.rank() * own, Key::new(gpu, 0));
    let (mut position, mut step_size) = ([(); 2].map(|()| gpu.zeros([own], DType::F32)), 0.1);
    for number in 0..WARM_UP_WINDOWS {
        let moves;
        (position, moves) = window(position, &numbers, &key.fold_in(number), step_size);
        // A sum of integers is exact, so it does not depend on how the chains are divided.
        let acceptance = group.all_sum(moves)?.item::<i32>()? as f32 / (CHAINS * STEPS) as f32;
        step_size *= (2.0 * (acceptance - TARGET_ACCEPTANCE)).exp();
    }
    let (draws, _) = window(position, &numbers, &key.fold_in(WARM_UP_WINDOWS), step_size);
    Ok((group.all_gather(draws)?, step_size))
}

fn main() {
    distributed::run(|group| -> Result<()> {
        let ([x, y], step_size) = sample(group, &Device::new()?)?;
        if group.rank() == 0 {
            let (x, y) = (x.mean(..).item::<f32>()?, y.mean(..).item::<f32>()?);
            println!("{CHAINS} chains on {} ranks chose a step size of {step_size:.4}", group.size());
            println!("their means are {x:.4} and {y:.4}, which should be near 0 and 1");
        }
        Ok(())
    });
}
