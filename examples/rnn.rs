//! A recurrent network learns to repeat its input three steps later, trained through a scan. It draws `rnn.svg`.

mod plot;

use lazuli::nn::{AdamW, Linear, Module, Optimizer, loss};
use lazuli::random::Key;
use lazuli::{Array, DType, Device, Result, scan, value_and_grad};
use plot::{Panel, Series, over_time};

const STEPS: usize = 16;
const BATCH: usize = 16;
const HIDDEN: usize = 12;
const DELAY: usize = 3;

#[derive(Clone)]
struct Rnn {
    input: Linear,
    recurrent: Linear,
    output: Linear,
}
lazuli::module!(Rnn { input, recurrent, output });

impl Rnn {
    fn new(key: &Key) -> Self {
        let [a, b, c] = key.split();
        let (input, recurrent) = (Linear::new(&a, 1, HIDDEN).with_bias(), Linear::new(&b, HIDDEN, HIDDEN));
        Self { input, recurrent, output: Linear::new(&c, HIDDEN, 1) }
    }

    /// Maps `[steps, batch, 1]` to the same shape.
    fn forward(&self, xs: &Array) -> Array {
        let start = xs.device().zeros([xs.dim(1), HIDDEN], DType::F32);
        let (_, states) = scan(start, self.input.forward(xs), |h, x| {
            let h = (self.recurrent.forward(&h) + x).tanh();
            (h.clone(), h)
        });
        self.output.forward(&states)
    }
}

/// Noise, and the same noise delayed.
fn batch(key: &Key) -> (Array, Array) {
    let xs = key.normal([STEPS, BATCH, 1]);
    (xs.clone(), xs.slice(0, ..STEPS - DELAY).pad(0, DELAY, 0, 0))
}

/// The trained network, and its loss at each update.
fn train(gpu: &Device) -> Result<(Rnn, Vec<f32>)> {
    let [for_weights, for_data] = Key::new(gpu, 0).split();
    let (mut rnn, adam, mut losses) = (Rnn::new(&for_weights), AdamW::new(0.02), Vec::new());
    let mut state = adam.init(&rnn.trainable());
    for update in 0..200 {
        let (xs, targets) = batch(&for_data.fold_in(update));
        let (loss, gradients) = value_and_grad(rnn.trainable(), |trained| {
            loss::squared_error(&rnn.with(trained).forward(&xs), &targets).mean(..)
        });
        rnn = rnn.with(adam.step(&mut state, rnn.trainable(), gradients));
        losses.push(loss.item()?);
    }
    Ok((rnn, losses))
}

fn main() -> plot::Outcome {
    let gpu = Device::new()?;
    let ((rnn, losses), (xs, targets)) = (train(&gpu)?, batch(&Key::new(&gpu, 1)));
    println!("the loss went from {:.3} to {:.4}", losses[0], losses[losses.len() - 1]);
    let unseen = vec![
        Series::Line("delayed input", over_time(targets.at(1, 0).to_vec()?)),
        Series::Dots("output", over_time(rnn.forward(&xs).at(1, 0).to_vec()?)),
    ];
    let curve = vec![Series::Line("", over_time(losses.into_iter().map(f32::log10)))];
    let training = Panel { title: "Training".into(), axes: ["update", "log10 of the loss"], series: curve };
    plot::draw("rnn.svg", &[training, Panel { title: "A new sequence".into(), axes: ["step", "x"], series: unseen }])
}

#[test]
fn it_learns() -> Result<()> {
    let gpu = Device::new()?;
    let ((rnn, losses), (xs, targets)) = (train(&gpu)?, batch(&Key::new(&gpu, 1)));
    let unseen = loss::squared_error(&rnn.forward(&xs), &targets).mean(..).item::<f32>()?;
    assert!(losses[0] > 0.5 && unseen < 0.02, "{} became {unseen}", losses[0]);
    Ok(())
}
