//! The table of the wide benchmark, as a test: its small cases are right, and its checks would notice if they were not.

#[allow(dead_code, reason = "the benchmark prints more of a case")]
#[path = "../../benches/bench/wide/case.rs"]
mod case;
#[path = "../../benches/bench/wide/inputs.rs"]
mod inputs;
#[path = "../../benches/bench/wide/table/mod.rs"]
mod table;

use crate::common::gpu;
use crate::layers::sources;
use case::{Case, row};
use lazuli::{Array, DType, compile};

fn check(case: &Case) -> Result<(), String> {
    let (arguments, own) = (case.arguments(gpu()), case.clone());
    gpu().eval(&arguments).unwrap();
    let compiled = compile(move |arguments: Vec<Array>| own.run(&arguments));
    case.check(&arguments, &[&|arguments| case.run(arguments), &|arguments| compiled.call(arguments.to_vec())])
        .map(drop)
}

#[test]
fn each_row_is_right_in_its_first_dtype() {
    let cases = table::families().into_iter().flat_map(|family| family.1).flat_map(|row| row.cases(0, true));
    for case in cases.filter(|case| !case.is_large && case.dtype == case.row.dtypes[0]) {
        assert_eq!(check(&case), Ok(()), "{}", case.title());
    }
}

#[test]
fn a_wrong_result_a_wrong_gradient_and_a_wrong_mean_are_noticed() {
    let doubling =
        |run| row("doubling", &[DType::F32], |d| vec![inputs::signed(d.matrix())], run, |x, at| 2.0 * x[0].at(at));
    let failures = |row: case::Row| row.cases(0, true).filter(|case| check(case).is_err()).count();
    assert_eq!(failures(doubling(|x| &x[0] + &x[0])), 0);
    assert_eq!(failures(doubling(|x| &x[0] * 2.001)), 4);
    assert_eq!(failures(doubling(|x| &x[0] + x[0].stop_gradient())), 2);
    let shifted = row("shifted", &[DType::F32], |d| vec![inputs::signed(d.matrix())], |x| &x[0] + 0.2, |_, _| 0.0);
    assert_eq!(failures(shifted.random()), 2);
}

#[test]
fn each_public_operation_has_a_row_and_each_row_has_a_peer() {
    // These only describe or move arrays, or are another spelling of an operation that has a row.
    let others = "new scale length mask array from_vec from_source zeros stop_gradient call from_ggml format codes biases arrays \
        is_transposed with_frequencies scaled pairs threshold row_map to_dense rows uniform \
        uneven_padding dilation output_padding";
    let table = String::from_iter(sources("benches/bench/wide/table".as_ref()).into_iter().map(|file| file.1));
    for (path, source) in [
        sources("src/ops".as_ref()),
        sources("src/fft/transforms.rs".as_ref()),
        sources("src/random/choice.rs".as_ref()),
        sources("src/random/continuous.rs".as_ref()),
        sources("src/random/counts.rs".as_ref()),
        sources("src/random/gamma.rs".as_ref()),
        sources("src/random/normal.rs".as_ref()),
    ]
    .concat()
    {
        for name in source.split("pub fn ").skip(1).map(|rest| rest.split(['(', '<']).next().unwrap()) {
            let has_row = [format!("{name}("), format!("({name},")].iter().any(|call| table.contains(call));
            assert!(
                has_row || name == "$name" || others.split(' ').any(|other| other == name),
                "`{name}` of {} has no row",
                path.display()
            );
        }
    }
    let peers = std::fs::read_to_string("benches/peers/wide_table.py").unwrap();
    for row in table::families().into_iter().flat_map(|family| family.1) {
        assert!(peers.contains(row.name.rsplit("bits, ").next().unwrap()), "`{}` has no peer", row.name);
    }
}
