//! A sparse feed-forward layer in Q4_0: its predictor picks the neurons, and only their rows are read.

use lazuli::nn::{Module, SparseFeedForward};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Device, Result};

const WIDTH: usize = 1024;
const NEURONS: usize = 4096;

fn main() -> Result<()> {
    let gpu = Device::new()?;
    let [for_layer, for_input] = Key::new(&gpu, 0).split();
    let mut layer = SparseFeedForward::new(&for_layer, WIDTH, NEURONS, 128);
    layer.quantize(|name, _| (!name.starts_with("predictor")).then_some(Format::Q4_0))?;
    layer.eval()?;

    let x = for_input.normal([1, WIDTH]);
    let gate = layer.gate.clone().expect("a new layer has a gate");
    let (scores, hidden) = (layer.scores(&x), x.matmul(gate.t()).relu() * x.matmul(layer.up.t()));
    for threshold in [f32::NEG_INFINITY, 0.0, 0.3] {
        layer.threshold = threshold;
        let kept = scores.greater_equal(threshold);
        let dense = kept.select(&hidden, 0).matmul(&layer.down);
        println!(
            "threshold {threshold:4}: {:4} of {NEURONS} neurons, within {:.0e} of the dense block with the same mask",
            kept.sum(..).item::<i32>()?,
            (layer.forward(&x) - dense).abs().max(..).item::<f32>()?,
        );
    }
    println!("{}", gpu.profile(|| layer.forward(&x).eval())?);
    Ok(())
}
