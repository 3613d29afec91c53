//! The models of the benchmark, as a test: each agrees with a device that fuses nothing, and its loops are kernels.

#[allow(dead_code, reason = "the benchmark uses more of a model")]
#[path = "../../benches/bench/models/table/mod.rs"]
mod table;

use crate::common::{fresh, unfused};
use lazuli::LoopPath;
use table::model::Problem;

/// Checks each form of a model at its small sizes. Gives the number of items, and each row's title and loops.
fn check(name: &str) -> (usize, Vec<(String, Vec<LoopPath>)>) {
    let model = table::MODELS.iter().find(|model| model.name == name).unwrap();
    let [plain, fused] = [unfused().clone(), fresh()].map(|gpu| Problem { gpu, seed: 1, sizes: model.small });
    let wanted = (model.summarize)(&plain, &(model.run)(&plain, &plain.data(model).unwrap())).unwrap();
    let data = fused.data(model).unwrap();
    let rows = model.rows().map(|(title, form)| {
        let outputs = form(&fused, &data);
        let loops = fused.gpu.plan(&outputs).unwrap().loops().to_vec();
        fused.gpu.eval(&outputs).unwrap();
        for (got, want) in (model.summarize)(&fused, &outputs).unwrap().iter().zip(&wanted) {
            let mut pairs = got.values.iter().zip(&want.values).zip(&want.tolerances);
            assert!(pairs.all(|((got, want), within)| (got - want).abs() <= *within), "{title}: {got}, not {want}");
        }
        (title, loops)
    });
    (model.small.items, rows.collect())
}

/// Checks a model that has `count` loops, each of which should be one kernel with a lane for each item.
fn check_kernels(name: &str, count: usize) {
    let (lanes, rows) = check(name);
    for (title, loops) in rows {
        assert_eq!(loops, vec![LoopPath::Kernel { lanes }; count], "{title}");
    }
}

#[test]
fn hmc_is_one_kernel_with_products_or_gathers_in_its_density() {
    check_kernels("hmc logistic", 1);
    check_kernels("hmc radon", 1);
}

#[test]
fn samplers_with_while_loops_in_a_scan_are_one_kernel() {
    check_kernels("nuts eight schools", 1);
    check_kernels("elliptical slice", 1);
}

#[test]
fn many_small_filters_are_one_kernel() {
    check_kernels("kalman", 1);
    check_kernels("hidden markov", 1);
    check_kernels("small particle filters", 1);
}

#[test]
fn a_simulation_is_one_kernel_and_so_is_its_way_back() {
    check_kernels("n-body", 1);
    check_kernels("sde greeks", 2);
}

#[test]
fn an_adaptive_solver_is_one_kernel() {
    check_kernels("runge-kutta lorenz", 1);
}

#[test]
fn a_filter_too_large_for_a_workgroup_is_replayed_and_names_its_line() {
    let (_, rows) = check("volatility filter");
    assert!(matches!(&rows[0].1[0], LoopPath::Replay { reason } if reason.contains("volatility.rs")), "{rows:?}");
}

#[test]
fn a_gru_is_one_loop_and_its_gradient_two() {
    // Whether they are kernels depends on the adapter's costs.
    assert_eq!(["gru", "gru gradient"].map(|name| check(name).1[0].1.len()), [1, 2]);
}
