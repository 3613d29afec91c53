//! Jobs of several processes on this machine. `cargo xtask test-mpi` installs MPI and runs these.
//!
//! Each test starts this same program under `mpirun`, where the ranks run one of the ignored tests of `ranks`.

#[path = "../common/mod.rs"]
mod common;
mod ranks;

use common::*;
use std::process::{Command, Output};

/// `mpirun` ends a job that takes longer than this many seconds, and its error then lacks what a test expects.
const PATIENCE: &str = "120";

#[derive(serde::Serialize, serde::Deserialize)]
struct Results {
    draws: [Vec<f64>; 2],
    step_size: f32,
    gradients: Vec<f64>,
    losses: Vec<f64>,
}

/// Runs the ignored test `job` on so many `ranks`, which find `argument` in their environment.
fn mpirun(ranks: usize, job: &str, argument: &str) -> (bool, String) {
    let mut command = Command::new("mpirun");
    command.args(["-n", &ranks.to_string()]).arg(std::env::current_exe().unwrap());
    command.args([&format!("ranks::{job}"), "--exact", "--ignored", "--nocapture"]);
    let Output { status, stdout, stderr } =
        command.env("MPIEXEC_TIMEOUT", PATIENCE).env(ranks::ARGUMENT, argument).output().expect("it needs mpirun");
    (status.success(), String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned())
}

#[track_caller]
fn assert_passes(ranks: usize, job: &str, argument: &str) {
    let (passed, output) = mpirun(ranks, job, argument);
    assert!(passed && output.matches("1 passed").count() == ranks, "{output}");
}

#[test]
fn trees_of_every_dtype_pass_among_1_2_and_4_ranks() {
    [1, 2, 4].into_iter().for_each(|ranks| assert_passes(ranks, "operations", &ranks.to_string()));
}

#[test]
fn the_examples_give_the_draws_and_gradients_of_one_process() {
    let [one, two, four] = [1, 2, 4].map(|ranks| -> Results {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_passes(ranks, "examples", file.path().to_str().unwrap());
        lazuli::checkpoint::read_json(file.path()).unwrap()
    });
    let means = one.draws.each_ref().map(|draws| draws.iter().sum::<f64>() / draws.len() as f64);
    assert_within("means", &means, &[0.0, 1.0], |_| 0.35);
    assert!(one.step_size > 1.0 && one.losses[99] < one.losses[0] / 10.0, "{}, {:?}", one.step_size, one.losses);
    for many in [two, four] {
        assert_exact("draws", &many.draws.concat(), &one.draws.concat());
        assert_eq!(many.step_size, one.step_size);
        assert_relative("gradients", &many.gradients, &one.gradients, 1e-6);
        assert_relative("losses", &many.losses, &one.losses, 1e-4);
    }
}

#[test]
fn a_rank_that_fails_ends_the_job_with_its_error() {
    let faults = [
        ("error", "rank 1 failed: the disk is full"),
        ("panic", "a bug in the program"),
        ("bad index", "rank 1 failed: take"),
        ("early end", "rank 1 has finished"),
        ("other shape", "rank 1 sums tree = f32[3]"),
        ("other operation", "rank 1 passes tree = f32[2] from rank 0 to rank 1"),
    ];
    for (ranks, (fault, cause)) in [4, 2, 2, 4, 2, 2].into_iter().zip(faults) {
        let (passed, output) = mpirun(ranks, "failure", fault);
        assert!(!passed && output.contains(cause) && !output.contains("TIMED OUT"), "{fault}: {output}");
    }
}
