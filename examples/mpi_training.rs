//! Data-parallel training: each rank takes the gradient on its part of a batch, and all apply the sum.
//!
//! ```sh
//! cargo build --features mpi --example mpi_training && mpirun -n 4 target/debug/examples/mpi_training
//! ```

use lazuli::distributed::{self, Group};
use lazuli::nn::{AdamW, Linear, Module, Optimizer, loss};
use lazuli::random::Key;
use lazuli::{Array, Device, Result, value_and_grad};
use std::collections::BTreeMap;

const BATCH: usize = 64;
const UPDATES: usize = 100;

type Network = Vec<Linear>;

/// The same key gives every rank the same network.
pub fn network(gpu: &Device) -> Network {
    let [first, second] = Key::new(gpu, 0).split();
    vec![Linear::new(&first, 2, 32).with_bias(), Linear::new(&second, 32, 1).with_bias()]
}

/// The mean loss of batch number `update`, and its gradients. The network is to learn the product of its two inputs.
pub fn gradients(
    group: &Group,
    gpu: &Device,
    model: &Network,
    update: usize,
) -> Result<(Array, BTreeMap<String, Array>)> {
    let [start, end] = [group.rank(), group.rank() + 1].map(|rank| rank * BATCH / group.size());
    let inputs = Key::new(gpu, 1).fold_in(update).normal([BATCH, 2]).slice(0, start..end);
    let targets = inputs.at(1, 0) * inputs.at(1, 1);
    let own = value_and_grad(model.trainable(), |trained| {
        let layers = model.with(trained);
        let outputs = layers[1].forward(&layers[0].forward(&inputs).gelu()).squeeze(1);
        loss::squared_error(&outputs, &targets).sum(..) / BATCH
    });
    group.all_sum(own)
}

/// The loss at each update.
pub fn train(group: &Group, gpu: &Device) -> Result<Vec<f32>> {
    let (mut model, adam, mut losses) = (network(gpu), AdamW::new(0.03), Vec::new());
    let mut state = adam.init(&model.trainable());
    for update in 0..UPDATES {
        let (loss, gradients) = gradients(group, gpu, &model, update)?;
        model = model.with(adam.step(&mut state, model.trainable(), gradients));
        losses.push(loss.item()?);
    }
    Ok(losses)
}

fn main() {
    distributed::run(|group| -> Result<()> {
        let losses = train(group, &Device::new()?)?;
        for (update, loss) in losses.iter().enumerate().step_by(10).filter(|_| group.rank() == 0) {
            println!("update {update:3}: loss {loss:.4}");
        }
        Ok(())
    });
}
