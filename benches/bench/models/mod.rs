//! Whole samplers, filters and solvers, written as a user would write them.
//!
//! With `--json` it prints the rows for `benches/peers/models.py`, which compares each row's summaries with JAX's.

mod table;

use crate::harness::{Bench, Outcome, ensure, median};
use lazuli::Array;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;
use table::model::{Form, Model, Problem, Sizes};

/// A row that takes more microseconds than this is timed only three times, and needs no more warm-up than one run.
const SLOW_MICROS: f64 = 30_000.0;

/// What `work` gives, and the microseconds that it took.
fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64() * 1e6)
}

/// The median microseconds to trace `work`, evaluate it and wait.
fn time(bench: &Bench, work: impl Fn() -> Vec<Array>) -> Outcome<f64> {
    let once = || {
        let (result, micros) = timed(|| bench.gpu.eval(&work()));
        result.map(|()| micros)
    };
    let first = once()?;
    if first < SLOW_MICROS {
        return bench.time(work);
    }
    let micros = median(vec![first, once()?, once()?]);
    bench.print_profile(work)?;
    Ok(micros)
}

fn measure(bench: &Bench, title: &str, model: &Model, form: Form, problem: &Problem) -> Outcome {
    let data = problem.data(model)?;
    let work = || form(problem, &data);
    let (outputs, first_call) = timed(|| {
        let outputs = work();
        bench.gpu.eval(&outputs).map(|()| outputs)
    });
    let summaries = (model.summarize)(problem, &outputs?)?;
    ensure(summaries.iter().all(|summary| summary.is_finite()), || format!("a result is not finite: {summaries:?}"))?;
    let micros = time(bench, work)?;
    let (outputs, tracing) = timed(work);
    let plan = bench.gpu.plan(&outputs)?;
    let loops = Vec::from_iter(plan.loops().iter().map(ToString::to_string));
    let Sizes { items, steps } = problem.sizes;
    if bench.json {
        let line = serde_json::json!({
            "row": title, "model": model.name, "seed": problem.seed, "items": items, "steps": steps,
            "us": micros, "tracing_us": tracing, "first_call_us": first_call,
            "dispatches": plan.dispatches(), "loops": loops, "summaries": summaries,
        });
        println!("{line}");
    } else {
        let note = format!("{tracing:.0} µs of it tracing, first call {:.2} s", first_call / 1e6);
        bench.report(&format!("{title} N={items} T={steps}"), micros, &note);
        loops.iter().for_each(|path| println!("    a loop runs as {path}"));
        summaries.iter().for_each(|summary| println!("    {summary}"));
    }
    Ok(())
}

pub fn run(bench: &Bench) -> Outcome {
    let seed = bench.option("--seed").map_or(Ok(0), str::parse).map_err(|_| "`--seed` takes a whole number")?;
    let scale = bench.option("--scale").map_or(Some(1.0), |text| text.parse().ok());
    let scale =
        scale.filter(|scale: &f64| scale.is_finite() && *scale > 0.0).ok_or("`--scale` takes a positive number")?;
    let (only, mut rows, mut failures) = (bench.option("--only").unwrap_or(""), 0, 0);
    for model in table::MODELS {
        let sizes = bench.sized(model.full, model.small).scaled(scale);
        let problem = Problem { gpu: bench.gpu.clone(), seed, sizes };
        for (title, form) in model.rows().filter(|(title, _)| title.contains(only)) {
            rows += 1;
            let outcome = catch_unwind(AssertUnwindSafe(|| measure(bench, &title, model, form, &problem)));
            if let Err(error) = outcome.unwrap_or_else(|_| Err("it panicked".into())) {
                failures += 1;
                eprintln!("FAILED {title}: {error}");
                if bench.json {
                    println!("{}", serde_json::json!({ "row": title, "error": error.to_string() }));
                }
            }
        }
    }
    ensure(rows > 0, || format!("no row has `{only}` in its name"))?;
    ensure(failures == 0, || format!("{failures} of {rows} rows failed"))
}
