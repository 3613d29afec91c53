//! Nothing leaks, temporaries go back, and updates are in place.

use crate::common::*;
use lazuli::quant::Format;
use lazuli::{Array, DType, Device, Error, Options, Restriction, concatenate};

pub fn held(gpu: &Device) -> (usize, usize, u64) {
    let memory = gpu.memory();
    (memory.nodes, memory.live_buffers, memory.live_bytes)
}

#[test]
fn outputs_overwritten_without_evaluating_leave_nothing() {
    let gpu = fresh();
    let stand_in = Rng(1).array(&gpu, &[4, 64]);
    stand_in.eval().unwrap();
    let start = held(&gpu);
    for round in 0..1000 {
        let w = Rng(round).array(&gpu, &[4, 64]);
        if round % 100 == 0 {
            w.eval().unwrap();
        }
        let packed = w.quantize(Format::Affine { bits: 4, group_size: 64 }).unwrap();
        let mut outputs: Vec<Array> = packed.arrays().into_iter().cloned().chain((&w * 2.0).split(2, 0)).collect();
        drop((w, packed));
        assert!(gpu.memory().nodes > start.0);
        outputs.fill(stand_in.clone());
        assert_eq!(held(&gpu), start);
    }
    assert_eq!(gpu.counters().dispatches, 0);
}

#[test]
fn chains_of_a_hundred_thousand_nodes_drop_and_evaluate() {
    let gpu = fresh();
    let chain = |link: fn(Array) -> Array| (0..100_000).fold(gpu.array(&[0.5f32, 1.0], [2]), |x, _| link(x));
    drop(chain(|x| &x + &x));
    drop(chain(|x| concatenate(&x.split(2, 0), 0)));
    drop(chain(|x| x.sin()));
    assert_eq!(held(&gpu), (0, 0, 0));

    let sines = chain(|x| x.sin());
    assert_eq!(gpu.memory().nodes, 100_001);
    assert_relative("sines", &values(&sines), &[0.5, 1.0].map(|x| (0..100_000).fold(x, |x: f64, _| x.sin())), 1e-3);
    assert_eq!(gpu.memory().nodes, 1);
    assert_eq!(values(&chain(|x| x.flip(0))), [0.5, 1.0]);
}

#[test]
fn views_that_do_not_merge_can_be_stacked_without_end() {
    let shuffled = (0..5000).fold(gpu().arange(15), |x, _| x.reshape([3, 5]).t().flatten());
    let want = (0..5000).fold(Vec::from_iter(0..15), |x, _| (0..15).map(|i| x[i % 3 * 5 + i / 3]).collect());
    assert_eq!(shuffled.to_vec::<i32>().unwrap(), want);
}

#[test]
fn a_chain_that_nobody_reads_stays_bounded() {
    let gpu = fresh();
    let mut caches = vec![[gpu.zeros([8], DType::F32), gpu.zeros([8], DType::F32)]; 43];
    let (mut most_nodes, mut most_buffers) = (0, 0);
    for step in 0..if gpu.adapter().software { 1200 } else { 12_000usize } {
        let row = gpu.full([1], step, DType::F32);
        caches.iter_mut().flatten().for_each(|cache| cache.update(0, step % 8, &row));
        gpu.eval(caches.iter().map(|pair| &pair[0])).unwrap();
        (most_nodes, most_buffers) = (most_nodes.max(gpu.memory().nodes), most_buffers.max(gpu.memory().live_buffers));
        if step == 1199 {
            assert_eq!(values(&caches[42][1]), Vec::from_iter((1192..1200).map(f64::from)));
        }
    }
    assert!(most_nodes < 43 * 130 * 3 && most_buffers <= 2 * 43, "{most_nodes} nodes and {most_buffers} buffers");
}

#[test]
fn repeated_work_creates_nothing() {
    for gpu in [fresh(), like(Restriction::WebGpu)] {
        let w = Rng(1).array(&gpu, &[96, 128]).quantize(Format::Q4_0).unwrap();
        let work = |round: u64| {
            let (mut rng, pick) = (Rng(round), gpu.array(&[round as i32 % 96], [1]));
            let y = (rng.array(&gpu, &[3, 128]).rms_norm(None, 1e-5).matmul(w.t()) * round as f32)
                .softmax(-1)
                .take(&pick, 1);
            values(&lazuli::scan_n(y, 5, |c| (&c - c.mean(..), c)).1)
        };
        (0..3).for_each(|round| drop(work(round)));
        let (before, memory) = (gpu.counters(), gpu.memory());
        (3..200).for_each(|round| drop(work(round)));
        assert_eq!((gpu.counters() - before).created(), 0);
        assert_eq!(gpu.memory(), memory);
    }
}

#[test]
fn a_gpu_that_falls_behind_needs_no_more_buffers() {
    let gpu = fresh();
    let (table, index) = (gpu.arange(1 << 20) + 0, gpu.arange(1 << 20).flip(0) + 0);
    gpu.eval([&table, &index]).unwrap();
    let work = || table.take(&index, 0).sin().sum(..);
    (0..3).for_each(|_| work().eval().unwrap());
    let before = gpu.counters();
    (0..50).for_each(|_| work().eval_async().unwrap());
    assert_eq!((gpu.counters() - before).created(), 0);
}

#[test]
fn the_budget_and_the_cap_can_change() {
    let gpu = fresh();
    let [kept, dropped] = [1, 2].map(|factor| gpu.arange(100_000) * factor);
    gpu.eval([&kept, &dropped]).unwrap();
    drop(dropped);
    gpu.arange(1).eval().unwrap();
    assert!(gpu.memory().pooled_bytes >= 400_000);
    gpu.set_pool_cap(1000);
    assert!(gpu.memory().pooled_bytes <= 1000);

    gpu.set_memory_budget(Some(1000));
    let more = &kept + 1;
    assert!(matches!(more.eval(), Err(Error::OutOfMemory { .. })));
    assert_eq!(kept.to_vec::<i32>().unwrap()[99_999], 99_999);
    gpu.set_memory_budget(None);
    assert_eq!(more.to_vec::<i32>().unwrap()[99_999], 100_000);
}

#[test]
fn a_full_pool_of_many_buffers_lets_them_go_several_at_a_time() {
    let gpu = with(Options { pool_cap: 256 * 640, ..Options::default() });
    let arrays = Vec::from_iter((0..1280).map(|i| gpu.array(&[i, i], [2])));
    arrays.chunks(64).for_each(|some| gpu.eval(some).unwrap());
    let pooled = Vec::from_iter(arrays.into_iter().map(drop).map(|()| gpu.memory().pooled_buffers));
    assert_eq!(pooled.iter().max(), Some(&640));
    assert!(pooled.windows(2).filter(|pair| pair[1] <= pair[0]).count() <= 65);
}

#[test]
fn the_pool_stays_under_its_cap_and_trim_empties_it() {
    let gpu = with(Options { pool_cap: 8 << 20, ..Options::default() });
    gpu.arange(1).eval().unwrap();
    gpu.trim().unwrap();
    let idle = gpu.memory().wgpu_buffers;
    for size in (1..60).map(|i| i * 25_000) {
        gpu.linspace(0.0, 1.0, size).eval().unwrap();
        assert!(gpu.memory().pooled_bytes <= 8 << 20, "{:?}", gpu.memory());
    }
    // The last evaluation's working set is kept even when it is past the cap.
    let large = || gpu.linspace(0.0, 1.0, 5_000_000).eval().unwrap();
    large();
    let before = gpu.counters();
    large();
    assert_eq!((gpu.counters() - before).created(), 0);
    gpu.trim().unwrap();
    let memory = gpu.memory();
    assert_eq!((memory.live_bytes, memory.pooled_bytes, memory.wgpu_buffers), (0, 0, idle));
}

#[test]
fn updates_are_in_place_unless_the_old_value_is_needed() {
    let gpu = fresh();
    let mut x = gpu.zeros([100, 3], DType::F16);
    for t in 1..100 {
        x.update(0, t, &(x.slice(0, t - 1..t) + 1));
        if t % 7 == 0 {
            x.eval().unwrap();
        }
    }
    let counting = Vec::from_iter((0..300).map(|i| f64::from(i / 3)));
    assert_eq!((values(&x), gpu.counters().copied_bytes), (counting.clone(), 0));

    for keep in [Array::clone, |x: &Array| x.t(), |x: &Array| x * 1] {
        let (mut y, before) = (&x + 0, gpu.counters());
        y.eval().unwrap();
        let kept = keep(&y);
        y.update(1, 0, &gpu.full([1, 1], -1, DType::F16));
        assert_eq!(values(&y.slice(1, ..1)), [-1.0; 100]);
        assert_eq!((gpu.counters() - before).copied_bytes, 600);
        assert_eq!(values(&if kept.dim(0) == 3 { kept.t() } else { kept }), counting);
    }
}

#[test]
fn a_large_array_that_is_still_needed_is_copied_whole() {
    let windowed = with(Options { max_binding_bytes: Some(1 << 18), ..Options::default() });
    for (gpu, len) in [(gpu(), (1 << 21) + 3), (&windowed, 1 << 20), (&windowed, 1_300_001)] {
        let old = (gpu.arange(len) % 251).astype(DType::U8);
        old.eval().unwrap();
        let new = changed(&old, |x| x.update(0, 5, &gpu.full([1], 255, DType::U8)));
        let mut want = Vec::from_iter((0..len).map(|i| (i % 251) as u8));
        let got = new.to_vec::<u8>().unwrap();
        assert!(old.to_vec::<u8>().unwrap() == want);
        want[5] = 255;
        assert!(got == want);
    }
}

#[test]
fn recycled_buffers_change_no_result() {
    let work = |gpu: &Device| {
        let mut rng = Rng(1);
        let (x, w) = (rng.array(gpu, &[7, 33]), rng.array(gpu, &[9, 64]).astype(DType::F16));
        let sparsity = lazuli::Sparsity::new(rng.array(gpu, &[3, 13])).row_map(gpu.arange(9) + 2);
        let sparse = rng.array(gpu, &[3, 64]).astype(DType::F16).sparse_matmul(&w, &sparsity);
        let rows = lazuli::scan_n(gpu.arange(5).astype(DType::U8), 7, |c| (&c * 3, c)).1;
        [x.sum(0), x.pad(1, 2, 3, 0).astype(DType::BF16), x.greater(0), x.astype(DType::F16).max(1), sparse, rows]
            .map(|y| values(&y))
    };
    for restriction in [None, Some(Restriction::WebGpu)] {
        let [clean, dirty] = [(); 2].map(|()| with(Options { restriction, ..Options::default() }));
        let filth: Vec<Array> = (0..160).map(|i| dirty.full([(1 + i / 8) * 64], u32::MAX, DType::U32)).collect();
        filth.iter().for_each(|x| x.eval().unwrap());
        drop(filth);
        assert_eq!(work(&dirty), work(&clean));
    }
}

#[test]
fn running_out_of_memory_loses_nothing() {
    let gpu = with(Options { memory_budget: Some(100_000), ..Options::default() });
    let mut x = gpu.arange(4096) + 0;
    x.eval().unwrap();
    // The update would be repeated by a retry, if the first attempt got as far as writing it.
    x.update(0, 0, &(x.slice(0, ..10) + 1));
    let y = lazuli::scan_n(x.clone(), 2, |c| (&c - c.min(..), c)).1;
    let ballast = gpu.ones([12_000], DType::F32) * 2;
    ballast.eval().unwrap();

    let before = held(&gpu);
    assert!(matches!(y.eval(), Err(Error::OutOfMemory { .. })));
    assert_eq!(held(&gpu), before);
    drop(ballast);
    assert_eq!(y.to_vec::<i32>().unwrap()[..11], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10]);
}

#[test]
fn with_unified_memory_weights_need_no_staging_and_a_used_buffer_is_still_written_in_order() {
    let gpu = like(lazuli::Restriction::Metal);
    let numbers = |first: u32| Vec::from_iter(first..first + 300_001);
    let weights = [0, 7].map(|first| gpu.from_vec(numbers(first), [300_001]));
    gpu.reserve(&weights).unwrap();
    let before = gpu.counters();
    gpu.eval_async(&weights).unwrap();
    let is_unified = format!("{gpu:#?}").contains("unified_memory: true");
    assert!(is_unified || !gpu.adapter().software);
    assert_eq!(
        (gpu.counters() - before).buffers_created == 0,
        is_unified && !format!("{gpu:#?}").contains("guarded: true")
    );

    // The next upload gets the buffer of the first weight, which this sum may still be reading.
    let sum = &weights[0] + &weights[1];
    sum.eval_async().unwrap();
    drop(weights);
    assert_eq!(gpu.from_vec(numbers(3), [300_001]).to_vec::<u32>().unwrap(), numbers(3));
    assert_eq!(sum.to_vec::<u32>().unwrap(), Vec::from_iter(numbers(0).iter().map(|x| 2 * x + 7)));
}

#[test]
fn work_on_a_shorter_length_makes_no_buffer() {
    let gpu = fresh();
    let weights = Rng(1).array(&gpu, &[64, 64]);
    let peaks = |len: usize| {
        let hidden = (gpu.arange(len * 64).reshape([len, 64]) % 7).astype(DType::F32).matmul(&weights).tanh();
        hidden.matmul(&weights).softmax(0).max(0)
    };
    let work = |len: usize| peaks(len).to_vec::<f32>().unwrap();
    work(3000);
    let before = gpu.counters().buffers_created;
    let shorter = [2900, 2222, 1500].map(work);
    assert_eq!(gpu.counters().buffers_created, before);
    gpu.trim().unwrap();
    assert_eq!(shorter[2], work(1500));
}

#[test]
fn small_temporaries_share_borrowed_buffers_and_a_result_keeps_none() {
    let gpu = fresh();
    let weights = Rng(1).array(&gpu, &[128, 128]);
    let layers = |rows: usize| {
        let x = (gpu.arange(rows * 128).reshape([rows, 128]) % 7).astype(DType::F32);
        (0..5).fold(x, |x, _| x.matmul(&weights).softmax(0))
    };
    weights.eval().unwrap();
    let (idle, alone) = (gpu.memory().live_bytes, layers(96).to_vec::<f32>().unwrap());
    gpu.trim().unwrap();
    layers(900).eval().unwrap();

    let (before, result) = (gpu.counters().buffers_created, layers(96));
    result.eval().unwrap();
    assert_eq!((gpu.counters().buffers_created, gpu.memory().live_bytes), (before + 1, idle + result.bytes()));
    assert_eq!(result.to_vec::<f32>().unwrap(), alone);
}
