//! The benchmarks, as one binary that needs neither cargo nor any file.
//!
//! Usage: `bench [FILTER...] [--json]`. A filter is part of a group's name. Workloads are named as in
//! `benches/peers/cuda_peers.py`, and each result is checked before it is timed. A software adapter gets smaller sizes.
//! The group `wide` also takes `--seed NUMBER`, and `--only TEXT` for part of the name of a row or a family.
//! So does `models`, and `--scale NUMBER` multiplies its numbers of chains, systems and particles.

mod attention;
mod experts;
mod fusion;
mod gemm;
mod gradients;
mod harness;
mod matvec;
mod models;
mod planning;
mod scan;
mod simulation;
mod small;
mod upload;
mod weights;
mod wide;

use harness::{Bench, Outcome};
use std::process::ExitCode;

/// A name, the benchmarks, and whether they run when no filter is given.
type Group = (&'static str, fn(&Bench) -> Outcome, bool);

const GROUPS: &[Group] = &[
    ("scan", scan::run, true),
    ("sequential", simulation::run, true),
    ("gradients", gradients::run, true),
    ("fusion", fusion::run, true),
    ("small", small::run, true),
    ("matvec", matvec::shapes, true),
    ("formats", matvec::formats, true),
    ("sparse", matvec::sparse, true),
    ("gemm", gemm::run, true),
    ("attention", attention::run, true),
    ("moe", experts::layer, true),
    ("host-history", experts::host_history, true),
    ("upload", upload::run, true),
    ("planning", planning::run, false),
    ("wide", wide::run, false),
    ("models", models::run, false),
];

fn main() -> ExitCode {
    let (mut flags, mut filters) = (Vec::<String>::new(), Vec::new());
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match &*argument {
            "--seed" | "--only" | "--scale" => flags.extend([argument, arguments.next().unwrap_or_default()]),
            flag if flag.starts_with("--") => flags.push(argument),
            _ => filters.push(argument),
        }
    }
    let chosen = |name: &str, usual: bool| {
        if filters.is_empty() { usual } else { filters.iter().any(|filter| name.contains(filter)) }
    };
    let groups: Vec<_> = GROUPS.iter().filter(|group| chosen(group.0, group.2)).collect();
    if groups.is_empty() {
        eprintln!("error: no group matches. There are: {:?}", Vec::from_iter(GROUPS.iter().map(|group| group.0)));
        return ExitCode::from(2);
    }
    let mut code = ExitCode::SUCCESS;
    for (name, group, _) in groups {
        if let Err(error) = Bench::new(&flags).and_then(|bench| group(&bench)) {
            eprintln!("error: {name}: {error}");
            code = ExitCode::FAILURE;
        }
    }
    code
}
