//! What each process of a job does.

#[path = "../../examples/mpi_chains.rs"]
#[allow(dead_code, reason = "its `main` is not called")]
mod chains;
#[path = "../../examples/mpi_training.rs"]
#[allow(dead_code, reason = "its `main` is not called")]
mod training;

use crate::Results;
use crate::common::*;
use lazuli::distributed::run;
use lazuli::{Array, DType, Device, Error, Result, concatenate};

pub const ARGUMENT: &str = "LAZULI_TEST_ARGUMENT";

fn argument() -> String {
    std::env::var(ARGUMENT).expect("another test starts this one")
}

/// The arrays of `rank`: for each dtype a transposed matrix of an odd size, a scalar and an empty one.
fn tree(gpu: &Device, rank: usize, dtypes: &[DType]) -> Vec<[Array; 3]> {
    let matrix = (gpu.arange(15) * (rank + 1) % 7).reshape([3, 5]).t();
    let arrays = [matrix, gpu.scalar(rank as i32), gpu.zeros([0, 2], DType::I32)];
    dtypes.iter().map(|&dtype| arrays.each_ref().map(|array| array.astype(dtype))).collect()
}

#[track_caller]
fn assert_same(got: Vec<[Array; 3]>, want: Vec<[Array; 3]>) {
    let contents = |tree: Vec<[Array; 3]>| Vec::from_iter(tree.concat().iter().map(|x| (format!("{x:?}"), values(x))));
    assert_eq!(contents(got), contents(want));
}

#[test]
#[ignore = "it runs under mpirun"]
fn operations() {
    run(|group| -> Result<()> {
        let (gpu, rank, size) = (&fresh(), group.rank(), group.size());
        assert_eq!((size.to_string(), group.local_rank()), (argument(), rank));
        let combined = |dtypes: &[DType], combine: fn(Array, Array) -> Array| {
            let trees = (0..size).map(|rank| tree(gpu, rank, dtypes));
            trees.reduce(|all, one| lazuli::tree_zip(all, one, combine)).unwrap()
        };
        assert_same(group.all_sum(tree(gpu, rank, &DTYPES[..5]))?, combined(&DTYPES[..5], |all, one| all + one));
        let rows = |x: Array| if x.ndim() == 0 { x.reshape([1]) } else { x };
        let joined = combined(&DTYPES, |all, one| {
            concatenate(&[all, one].map(|x| if x.ndim() == 0 { x.reshape([1]) } else { x }), 0)
        });
        assert_same(group.all_gather(tree(gpu, rank, &DTYPES))?, lazuli::tree_map(joined, rows));
        assert_same(group.broadcast(tree(gpu, rank, &DTYPES), size - 1)?, tree(gpu, size - 1, &DTYPES));

        // Each rank sends to the next, with one array that is too large for MPI to buffer.
        let large = |rank: usize| gpu.arange(300_000) + rank;
        if rank > 0 {
            let (small, received) = group.receive((tree(gpu, rank, &DTYPES), large(rank)), rank - 1);
            assert_same(small, tree(gpu, rank - 1, &DTYPES));
            assert_exact("large", &values(&received), &values(&large(rank - 1)));
        }
        if rank + 1 < size {
            group.send((tree(gpu, rank, &DTYPES), large(rank)), rank + 1)?;
        }
        assert_eq!((gpu.memory().nodes, gpu.memory().live_bytes), (0, 0));
        Ok(())
    });
}

#[test]
#[ignore = "it runs under mpirun"]
fn examples() {
    run(|group| -> anyhow::Result<()> {
        let gpu = &fresh();
        let (draws, step_size) = chains::sample(group, gpu)?;
        let (_, gradients) = training::gradients(group, gpu, &training::network(gpu), 0)?;
        let results = Results {
            draws: draws.each_ref().map(values),
            step_size,
            gradients: gradients.values().flat_map(values).collect(),
            losses: training::train(group, gpu)?.into_iter().map(f64::from).collect(),
        };
        if group.rank() + 1 == group.size() {
            std::fs::write(argument(), serde_json::to_string(&results)?)?;
        }
        Ok(())
    });
}

/// Rank 1 goes wrong while the others wait for it in a sum.
#[test]
#[ignore = "it runs under mpirun"]
fn failure() {
    run(|group| -> Result<()> {
        let gpu = fresh();
        let x = gpu.zeros([2], DType::F32);
        match &*argument() {
            _ if group.rank() != 1 => drop(group.all_sum(x)?),
            "error" => return Err(Error::Invalid("the disk is full".into())),
            "panic" => panic!("a bug in the program"),
            "bad index" => drop(group.all_sum(x.take(&gpu.array(&[0, 5], [2]), 0))?),
            "early end" => {}
            "other shape" => drop(group.all_sum(gpu.zeros([3], DType::F32))?),
            _ => drop(group.receive(x, 0)),
        }
        Ok(())
    });
}
