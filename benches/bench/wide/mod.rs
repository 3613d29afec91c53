//! The wide benchmark: every operation of [`table`], checked and then timed through `eval` and through `compile`.
//!
//! With `--json` it prints the cases for `benches/peers/wide.py`. Otherwise it compares each with a plain copy of as
//! many bytes, which only products and sorts have a reason to be far from.

mod case;
mod copies;
mod inputs;
mod table;

use crate::harness::{Bench, Outcome, ensure, median};
use case::{Case, Samples};
use copies::Copies;
use lazuli::{Array, Compiled, Device, compile};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// Cases are compiled this many at a time, and then timed. Compiling leaves a GPU idle, and it lowers its clocks.
const BATCH: usize = 48;
/// Each thread that checks cases needs GPU memory for a large one.
const MAX_CHECKERS: usize = 16;

type CompiledCase = Compiled<Vec<Array>, Vec<Array>>;

/// A case that has been found right.
struct Checked {
    family: &'static str,
    case: Case,
    samples: Samples,
}

struct Timed {
    family: &'static str,
    title: String,
    /// Through `eval` and through `compile`.
    micros: [f64; 2],
    speeds: [f64; 2],
}

fn compiled(case: &Case) -> CompiledCase {
    let case = case.clone();
    compile(move |arguments: Vec<Array>| case.run(&arguments))
}

fn check(gpu: &Device, family: &'static str, case: &Case) -> Outcome<Checked> {
    let (arguments, compiled) = (case.arguments(gpu), compiled(case));
    gpu.eval(&arguments)?;
    let samples =
        case.check(&arguments, &[&|arguments| case.run(arguments), &|arguments| compiled.call(arguments.to_vec())])?;
    Ok(Checked { family, case: case.clone(), samples })
}

/// The `cases` that are right, in their order. Checking is mostly compiling, which a device does for one evaluation at
/// a time, so each thread has a device of its own.
fn check_all(cases: &[(&'static str, Case)]) -> Outcome<Vec<Checked>> {
    let threads = std::thread::available_parallelism()?.get().min(MAX_CHECKERS).min(cases.len());
    let devices = (0..threads).map(|_| Device::new()).collect::<Result<Vec<_>, _>>()?;
    let next = AtomicUsize::new(0);
    let take_turns = |gpu: Device| {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let right = numbers.take_while(|&number| number < cases.len()).filter_map(|number| {
            let (family, case) = &cases[number];
            let checked = check(&gpu, family, case).map_err(|error| eprintln!("WRONG {}: {error}", case.title()));
            Some((number, checked.ok()?))
        });
        Vec::from_iter(right)
    };
    let mut right = std::thread::scope(|scope| {
        let checkers = Vec::from_iter(devices.into_iter().map(|gpu| scope.spawn(|| take_turns(gpu))));
        Vec::from_iter(checkers.into_iter().flat_map(|checker| checker.join().expect("no case panics")))
    });
    right.sort_by_key(|&(number, _)| number);
    Ok(right.into_iter().map(|(_, checked)| checked).collect())
}

/// The median microseconds to build what `work` gives, evaluate it and wait.
fn time(gpu: &Device, work: impl Fn() -> Vec<Array>) -> Outcome<f64> {
    gpu.eval(&work())?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || times.len() < 15 && start.elapsed() < Duration::from_millis(5) {
        let clock = Instant::now();
        gpu.eval(&work())?;
        times.push(clock.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times))
}

fn time_batch(bench: &Bench, copies: &Copies, batch: &[Checked]) -> Outcome<Vec<Timed>> {
    let gpu = &bench.gpu;
    let prepare = |Checked { case, .. }: &Checked| {
        let (arguments, compiled) = (case.arguments(gpu), compiled(case));
        gpu.eval(&arguments)?;
        gpu.eval(&case.run(&arguments))?;
        gpu.eval(&compiled.call(arguments)).map(|()| compiled)
    };
    let all_compiled = batch.iter().map(prepare).collect::<Result<Vec<_>, _>>()?;
    let timed = |(Checked { family, case, samples }, compiled): (&Checked, CompiledCase)| {
        let arguments = case.arguments(gpu);
        gpu.eval(&arguments)?;
        let bytes: u64 = arguments.iter().chain(&case.run(&arguments)).map(Array::bytes).sum();
        copies.raise_clocks()?;
        let micros = [time(gpu, || case.run(&arguments))?, time(gpu, || compiled.call(arguments.clone()))?];
        if bench.json {
            let line = serde_json::json!({
                "family": family, "row": case.row.name, "title": case.title(), "dtype": case.dtype.to_string(),
                "large": case.is_large, "gradient": case.is_gradient, "inputs": case.inputs, "samples": samples,
                "us": micros,
            });
            println!("{line}");
        }
        let copy = copies.micros(bytes);
        Ok(Timed { family, title: case.title(), micros, speeds: micros.map(|micros| copy / micros) })
    };
    batch.iter().zip(all_compiled).map(timed).collect()
}

fn print_tables(mut all: Vec<Timed>) {
    let means = Vec::from_iter(all.chunk_by(|a, b| a.family == b.family).map(|family| {
        let mean = |way: usize| (family.iter().map(|it| it.speeds[way].ln()).sum::<f64>() / family.len() as f64).exp();
        format!("{:7.3} {:7.3} {:6}  {}", mean(0), mean(1), family.len(), family[0].family)
    }));
    all.sort_by(|a, b| a.speeds[0].total_cmp(&b.speeds[0]));
    println!("Speed as a multiple of a copy's.\n\n  speed    eval µs compile µs  case");
    for Timed { title, micros, speeds, .. } in all {
        println!("{:7.3} {:10.1} {:10.1}  {title}", speeds[0], micros[0], micros[1]);
    }
    println!("\n   eval compile  cases  geometric mean of\n{}", means.join("\n"));
}

pub fn run(bench: &Bench) -> Outcome {
    let seed = bench.option("--seed").map_or(Ok(0), str::parse).map_err(|_| "`--seed` takes a whole number")?;
    let (only, mut cases) = (bench.option("--only").unwrap_or(""), Vec::new());
    for (family, rows) in table::families() {
        let chosen = rows.into_iter().filter(|row| row.name.contains(only) || family.contains(only));
        cases.extend(chosen.flat_map(|row| row.cases(seed, bench.gpu.adapter().software)).map(|case| (family, case)));
    }
    ensure(!cases.is_empty(), || format!("no row or family has `{only}` in its name"))?;
    let mut timed = Vec::new();
    let (right, copies) = (check_all(&cases)?, Copies::measure(bench)?);
    for batch in right.chunks(BATCH) {
        timed.extend(time_batch(bench, &copies, batch)?);
    }
    let wrong = cases.len() - timed.len();
    if !bench.json {
        print_tables(timed);
    }
    ensure(wrong == 0, || format!("{wrong} cases are wrong"))
}
