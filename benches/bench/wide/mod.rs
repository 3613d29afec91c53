//! The wide benchmark: every operation of [`table`], checked and then timed through `eval` and through `compile`.
//!
//! With `--json` it prints the cases for `benches/peers/wide.py`. Otherwise it compares each with a plain copy of as many
//! bytes, which only products and sorts have a reason to be far from.

mod case;
mod inputs;
mod table;

use crate::harness::{Bench, Outcome, ensure, median};
use case::{Case, Samples};
use lazuli::{Array, DType, Device, compile};
use std::time::{Duration, Instant};

/// The median microseconds to build what `work` gives, evaluate it and wait.
fn time(gpu: &Device, work: impl Fn() -> Vec<Array>) -> Outcome<f64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || times.len() < 15 && start.elapsed() < Duration::from_millis(5) {
        let clock = Instant::now();
        gpu.eval(&work())?;
        times.push(clock.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times))
}

struct Measured {
    /// Through `eval` and through `compile`.
    micros: [f64; 2],
    bytes: u64,
    samples: Samples,
}

fn measure(gpu: &Device, case: &Case) -> Outcome<Measured> {
    let (arguments, own) = (case.arguments(gpu), case.clone());
    gpu.eval(&arguments)?;
    let compiled = compile(move |arguments: Vec<Array>| own.run(&arguments));
    let samples =
        case.check(&arguments, &[&|arguments| case.run(arguments), &|arguments| compiled.call(arguments.to_vec())])?;
    let bytes = arguments.iter().chain(&case.run(&arguments)).map(Array::bytes).sum();
    let micros = [time(gpu, || case.run(&arguments))?, time(gpu, || compiled.call(arguments.clone()))?];
    Ok(Measured { micros, bytes, samples })
}

/// The time that it takes to read and write some bytes, as a line through a tiny copy and a large one.
fn copy_time(bench: &Bench) -> Outcome<impl Fn(u64) -> f64 + use<>> {
    let len = bench.sized(1 << 25, 1 << 20);
    let [tiny, large] = [1, len].map(|len| bench.gpu.ones([len], DType::F32));
    bench.gpu.eval([&tiny, &large])?;
    let (least, most) = (bench.time(|| vec![&tiny + 1])?, bench.time(|| vec![&large + 1])?);
    Ok(move |bytes| least + (most - least) * bytes as f64 / (8 * len) as f64)
}

pub fn run(bench: &Bench) -> Outcome {
    let seed = bench.option("--seed").map_or(Ok(0), str::parse).map_err(|_| "`--seed` takes a whole number")?;
    let (copy_time, mut lines, mut means, mut wrong) = (copy_time(bench)?, Vec::new(), Vec::new(), 0);
    for (family, rows) in table::families() {
        let is_chosen = |row: &&case::Row| {
            bench.option("--only").is_none_or(|only| row.name.contains(only) || family.contains(only))
        };
        let mut speeds = Vec::new();
        for case in rows.iter().filter(is_chosen).flat_map(|row| row.cases(seed, bench.gpu.adapter().software)) {
            let Ok(Measured { micros, bytes, samples }) =
                measure(&bench.gpu, &case).map_err(|error| eprintln!("WRONG {}: {error}", case.title()))
            else {
                wrong += 1;
                continue;
            };
            if bench.json {
                let line = serde_json::json!({
                    "family": family, "row": case.row.name, "title": case.title(), "dtype": case.dtype.to_string(),
                    "large": case.is_large, "gradient": case.is_gradient, "inputs": case.inputs, "samples": samples, "us": micros,
                });
                println!("{line}");
            }
            speeds.push(micros.map(|micros| copy_time(bytes) / micros));
            lines.push((
                speeds[speeds.len() - 1][0],
                format!("{:10.1} {:10.1}  {}", micros[0], micros[1], case.title()),
            ));
        }
        let mean = |way: usize| (speeds.iter().map(|speed| speed[way].ln()).sum::<f64>() / speeds.len() as f64).exp();
        means.extend(
            (!speeds.is_empty()).then(|| format!("{:7.3} {:7.3} {:6}  {family}", mean(0), mean(1), speeds.len())),
        );
    }
    if !bench.json {
        lines.sort_by(|a, b| a.0.total_cmp(&b.0));
        println!("Speed as a multiple of a copy's, at seed {seed}.\n\n  speed    eval µs compile µs  case");
        lines.iter().for_each(|(speed, line)| println!("{speed:7.3} {line}"));
        println!("\n   eval compile  cases  geometric mean of\n{}", means.join("\n"));
    }
    ensure(wrong == 0, || format!("{wrong} cases are wrong"))
}
