//! Plans and their cache, fusion, compiled calls, asynchronous reads and threads.

use crate::common::*;
use lazuli::{Array, DType, Rope, compile};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[test]
fn everyday_chains_are_one_kernel() {
    let mut rng = Rng(1);
    let (x, w, b, mut cache) = (
        rng.array(gpu(), &[4, 256]),
        rng.array(gpu(), &[256, 256]),
        rng.array(gpu(), &[256]),
        rng.array(gpu(), &[9, 256]),
    );
    cache.update(0, 2, &x.matmul(w.t()));
    let chains = [
        ((&x * 2.0).t().exp() + 1.0).tanh().slice_step(0, .., 2),
        (&x - &b).square().mean(1).sqrt(),
        (&x + 1.0).rms_norm(Some(&b), 1e-5),
        (&x * 0.5).softmax(-1),
        x.argmax(-1),
        (x.matmul(w.t()) + &b).silu(),
        (x.matmul(&w) + &b).tanh(),
        x.rope(&Rope::new(gpu(), 128, 1e4, 1.0), 3),
        cache,
    ];
    for chain in chains {
        let plan = gpu().plan([&chain]).unwrap();
        assert_eq!(plan.dispatches(), 1, "{plan}");
    }
}

#[test]
fn a_plan_prints_each_release() {
    let y = unfused().array(&[1.0f32, 2.0], [2]).exp().sum(..);
    let expected = "acquire %1, 8 bytes\nupload %0, 8 bytes\ndispatch map 2, 1 workgroups: %0 ->%1\nrelease %0\n\
        acquire %2, 4 bytes\ndispatch reduce 1x2, 1 workgroups: %1 ->%2\nrelease %1\nreturn %2";
    assert_eq!(unfused().plan([&y]).unwrap().to_string(), expected);
}

#[test]
fn graphs_that_nearly_match_get_their_own_results() {
    let gpu = fresh();
    let (x, y) = (gpu.array(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]), gpu.array(&[10.0f32, 20.0, 30.0, 40.0], [2, 2]));
    gpu.eval([&x, &y]).unwrap();
    let looped = |captured: &Array, gain: f32| values(&lazuli::scan_n(x.clone(), 2, |c| (c * gain + captured, ())).0);
    for round in 0..3 {
        let before = gpu.counters();
        assert_eq!(values(&(&x + &x)), [2.0, 4.0, 6.0, 8.0]);
        assert_eq!(values(&(&x + &y)), [11.0, 22.0, 33.0, 44.0]);
        assert_eq!(values(&(&x + y.t())), [11.0, 32.0, 23.0, 44.0]);
        assert_eq!((values(&(&x / 0.0))[0], values(&(&x / -0.0))[0]), (f64::INFINITY, f64::NEG_INFINITY));
        assert_eq!(looped(&x, 1.0), [3.0, 6.0, 9.0, 12.0]);
        assert_eq!(looped(&y, round as f32)[0], f64::from(round * round + 10 * round + 10));
        assert_eq!((gpu.counters() - before).created() == 0, round > 0);
    }
}

#[test]
fn a_new_length_compiles_nothing() {
    let gpu = fresh();
    let w = Rng(1).array(&gpu, &[96]);
    let work = |rows: usize| {
        let y = Rng(2).array(&gpu, &[rows, 96]).rms_norm(Some(&w), 1e-5);
        values(&lazuli::scan_n(y, rows, |c| (c.tanh(), c)).1.slice(0, 3..))
    };
    work(5);
    let before = gpu.counters();
    [6, 7, 16, 31].into_iter().for_each(|rows| drop(work(rows)));
    let added = gpu.counters() - before;
    assert_eq!((added.plans_created, added.pipelines_created), (4, 0));
}

#[test]
fn held_arrays_on_the_way_are_computed_once() {
    let gpu = fresh();
    let a = Rng(1).array(&gpu, &[100]).exp();
    (&a * 2.0).sum(..).eval().unwrap();
    let before = gpu.counters();
    a.eval().unwrap();
    assert_eq!(((gpu.counters() - before).dispatches, gpu.memory().nodes), (0, 1));
}

#[test]
fn a_compiled_function_is_traced_once_for_each_shape_and_updates_in_place() {
    let (gpu, traces) = (fresh(), Arc::new(AtomicUsize::new(0)));
    let (gain, counter) = (gpu.array(&[2], [1]), traces.clone());
    let step = compile(move |(mut log, at): (Array, Array)| {
        counter.fetch_add(1, Ordering::Relaxed);
        log.update(0, &at, &(&at * &gain));
        (log.sum(..), log)
    });
    for len in [5, 9, 5] {
        let mut log = gpu.zeros([len], DType::I32);
        for at in 0..len as i32 {
            let total;
            (total, log) = step.call((log, gpu.scalar(at)));
            assert_eq!(total.item::<i32>(), Ok(at * (at + 1)));
        }
    }
    assert_eq!((traces.load(Ordering::Relaxed), gpu.counters().copied_bytes), (2, 0));
    drop(step);
    assert_eq!(gpu.memory().nodes, 0);
}

#[test]
fn a_compiled_function_keeps_each_distinct_number_once() {
    let gpu = fresh();
    // The float has the bits of the integer.
    let step = compile(|(x, y): (Array, Array)| {
        let sum = (0..20).fold(x.clone(), |sum, i| sum + 1.0 + (i % 2) as f32);
        (sum, y + 0x3f80_0000, x.device().scalar(1.0f32))
    });
    let (sum, y, one) = step.call((gpu.array(&[0.5f32, 2.0], [2]), gpu.array(&[2], [1])));
    assert_eq!((values(&sum), y.item::<i32>(), one.item::<f32>()), (vec![30.5, 32.0], Ok(0x3f80_0002), Ok(1.0)));
    drop((sum, y, one));
    assert_eq!(gpu.memory().nodes, 3);
}

#[test]
fn uploads_among_many_dispatches_keep_their_order() {
    let (gpu, mut rng) = (fresh(), Rng(3));
    let (mut x, mut want) = (gpu.arange(REPLAYED), Vec::from_iter(0..REPLAYED as i32));
    for steps in [700, 1, 130, 0, 300, 97] {
        let added = Vec::from_iter((0..REPLAYED).map(|_| rng.bits() as i32));
        x = lazuli::fori_loop(0..steps, x + gpu.array(&added, [REPLAYED]), |step, x| x.flip(0) * 3 + step);
        want = want.iter().zip(added).map(|(x, added): (&i32, _)| x.wrapping_add(added)).collect();
        for step in 0..steps {
            want = want.iter().rev().map(|x| x.wrapping_mul(3).wrapping_add(step)).collect();
        }
    }
    assert_eq!(x.to_vec::<i32>(), Ok(want));
    assert!(gpu.counters().dispatches > 1200);
}

#[test]
fn compiled_functions_nest_and_may_return_their_inputs() {
    let swap = Arc::new(compile(|(a, b): (Array, Array)| (b, a)));
    let inner = swap.clone();
    let outer = compile(move |pair: (Array, Array)| lazuli::scan_n(pair, 3, |(a, b)| (inner.call((a + 1, b)), ())).0);
    let (mut a, b) = swap.call(outer.call((gpu().arange(2), gpu().arange(2) * 10)));
    gpu().eval([&a, &b]).unwrap();
    let (_, same) = swap.call((a.clone(), b.clone()));
    same.eval().unwrap();
    a.update(0, 0, &gpu().array(&[-1], [1]));
    assert_eq!([a, b, same].map(|x| x.to_vec::<i32>().unwrap()), [[-1, 3], [1, 11], [2, 3]]);
}

#[test]
fn a_read_shares_one_batch_with_its_work_and_its_checks() {
    let gpu = fresh();
    let (x, places) = (gpu.from_vec(vec![5, 6, 7], [3]), gpu.from_vec(vec![2, 0], [2]));
    assert_eq!((x * 2).take(&places, 0).to_vec::<i32>(), Ok(vec![14, 10]));
    assert_eq!(gpu.counters().submissions, 1);
}

#[test]
fn reads_can_be_awaited_polled_or_abandoned() {
    let gpu = fresh();
    let x = gpu.arange(100_000);
    let readings: Vec<_> = (0..40).map(|i| (&x + i).to_vec_async::<i32>().unwrap()).collect();
    for (reading, i) in readings.into_iter().zip(0..) {
        match i % 4 {
            0 => assert_eq!(pollster::block_on(reading).unwrap()[99_999], 99_999 + i),
            1 => {
                while !reading.is_ready() {
                    std::thread::yield_now();
                }
                assert_eq!(reading.wait().unwrap()[7], 7 + i);
            }
            _ => drop(reading),
        }
    }
    drop((&x * 2).to_vec_async::<i32>().unwrap());
    let mut y = &x * 3;
    y.eval_async().unwrap();
    let earlier = y.to_vec_async::<i32>().unwrap();
    y.update(0, 1, &gpu.array(&[-1], [1]));
    assert_eq!((y.to_vec::<i32>().unwrap()[1], earlier.wait().unwrap()[1]), (-1, 3));
}

#[test]
fn a_read_never_gets_the_bytes_of_one_that_was_abandoned() {
    let gpu = fresh();
    let work = |start: i32| gpu.arange(1 << 22).sin().sum(..).isfinite().astype(DType::I32) + start;
    for round in 0..3 {
        drop(work(-9).to_vec_async::<i32>().unwrap());
        let reading = work(round).to_vec_async::<i32>().unwrap();
        while !reading.is_ready() {
            std::thread::yield_now();
        }
        assert_eq!(reading.wait(), Ok(vec![round + 1]));
    }
}

#[test]
fn threads_share_graphs_and_survive_a_panic_in_a_trace() {
    let gpu = fresh();
    let shared = (0..50).fold(gpu.arange(1000), |x, _| x + 1);
    std::thread::scope(|scope| {
        for thread in 0..8 {
            let (gpu, shared) = (&gpu, &shared);
            scope.spawn(move || {
                for round in 0..30 {
                    if thread == 0 {
                        panic_message(|| {
                            lazuli::scan_n(shared.clone(), 3, |c| -> (Array, ()) { panic!("{:?}", c + 1) })
                        });
                    }
                    let mut own = shared * thread;
                    own.update(0, 0, &gpu.array(&[round], [1]));
                    assert_eq!(own.sum(..).item::<i32>(), Ok(thread * (549_500 - 50) + round));
                }
            });
        }
    });
    drop(shared);
    assert_eq!((gpu.memory().nodes, gpu.memory().live_bytes), (0, 0));
}

#[test]
fn building_dropping_and_background_reads_do_not_wait_for_an_evaluation() {
    struct Gate(Arc<std::sync::Barrier>);
    impl lazuli::Source for Gate {
        fn read(&self, _: u64, into: &mut [u8]) -> lazuli::Result<()> {
            self.0.wait();
            self.0.wait();
            into.fill(7);
            Ok(())
        }
    }
    let (gpu, gate) = (fresh(), Arc::new(std::sync::Barrier::new(2)));
    let (slow, other) = (gpu.from_source(Gate(gate.clone()), [3], DType::U8), gpu.arange(9) + 1);
    other.eval().unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| slow.to_vec::<u8>());
        gate.wait();
        drop((other + &slow.sum(..).astype(DType::I32)).tanh());
        assert_eq!(gpu.memory().nodes, 1);
        let (read, evaluated) = ((&slow + 1).to_vec_in_background::<u8>(), gpu.eval_in_background([&slow]));
        assert!(!read.is_ready() && !evaluated.is_ready());
        gate.wait();
        assert_eq!((pollster::block_on(read), evaluated.wait()), (Ok(vec![8; 3]), Ok(())));
        assert_eq!(reader.join().unwrap(), Ok(vec![7; 3]));
    });
}

#[test]
fn slicing_at_a_changing_offset_replans_nothing() {
    let gpu = fresh();
    let (host, w) = (Vec::from_iter((0..300 * 128).map(|i| (i % 251) as f32)), gpu.ones([3, 128], DType::F32));
    let data = gpu.from_vec(host.clone(), [300, 128]);
    gpu.eval([&data, &w]).unwrap();
    let mut after_first = None;
    for start in 1..100 {
        let (batch, row) = (data.slice(0, start..start + 4), &host[start * 128..][..128]);
        let results = [batch.matmul(w.t()), data.at(0, start as isize) * 2, data.slice(1, start..start + 9).sum(1)];
        gpu.eval(&results).unwrap();
        let firsts = results.map(|result| result.to_vec::<f32>().unwrap()[0]);
        assert_eq!(firsts, [row.iter().sum(), 2.0 * row[0], host[start..start + 9].iter().sum()]);
        after_first.get_or_insert(gpu.counters());
    }
    let later = gpu.counters() - after_first.unwrap();
    assert_eq!((later.plans_created, later.pipelines_created), (0, 0));
}
