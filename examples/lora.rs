//! A low-rank adapter learns a change to a layer that stays frozen, and packed in 4 bits.

use lazuli::nn::{AdamW, Linear, Module, Optimizer, loss};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Array, DType, Device, Result, value_and_grad};

const WIDTH: usize = 64;
const RANK: usize = 2;

#[derive(Clone)]
struct Adapted {
    base: Linear,
    down: Linear,
    up: Linear,
}
lazuli::module!(Adapted { base, down, up });

impl Adapted {
    fn forward(&self, x: &Array) -> Array {
        self.base.forward(x) + self.up.forward(&self.down.forward(x))
    }
}

/// The loss at each update.
fn train(gpu: &Device) -> Result<Vec<f32>> {
    let [for_base, for_head, a, b, c, for_data] = Key::new(gpu, 0).split();
    let mut frozen = vec![Linear::new(&for_base, WIDTH, WIDTH), Linear::new(&for_head, WIDTH, WIDTH)];
    frozen.quantize(|_, _| Some(Format::Affine { bits: 4, group_size: 64 }))?;
    // The gradient reaches the adapter through this second quantized layer.
    let network = |layer: &Adapted, x: &Array| frozen[1].forward(&layer.forward(x).tanh());

    let teacher =
        Adapted { base: frozen[0].clone(), down: Linear::new(&a, WIDTH, RANK), up: Linear::new(&b, RANK, WIDTH) };
    let up = Linear { weight: gpu.zeros([WIDTH, RANK], DType::F32).into(), bias: None };
    let mut student = Adapted { base: frozen[0].clone(), down: Linear::new(&c, WIDTH, RANK), up };
    println!("training {:?}", student.trainable());

    let (adam, mut losses) = (AdamW::new(0.02).weight_decay(0.0), Vec::new());
    let mut state = adam.init(&student.trainable());
    for update in 0..200 {
        let x = for_data.fold_in(update).normal([32, WIDTH]);
        let (loss, gradients) = value_and_grad(student.trainable(), |trained| {
            loss::squared_error(&network(&student.with(trained), &x), &network(&teacher, &x)).mean(..)
        });
        student = student.with(adam.step(&mut state, student.trainable(), gradients));
        losses.push(loss.item()?);
    }
    Ok(losses)
}

fn main() -> Result<()> {
    for (update, loss) in train(&Device::new()?)?.into_iter().enumerate().step_by(20) {
        println!("update {update:3}: loss {loss:.2e}");
    }
    Ok(())
}

#[test]
fn it_learns() -> Result<()> {
    let losses = train(&Device::new()?)?;
    assert!(losses[199] < losses[0] / 100.0, "{} became {}", losses[0], losses[199]);
    Ok(())
}
