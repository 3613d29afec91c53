//! What only shows over time or at size. `cargo xtask soak` runs these, one at a time, since they watch the heap.
#![cfg(feature = "speech")]

mod common;
#[path = "common/heap.rs"]
mod heap;

use common::*;
use lazuli::lm::{Batch, Event, LoadOptions, Model, Request, Sampling};
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::speech::{Audio, TranscribeOptions, Whisper};
use lazuli::{Array, DType, Device, Sparsity, checkpoint, grad, scan, scan_n, vmap};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

const DATA: &str = "tests/reference/data";

fn stack_rows(gpu: &Device, rng: &mut Rng) {
    let (lanes, steps) = (1 + rng.below(20_000) as i32, 1 + rng.below(60) as i32);
    let is_replayed = rng.below(2) == 0;
    let step = |c: Array| (if is_replayed { c.flip(0) } else { c.clone() } + 1, c);
    let rows = scan_n(gpu.arange(lanes as usize), steps as usize, step).1;
    assert_eq!(rows.max(..).item::<i32>(), Ok(lanes + steps - 2));
}

/// Langevin chains for the mean of some observations, whose posterior is centred on the observations' mean.
fn sample(gpu: &Device, rng: &mut Rng) {
    let (chains, count) = (64 + rng.below(200), rng.pick(&[20, 100, 300]));
    let (observations, rate) = (rng.array(gpu, &[count]) + 3, 0.5 / count as f32);
    let log_density = |mean: Array| -0.5 * (&observations - mean).square().sum(..);
    let step = |mean: Array, key: Key| {
        let mean = &mean + rate * grad(mean.clone(), log_density) + (2.0 * rate).sqrt() * key.normal([]);
        (mean.clone(), mean)
    };
    let keys = Key::new(gpu, rng.bits()).split_n(chains);
    let draws = vmap(keys, |key: Key| scan(key.normal([]), key.split_n(40), step).1);
    assert!((draws.slice(1, 20..).mean(..) - observations.mean(..)).abs().item::<f32>().unwrap() < 0.1);
}

fn sparse(gpu: &Device, rng: &mut Rng) {
    let (rows, width) = (1 + rng.below(500), rng.pick(&[64, 256]));
    let (weights, scores) = (gpu.ones([rows, width], DType::F32).quantize(Format::Q4_0).unwrap(), rng.floats(rows));
    let sparsity = Sparsity::new(gpu.array(&scores, [rows]));
    let gradient = grad(gpu.ones([width], DType::F32), |x| x.sparse_matmul(&weights, &sparsity).sum(..));
    let kept = scores.iter().filter(|&&score| score >= 0.0).count();
    assert_eq!(pollster::block_on(gradient.to_vec_async().unwrap()), Ok(vec![kept as f32; width]));
}

fn generate(gpu: &Device, rng: &mut Rng) {
    let name = rng.pick(&["tiny_llama_4bit", "gguf/tiny_qwen3_moe-Q4_K_M.gguf"]);
    let model = Model::load(gpu, format!("{DATA}/{name}"), &LoadOptions::default()).unwrap();
    let (prompt, count) = (Vec::from_iter(0..=rng.below(6) as u32), 1 + rng.below(8));
    let mut cache = model.cache();
    let tokens = model.generate(&mut cache, &prompt, &Sampling::default(), 99).unwrap();
    assert_eq!(tokens.take(count).map(Result::unwrap).count(), count);
}

/// Forks of one session, each rewound by its own amount, answer in a batch. Sometimes that is dropped half-way.
fn converse(model: &Model, rng: &mut Rng) {
    let (mut session, mut batch, forks) = (model.session(), Batch::new(), 1 + rng.below(4));
    let prompt = Vec::from_iter((0..1 + rng.below(100)).map(|_| 3 + rng.below(50) as u32));
    session.prefill(&prompt).unwrap();
    for _ in 0..forks {
        let mut fork = session.fork();
        fork.truncate(rng.below(prompt.len()));
        batch.add(fork, Request { max_tokens: 1 + rng.below(6), ..Request::new(&[7]) }).unwrap();
    }
    let (steps, mut finished) = (rng.pick(&[2, 100]), 0);
    for (_, event) in (0..steps).flat_map(|_| batch.step()) {
        if let Event::Finished(end) = event {
            end.reason.unwrap();
            finished += 1;
        }
    }
    assert!(finished == forks || !batch.is_empty());
}

fn transcribe(gpu: &Device) {
    let whisper = Whisper::load(gpu, format!("{DATA}/speech/whisper"), &LoadOptions::default()).unwrap();
    let audio = Audio::open(format!("{DATA}/speech/french.flac")).unwrap();
    assert!(!whisper.transcribe(&audio, &TranscribeOptions::default()).unwrap().text.is_empty());
}

/// Work that is never finished: dropped unevaluated, abandoned on its way back, or failed.
fn abandon(gpu: &Device, rng: &mut Rng) {
    let file = checkpoint::load(gpu, format!("{DATA}/grad.safetensors")).unwrap();
    let x = file.array("mlp.w1").unwrap().flatten().repeat(1 + rng.below(300), 0);
    drop((0..rng.below(300)).fold(x.clone(), |x, _| x.sin()));
    drop((&x + 1).to_vec_async::<f32>().unwrap());
    assert!(x.take(&gpu.scalar(i32::MAX), 0).to_vec_in_background::<f32>().wait().is_err());
}

fn resident_bytes() -> usize {
    let output = std::process::Command::new("ps").args(["-o", "rss=", "-p", &std::process::id().to_string()]).output();
    1024 * String::from_utf8(output.unwrap().stdout).unwrap().trim().parse::<usize>().unwrap()
}

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn mixed_work_on_several_threads_levels_off() {
    let (gpu, rounds) = (fresh(), AtomicU64::new(0));
    let model = Model::load(&gpu, format!("{DATA}/tiny_llama"), &LoadOptions::default()).unwrap();
    let usual = if gpu.adapter().software { 600 } else { 180 };
    let length = Duration::from_secs(std::env::var("LAZULI_TEST_SECONDS").map_or(usual, |text| text.parse().unwrap()));
    // The most of each in each quarter of the time.
    let names = ["heap", "resident bytes", "GPU bytes", "wgpu's buffers", "nodes", "plans", "pipelines"];
    let (start, mut most) = (Instant::now(), [[0; 7]; 4]);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (gpu, model, rounds, mut rng) = (&gpu, &model, &rounds, Rng(thread));
            scope.spawn(move || {
                while start.elapsed() < length {
                    match rng.below(20) {
                        0 => transcribe(gpu),
                        1..5 => converse(model, &mut rng),
                        _ => rng.pick(&[stack_rows, sample, sparse, generate, abandon])(gpu, &mut rng),
                    }
                    rounds.fetch_add(1, Relaxed);
                }
            });
        }
        while let Some(quarter) = most.get_mut((4.0 * start.elapsed().div_duration_f64(length)) as usize) {
            let memory = gpu.memory();
            let bytes = (memory.live_bytes + memory.pooled_bytes) as usize;
            let now = [
                heap::live(),
                resident_bytes(),
                bytes,
                memory.wgpu_buffers,
                memory.nodes,
                memory.plans,
                memory.pipelines,
            ];
            quarter.iter_mut().zip(now).for_each(|(most, now)| *most = now.max(*most));
            std::thread::sleep(Duration::from_millis(200));
        }
    });

    println!("{} rounds on {gpu:?}. The most in each quarter:", rounds.into_inner());
    let rows =
        Vec::from_iter(names.into_iter().enumerate().map(|(row, name)| (name, most.map(|quarter| quarter[row]))));
    rows.iter().for_each(|(name, quarters)| println!("{name:16} {quarters:12?}"));
    // What leaks steadily is twice as large at the end as at half time.
    for (name, [first, second, _, last]) in rows {
        assert!(last <= first.max(second) * 5 / 4, "{name} did not level off");
    }
    drop(model);
    gpu.trim().unwrap();
    let memory = gpu.memory();
    assert_eq!((memory.nodes, memory.live_bytes, memory.pooled_bytes), (0, 0, 0));
}

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn building_and_planning_a_million_nodes_take_linear_memory() {
    let gpu = fresh();
    let [small, large] = [125_000, 1_000_000].map(|nodes| {
        heap::reset_peak();
        let (before, mut x) = (heap::live(), gpu.linspace(0.0, 1.0, 64));
        while gpu.memory().nodes < nodes {
            x = (&x * 0.5 + x.flip(0)).softmax(0);
        }
        assert!(gpu.plan([&x]).unwrap().dispatches() > 1000);
        (heap::peak() - before) / nodes
    });
    println!("bytes for each node: {small} of 125,000, and {large} of 1,000,000");
    assert!(large <= small * 5 / 4);
}

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn two_hundred_rounds_of_loading_and_transcribing_leave_nothing_behind() {
    let gpu = fresh();
    let round = || {
        transcribe(&gpu);
        gpu.trim().unwrap();
        let memory = gpu.memory();
        assert_eq!((memory.nodes, memory.live_bytes, memory.pooled_bytes), (0, 0, 0));
        [heap::live(), memory.wgpu_buffers, memory.plans, memory.pipelines]
    };
    // The most of each in fifty rounds, and the resident bytes after them.
    let quarters = [(); 4].map(|()| {
        let most = (0..50).map(|_| round()).reduce(|a, b| std::array::from_fn(|i| a[i].max(b[i])));
        (most.unwrap(), resident_bytes())
    });
    println!("heap, buffers, plans and pipelines; resident bytes: {quarters:?}");
    let [_, ([heap, counts @ ..], resident), _, ([last_heap, last_counts @ ..], last_resident)] = quarters;
    assert_eq!(last_counts, counts);
    assert!(last_heap <= heap + 10_000, "the heap grows by over 100 bytes a round");
    assert!(last_resident <= resident + resident / 20, "the process grows");
}
