//! Attention for many queries in f16, by itself and with its gradient.

use crate::harness::{Bench, Outcome, check, floats};
use crate::weights::normal;
use lazuli::{Array, Attention, DType, vjp};

/// The heads, the tokens, the features of a head, and whether it is causal.
const SHAPES: [(usize, usize, usize, bool); 5] = [
    (768, 128, 64, false),
    (96, 1536, 64, false),
    (32, 4096, 128, true),
    (8, 16_384, 128, true),
    (16, 2048, 256, true),
];
/// The calls that one time is taken of.
const CALLS: usize = 4;

/// The output, and then any gradients.
fn attend([q, k, v, cotangent]: &[Array; 4], settings: &Attention, has_gradient: bool) -> Vec<Array> {
    let (output, pullback) = vjp([q, k, v].map(Array::clone), |[q, k, v]| q.attention(&k, &v, settings));
    [output].into_iter().chain(has_gradient.then(|| pullback.call(cotangent.clone())).into_iter().flatten()).collect()
}

pub fn run(bench: &Bench) -> Outcome {
    for (heads, tokens, dim, causal) in bench.sized(&SHAPES[..], &[(2, 100, 32, true)]).iter().copied() {
        let settings = if causal { Attention::new().causal() } else { Attention::new() };
        let operands = |call: usize| {
            [0, 1, 2, 3].map(|part| normal(&bench.gpu, 4 * call + part, &[1, heads, tokens, dim], DType::F16))
        };
        let calls = Vec::from_iter((0..CALLS).map(operands));
        bench.gpu.eval(calls.iter().flatten())?;
        // The first head in f32, which takes other kernels.
        let want = attend(&calls[0].each_ref().map(|x| x.slice(1, ..1).astype(DType::F32)), &settings, true);
        for (got, want) in attend(&calls[0], &settings, true).iter().zip(&want) {
            let want = Vec::from_iter(floats(want)?.into_iter().map(f64::from));
            check("attention", &floats(&got.slice(1, ..1))?, &want, 2e-3)?;
        }
        for (has_gradient, kind) in [(false, "attention"), (true, "attention and gradient")] {
            let micros =
                bench.time(|| calls.iter().flat_map(|call| attend(call, &settings, has_gradient)).collect())?;
            let name = format!("{kind} {heads}x{tokens}x{dim}{}", if causal { " causal" } else { "" });
            bench.report(&name, micros / CALLS as f64, "");
        }
    }
    Ok(())
}
