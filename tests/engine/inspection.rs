//! Ways to look at arrays and at work: text, graphs, profiles and spans.

use crate::common::*;
use lazuli::{Array, DType, Options, scan_n};
use std::sync::{Arc, Mutex};
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// The expected texts are NumPy's.
#[test]
fn arrays_print_as_in_numpy() {
    let floats = |values: &[f32]| gpu().array(values, [values.len()]);
    let table: [(Array, &str); 10] = [
        (gpu().scalar(2.0f32), "2.0"),
        (floats(&[0.1, -12.0, f32::NAN, f32::NEG_INFINITY]), "[  0.1 -12.    nan  -inf]"),
        (floats(&[1e-5, 2.5, 0.0]), "[1.0e-05 2.5e+00 0.0e+00]"),
        (floats(&[0.1, 1.0 / 3.0]).astype(DType::F16), "[0.1    0.3333]"),
        (gpu().arange(2).less(2), "[ True  True]"),
        (gpu().zeros([2, 0], DType::I32), "[]"),
        (gpu().arange(4).reshape([2, 1, 2]) - 1, "[[[-1  0]]\n\n [[ 1  2]]]"),
        (gpu().arange(26), "[ 0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15 16 17 18 19 20 21 22 23\n 24 25]"),
        (
            gpu().arange(2000).reshape([1000, 2]),
            "[[   0    1]\n [   2    3]\n [   4    5]\n ...\n [1994 1995]\n [1996 1997]\n [1998 1999]]",
        ),
        (gpu().arange(2).take(&gpu().scalar(2), 0), "<i32[]: take: index 2 is outside an axis of size 2>"),
    ];
    table.iter().for_each(|(array, text)| assert_eq!(array.to_string(), *text));
    assert_eq!(format!("{:.2}", floats(&[1.0 / 3.0, 2.0])), "[0.33 2.  ]");
}

#[test]
fn a_graph_shows_its_loops_and_evaluates_nothing() {
    let gpu = fresh();
    let dot = gpu.graphviz([&scan_n(gpu.ones([3], DType::F32), 7, |c| (c.tanh(), c)).1]).unwrap();
    for part in ["digraph {", "Loop of 7 steps", "subgraph cluster_", "Tanh\\nf32[3]", "\\nf32[21]\", peripheries=2"] {
        assert!(dot.contains(part), "{dot}");
    }
    assert_eq!(gpu.counters().plans_created, 0);
}

#[test]
fn a_profile_times_each_kernel_and_each_dispatch() {
    let gpu = unrestricted(Options::default());
    let x = Rng(1).array(&gpu, &[100_000]);
    let profile = gpu.profile(|| scan_n(x.clone(), 150, |c| (&c - c.mean(..), ())).0.eval()).unwrap();
    let dispatches = gpu.counters().dispatches;
    assert_eq!(profile.kernels.iter().map(|kernel| u64::from(kernel.dispatches)).sum::<u64>(), dispatches);
    let map = profile.kernels.iter().find(|kernel| kernel.label == "map 100000").unwrap();
    assert!(map.dispatches == 150 && !map.time.is_zero(), "{profile}");

    let trace: serde_json::Value = serde_json::from_str(&profile.to_chrome_trace()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let micros: f64 = events.iter().filter(|it| it["name"] == map.label).map(|it| it["dur"].as_f64().unwrap()).sum();
    assert!(events.len() as u64 == dispatches && (micros - map.time.as_secs_f64() * 1e6).abs() < 1.0);
    assert!(events.is_sorted_by_key(|event| event["ts"].as_f64()));
}

#[test]
fn spans_name_the_stages_of_an_evaluation() {
    struct Names(Arc<Mutex<Vec<&'static str>>>);
    impl<S: tracing::Subscriber> Layer<S> for Names {
        fn on_new_span(&self, span: &Attributes, _: &Id, _: Context<S>) {
            self.0.lock().unwrap().push(span.metadata().name());
        }
    }
    // With one subscriber in the process, `tracing` may remember from another thread that nobody listens.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let (gpu, names) = (fresh(), Arc::default());
    tracing::subscriber::with_default(tracing_subscriber::registry().with(Names(Arc::clone(&names))), || {
        (0..2).for_each(|_| drop(values(&Rng(1).array(&gpu, &[9]).exp())));
    });
    assert_eq!(*names.lock().unwrap(), ["evaluate", "plan", "upload", "read", "evaluate", "upload", "read"]);
}
