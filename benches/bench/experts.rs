//! Mixture-of-experts layers, and whether their time depends on what else the process has done.

use crate::harness::{Bench, Outcome, check, ensure, floats, median};
use crate::weights::{FOUR_BITS, bytes, normal, weight};
use lazuli::nn::{Module, SwitchGlu, SwitchLinear};
use lazuli::quant::Format;
use lazuli::{Array, DType, Weight, compile};
use std::time::{Duration, Instant};

const TOKENS: usize = 88;

/// The width, the hidden size, the experts, and how many a token uses.
fn sizes(bench: &Bench) -> [usize; 4] {
    bench.sized([2048, 768, 128, 8], [64, 64, 8, 2])
}

fn switch_glu(bench: &Bench, seed: usize, format: Option<Format>) -> Outcome<SwitchGlu> {
    let [width, hidden, experts, _] = sizes(bench);
    let linear = |part, shape: [usize; 3]| {
        weight(&bench.gpu, 3 * seed + part, &shape, DType::BF16, format).map(|weight| SwitchLinear { weight })
    };
    Ok(SwitchGlu {
        gate_proj: linear(0, [experts, hidden, width])?,
        up_proj: linear(1, [experts, hidden, width])?,
        down_proj: linear(2, [experts, width, hidden])?,
    })
}

/// Tokens, and the experts that each has chosen.
fn input(bench: &Bench, seed: usize) -> Outcome<(Array, Array)> {
    let [width, _, experts, chosen] = sizes(bench);
    let x = normal(&bench.gpu, 1000 + seed, &[TOKENS, width], DType::BF16);
    let choices = normal(&bench.gpu, 2000 + seed, &[TOKENS, experts], DType::F32).top_k(chosen, -1).1;
    bench.gpu.eval([&x, &choices])?;
    Ok((x, choices))
}

/// Checks the last choice of the last token on the host.
fn check_layer(layer: &SwitchGlu, (x, choices): &(Array, Array)) -> Outcome {
    let (y, expert) = (layer.forward(x, choices), choices.at(0, -1).at(0, -1));
    y.eval()?;
    let apply = |weight: &Weight, x: &[f64]| -> Outcome<Vec<f64>> {
        Ok(floats(&weight.rows(&expert, DType::F32))?
            .chunks(x.len())
            .map(|row| row.iter().zip(x).map(|(&w, x)| f64::from(w) * x).sum())
            .collect())
    };
    let x: Vec<f64> = floats(&x.at(0, -1))?.into_iter().map(f64::from).collect();
    let hidden = apply(&layer.gate_proj.weight, &x)?
        .into_iter()
        .zip(apply(&layer.up_proj.weight, &x)?)
        .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up);
    check(
        "the layer",
        &floats(&y.at(0, -1).at(0, -1))?,
        &apply(&layer.down_proj.weight, &hidden.collect::<Vec<_>>())?,
        1e-2,
    )
}

pub fn layer(bench: &Bench) -> Outcome {
    let inputs: Vec<_> = (0..bench.sized(10, 1)).map(|seed| input(bench, seed)).collect::<Outcome<_>>()?;
    for (name, format) in [("16-bit", None), ("4-bit", Some(FOUR_BITS))] {
        let layer = switch_glu(bench, 0, format)?;
        check_layer(&layer, &inputs[0])?;
        let size: f64 = layer.parameters().values().map(bytes).sum();
        let all = compile(move |inputs: Vec<(Array, Array)>| {
            Vec::from_iter(inputs.iter().map(|(x, choices)| layer.forward(x, choices)))
        });
        let micros = bench.time(|| all.call(inputs.clone()))? / inputs.len() as f64;
        bench.report(
            &format!("switch-glu {name} {TOKENS} tokens"),
            micros,
            &format!("{:.0} GB/s of all experts' weights", size / micros * 1e-3),
        );
    }
    Ok(())
}

/// Parses many small files and keeps the results, churns the heap, and idles.
fn live_a_little() -> Outcome<impl Sized> {
    let (folder, mut kept, mut heap) = (tempfile::tempdir()?, Vec::new(), vec![Vec::new(); 50_000]);
    for number in 0..10_000 {
        let path = folder.path().join(format!("{number}.yaml"));
        std::fs::write(
            &path,
            format!(
                "task: case_{number}\nmetrics:\n  - name: accuracy\n    weight: {}\nshots: [1, 2, {number}]\n",
                number % 7
            ),
        )?;
        kept.push(yaml_rust2::YamlLoader::load_from_str(&std::fs::read_to_string(path)?)?);
    }
    for turn in 0..500_000usize {
        heap[turn * 7919 % 50_000] = vec![turn as u8; turn * 31 % 4000];
    }
    std::thread::sleep(Duration::from_secs(2));
    Ok((kept, heap))
}

pub fn host_history(bench: &Bench) -> Outcome {
    // As many of the 28 layers as fit.
    let mut layers: Vec<_> =
        (0..bench.sized(28, 4)).map_while(|seed| switch_glu(bench, seed, Some(FOUR_BITS)).ok()).collect();
    ensure(!layers.is_empty(), || "not one layer fits in memory".into())?;
    layers.truncate(if layers.len() == bench.sized(28, 4) { usize::MAX } else { layers.len().div_ceil(2) });
    let (x, choices) = input(bench, 0)?;
    check_layer(&layers[0], &(x.clone(), choices.clone()))?;
    // Built afresh at each call, as the heap's state could slow that too.
    let call = || -> Outcome<f64> {
        let start = Instant::now();
        let y =
            layers.iter().fold(x.clone(), |x, layer| (layer.forward(&x, &choices).sum(1) + &x).rms_norm(None, 1e-5));
        y.eval()?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    };
    let measure = |when: &str| -> Outcome<f64> {
        // The median takes seconds, since the speed of a shared CPU drifts, and a GPU that has idled starts slowly.
        let (first, rest) = (call()?, median((0..bench.sized(301, 31)).map(|_| call()).collect::<Outcome<_>>()?));
        bench.report(
            &format!("host-history {} layers {when}", layers.len()),
            rest,
            &format!("the first call took {first:.0} µs"),
        );
        Ok(rest)
    };

    bench.warm_up(call)?;
    let (before, counters, _history) = (measure("before")?, bench.gpu.counters(), live_a_little()?);
    let (after, made) = (measure("after")?, (bench.gpu.counters() - counters).created());
    ensure(made == 0, || format!("{made} plans, pipelines, bind groups or buffers were made"))?;
    // A software adapter shares its cores with everything else, so its times wander by more than this.
    ensure(after <= 1.05 * before || bench.gpu.adapter().software, || {
        format!("the median grew by {:.0}%", 100.0 * (after / before - 1.0))
    })
}
