//! The host's time to build and plan a graph, which must be linear in its nodes.

use crate::harness::{Bench, Outcome, ensure};
use lazuli::Array;
use std::time::Instant;

/// A name, and one link of a chain, given the chain's start and its end so far.
type Shape = (&'static str, fn(&Array, Array) -> Array);

const SHAPES: [Shape; 5] = [
    ("chain", |_, x| x.sin()),
    ("numbers", |_, x| x * 0.5 + 1),
    ("shared input", |start, x| (x + start).tanh()),
    ("reductions", |_, x| x.softmax(0)),
    ("updates", |_, mut x| {
        x.update(0, 3, &x.slice(0, ..2).exp());
        x
    }),
];

pub fn run(bench: &Bench) -> Outcome {
    let gpu = &bench.gpu;
    for (name, link) in SHAPES {
        let mut each = Vec::new();
        for nodes in [125_000, 1_000_000] {
            let (clock, start) = (Instant::now(), gpu.linspace(0.0, 1.0, 64));
            let mut x = start.clone();
            while gpu.memory().nodes < nodes {
                x = (0..100).fold(x, |x, _| link(&start, x));
            }
            gpu.plan([&x])?;
            let micros = clock.elapsed().as_secs_f64() * 1e6;
            each.push(micros / nodes as f64);
            bench.report(
                &format!("planning {name} nodes={nodes}"),
                micros,
                &format!("{:.2} µs a node", micros / nodes as f64),
            );
        }
        // Quadratic work would cost eight times as much for each node. A CPU's caches account for some growth.
        ensure(each[1] <= 2.0 * each[0], || format!("planning `{name}` is not linear"))?;
    }
    Ok(())
}
