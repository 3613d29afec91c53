//! Loading a checkpoint from the page cache.

use crate::harness::{Bench, Outcome, ensure, resident_mib};
use lazuli::checkpoint::{self, Files, SaveOptions, Tensor};
use lazuli::{Array, DType};
use std::sync::atomic::{AtomicBool, Ordering};

pub fn run(bench: &Bench) -> Outcome {
    let (folder, (count, words)) = (tempfile::tempdir()?, bench.sized((32, 1 << 25), (4, 1 << 22)));
    let tensor = Tensor::new(Vec::from_iter(0..words as u32), [words], DType::U32);
    let files = Files {
        tensors: (0..count).map(|number| (format!("tensor{number}"), tensor.clone())).collect(),
        ..Files::default()
    };
    checkpoint::save(&folder, &files, &SaveOptions::default())?;
    let file = checkpoint::load(&bench.gpu, &folder)?;
    let load = || -> Vec<Array> { files.tensors.keys().filter_map(|name| file.array(name).ok()).collect() };

    let (before, is_done) = (resident_mib(), AtomicBool::new(false));
    let watch =
        || std::iter::from_fn(|| resident_mib().filter(|_| !is_done.load(Ordering::Relaxed))).fold(0.0, f64::max);
    let (is_right, most) = std::thread::scope(|scope| {
        let (watcher, arrays) = (scope.spawn(watch), load());
        let is_right = bench
            .gpu
            .eval(&arrays)
            .and_then(|()| arrays[count - 1].equal(bench.gpu.arange(words).astype(DType::U32)).all(..).item::<bool>());
        is_done.store(true, Ordering::Relaxed);
        (is_right, watcher.join().unwrap_or(f64::NAN))
    });
    ensure(is_right?, || "the last tensor is wrong".into())?;

    let (micros, bytes) = (bench.time(load)?, (4 * count * words) as f64);
    let note = format!("{:.1} GB/s, host memory {:+.0} MiB", bytes / micros * 1e-3, most - before.unwrap_or(f64::NAN));
    bench.report(&format!("upload {} MiB", bytes / f64::from(1 << 20)), micros, &note);
    Ok(())
}
