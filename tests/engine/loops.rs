//! Nested loops, the one-kernel path, thinning, chunks, and the simulations that they are for.

use crate::common::*;
use crate::scans::is_kernel;
use lazuli::random::Key;
use lazuli::{Array, DType, Device, Error, KeepDims, LoopPath, Scan, fori_loop, scan, scan_n, stack, while_loop};

/// Checks that `run` is one kernel, with the results of replaying it unfused.
#[track_caller]
fn assert_one_kernel(lanes: usize, run: impl Fn(&Device) -> Array) {
    let planned = run(&unrestricted(Default::default()));
    assert_eq!(planned.device().plan([&planned]).unwrap().loops(), [LoopPath::Kernel { lanes }]);
    assert_relative("fused", &values(&run(gpu())), &values(&run(unfused())), 2e-5);
}

#[test]
fn a_carried_key_short_axes_and_inner_loops_make_one_kernel() {
    assert_one_kernel(300, |gpu| {
        let (_, (rows, energies)) = scan_n((gpu.zeros([300, 4], DType::F32), Key::new(gpu, 1)), 20, |(x, key)| {
            let [key, own] = key.split();
            let (x, v) = fori_loop(0..5, (x, own.normal([300, 4])), |i, (x, v)| (&x + 0.1 * &v, v - 0.02 * i * x));
            let energy = x.square().sum(KeepDims(1)) + v.square().sum(KeepDims(1));
            let x = x * (&energy + 1.0).rsqrt();
            ((x.clone(), key), (x, energy))
        });
        rows + energies
    });
    assert_one_kernel(50, |gpu| {
        let turn = |s: Array| stack(&[s.at(1, 1).sin(), s.at(1, 2) * 0.9, s.at(1, 0) + 0.1], 1);
        scan_n(Rng(1).array(gpu, &[50, 3]), 9, |s| (turn(s.clone()), s.softmax(1).at(1, 0))).1
    });
    assert_one_kernel(64, |gpu| {
        scan_n(Key::new(gpu, 2).split_n(64), 7, |keys| {
            let [keys, own] = keys.split();
            (keys, own.uniform([]))
        })
        .1
    });
}

#[test]
fn short_rows_that_depend_on_themselves_make_one_kernel() {
    // The forward pass of a hidden Markov model, with its likelihood, which every thread holds.
    assert_one_kernel(1, |gpu| {
        let (moves, seen) = (Rng(1).array(gpu, &[70, 70]).softmax(1), Rng(2).array(gpu, &[11, 70]).exp());
        let start = (gpu.ones([70], DType::F32), gpu.scalar(0.0f32));
        let ((_, likelihood), beliefs) = Scan::new().reverse().run(start, seen, |(belief, likelihood), seen| {
            let joint = belief.matmul(&moves) * seen;
            ((joint.clone(), likelihood + belief.sum(..).log()), joint)
        });
        beliefs.log() + likelihood
    });
    // Two carries of two dtypes, nested reductions, neighbours, and an inner loop.
    assert_one_kernel(5, |gpu| {
        let start = (Rng(3).array(gpu, &[5, 67]), gpu.arange(5 * 67).reshape([5, 67]));
        let (_, rows) = scan_n(start, 6, |(x, n)| {
            let y = fori_loop(0..2, x.softmax(1), |_, y| &y + y.flip(1) * 0.5);
            ((&y + x.flip(1), (&n + n.max(KeepDims(1))) % 97), y + n)
        });
        rows
    });
    // The items are the columns.
    assert_one_kernel(40, |gpu| scan_n(Rng(4).array(gpu, &[50, 40]), 3, |c| (&c * 2 - c.mean(0), ())).0);
}

#[test]
fn workgroups_are_right_in_half_types_and_with_few_features() {
    for (gpu, dtype, width) in [(gpu(), DType::F16, 75), (portable(), DType::BF16, 75), (portable(), DType::F32, 200)] {
        // Small whole numbers, so that every dtype and every order of summing is exact.
        let run = |gpu: &Device| {
            let numbers = |rows: usize| (gpu.arange(rows * width) % 7 % 3).reshape([rows, width]).astype(dtype);
            let w = numbers(width).equal(2).astype(dtype);
            scan_n(numbers(3), 5, |h| (h.matmul(&w) % 3, h)).1
        };
        assert!(is_kernel(&run(gpu)), "{dtype}");
        assert_eq!(values(&run(gpu)), values(&run(unfused())), "{dtype}");
    }
}

#[test]
fn workgroups_are_right_across_windows() {
    let run = |gpu: &Device| {
        let (start, xs) = (Rng(1).array(gpu, &[50, 48]), Rng(2).array(gpu, &[7, 50, 48]));
        scan(start, xs, |c, x| (&c - c.mean(KeepDims(1)) + x, c)).1
    };
    assert!(is_kernel(&run(windowed())));
    assert_relative("rows", &values(&run(windowed())), &values(&run(unfused())), 2e-5);
}

#[test]
fn a_replayed_loop_names_its_line_the_array_and_the_limit() {
    let check = |len: usize, body: fn(Array) -> Array, why: &str| {
        let (last, line) = (scan_n(portable().linspace(0.0, 1.0, len), 5, |c| (body(c), ())).0, line!());
        let reason = format!("the loop at {}:{line} {why}", file!());
        assert_eq!(portable().plan([&last]).unwrap().loops(), [LoopPath::Replay { reason }]);
    };
    check(1000, |c| c.sort(0), "sorts an array of u32[1000], which needs a kernel of its own");
    let why = "keeps an array of f32[5000] and is all one item, which would need 41088 bytes of workgroup memory. The limit is 16384";
    check(5000, |c| c.flip(0), why);
}

#[test]
fn a_summary_across_chains_is_computed_after_the_kernel() {
    assert_one_kernel(30_000, |gpu| {
        let (last, (rates, spreads)) = scan(gpu.zeros([30_000], DType::F32), Key::new(gpu, 1).split_n(9), |x, key| {
            let is_moved = key.uniform([30_000]).less(0.3);
            let x = is_moved.select(&x + 1, x);
            (x.clone(), (is_moved.mean(..), x.var(.., 1).sqrt()))
        });
        lazuli::concatenate(&[rates, spreads, last], 0)
    });
}

#[test]
fn fixed_indices_are_sorted_before_the_loop() {
    // Groups of very different sizes, some of them empty.
    let run = |gpu: &Device| {
        let groups = (gpu.arange(700) * 37 % 701).square().floor_divide(701 * 701 / 45) * 2 % 91;
        let data = gpu.arange(700) % 5;
        lazuli::vmap(gpu.arange(6 * 91).reshape([6, 91]).astype(DType::F32), |effects| {
            let slope = |x: Array| lazuli::grad(x, |x| (x.take(&groups, 0) - &data).square().sum(..));
            fori_loop(0..4, effects, |_, x| slope(x % 7))
        })
    };
    for device in [gpu(), portable()] {
        let plan = device.plan([&run(device)]).unwrap();
        assert!(is_kernel(&run(device)) && plan.to_string().contains("sort 1x700"), "{plan}");
        assert_eq!(values(&run(device)), values(&run(unfused())));
    }
}

#[test]
fn more_arrays_than_bindings_are_packed() {
    for device in [gpu(), portable()] {
        let run = |gpu: &Device| {
            let numbers = |i: usize| (gpu.arange(35) * i % 5).astype(DTYPES[i % 6]).reshape([7, 5]);
            let (starts, tables) = (Vec::from_iter((0..20).map(numbers)), Vec::from_iter((20..40).map(numbers)));
            let (lasts, stacks) = scan_n(starts, 40_000, |carries| {
                let next = Vec::from_iter(
                    carries
                        .iter()
                        .zip(&tables)
                        .map(|(c, table)| ((c + table.astype(c.dtype())) % 11).astype(c.dtype())),
                );
                (next, [carries[1].at(0, 3).at(0, 2), carries[5].at(0, 3).at(0, 2)])
            });
            let rows = stacks.map(|stack| stack.slice(0, 39_990..));
            lazuli::concatenate(&Vec::from_iter(lasts.iter().chain(&rows).map(|x| x.astype(DType::F32).flatten())), 0)
        };
        let after = |i: usize, at: usize, steps: usize| ((at * i % 5 + steps * (at * (i + 20) % 5)) % 11) as f64;
        let lasts = (0..20 * 35).map(|n| after(n / 35, n % 35, 40_000));
        let rows = [1, 5].into_iter().flat_map(|i| (39_990..40_000).map(move |step| after(i, 17, step)));
        assert!(is_kernel(&run(device)));
        assert_eq!(values(&run(device)), Vec::from_iter(lasts.chain(rows)));
    }
}

#[test]
fn products_with_the_inputs_and_for_the_outputs_leave_the_loop() {
    let run = |gpu: &Device| {
        let [input, hidden, output] = [1, 2, 3].map(|seed| Rng(seed).array(gpu, &[80, 80]) / 9);
        scan(gpu.zeros([4, 80], DType::F32), Rng(4).array(gpu, &[30, 4, 80]), |h, x| {
            let h = (x.matmul(&input) + h.matmul(&hidden)).tanh();
            (h.clone(), h.matmul(&output).exp())
        })
        .1
    };
    let plan = gpu().plan([&run(gpu())]).unwrap().to_string();
    assert_eq!(plan.lines().filter(|line| line.starts_with("dispatch reduce 9600x80")).count(), 2, "{plan}");
    assert_one_kernel(4, run);
}

#[test]
fn dropped_outputs_and_idle_carries_are_pruned() {
    let gpu = fresh();
    let run = || {
        scan_n((gpu.arange(1000), gpu.ones([1000], DType::F32)), 1000, |(c, other)| {
            ((&c + 1, other.cumsum(0)), (c.sum(..), c))
        })
    };
    let ((last, _), _) = run();
    assert!(is_kernel(&last));
    assert_eq!((last.at(0, 5).item::<i32>(), gpu.memory().peak_bytes < 20_000), (Ok(1005), true));
    let (_, (sums, _)) = run();
    assert_eq!((sums.at(0, 2).item::<i32>(), gpu.memory().peak_bytes < 30_000), (Ok(501_500), true));
}

#[test]
fn loops_nest() {
    for gpu in [gpu(), unfused()] {
        let table = gpu.arange(4 * 5 * 40).reshape([4, 5, 40]);
        let (total, sums) = scan(gpu.zeros([40], DType::I32), table.clone(), |total, rows| {
            scan(total, rows, |total, row| (&total + &row, total + row))
        });
        assert_eq!(values(&sums), values(&table.reshape([20, 40]).cumsum(0)));
        assert_eq!(values(&total), values(&table.sum([0, 1])));

        let halvings =
            |n: Array| while_loop((n, gpu.scalar(0)), |(n, _)| n.greater(1), |(n, count)| (n >> 1, count + 1)).1;
        assert_eq!(values(&scan((), gpu.array(&[1, 8, 1000], [3]), |(), n| ((), halvings(n))).1), [0.0, 3.0, 9.0]);
        let summed = while_loop(gpu.scalar(1), |x| x.less(100), |x| fori_loop(-1..3, x.clone(), |i, sum| sum + i * &x));
        assert_eq!((values(&summed), values(&fori_loop(3..3, gpu.scalar(7), |_, c| c + 1))), (vec![243.0], vec![7.0]));
    }
}

#[test]
fn inner_steps_count_toward_the_cap_on_a_threads_loops() {
    for (outer, inner) in [(2000, 50), (3, 100_000)] {
        let (count, ()) = scan_n(gpu().zeros([3], DType::U32), outer, |c| (fori_loop(0..inner, c, |_, c| c + 1), ()));
        assert_eq!(count.to_vec::<u32>().unwrap(), [outer as u32 * inner as u32; 3]);
    }
}

#[test]
fn a_bad_index_ends_a_while_loop() {
    let next = gpu().array(&[1, 2, 9], [3]);
    let outcome = while_loop(gpu().scalar(0), |i| i.greater_equal(0), |i| next.take(&i, 0)).eval();
    assert_eq!(outcome, Err(Error::Index("take: index 9 is outside an axis of size 3".into())));
}

#[test]
fn a_carry_that_changes_panics_with_its_leaf_and_both_types() {
    let init = || (gpu().scalar(0), vec![gpu().zeros([3], DType::F32)]);
    let message = panic_message(|| scan_n(init(), 2, |(n, x)| ((n, vec![x[0].astype(DType::F16).expand_dims(0)]), ())));
    assert_eq!(message, "scan: the body changed `carry.1.0` from f32[3] to f16[1, 3]");
    assert_eq!(
        panic_message(|| fori_loop(0..2, init(), |_, (n, x)| (n * 0.5, x))),
        "fori_loop: the body changed `carry.0` from i32[] to f32[]"
    );
    let message = panic_message(|| while_loop(init(), |(n, _)| n.less(1), |(n, _)| (n, vec![])));
    assert_eq!(message, r#"while_loop: the body was given ["carry.0", "carry.1.0"], and returned ["carry.0"]"#);
}

#[test]
fn thinning_and_chunks_give_the_rows_of_one_scan() {
    for (gpu, reverse) in [(gpu(), false), (gpu(), true), (unfused(), true)] {
        let (init, xs) = ((gpu.zeros([5], DType::F32), Key::new(gpu, 1)), Rng(1).array(gpu, &[103, 5]));
        let body = |(x, key): (Array, Key), input: Array| {
            let [key, own] = key.split();
            let x = (x + input + own.uniform([5])).tanh();
            ((x.clone(), key), x)
        };
        let settings = if reverse { Scan::new().reverse() } else { Scan::new() };
        let ((last, _), rows) = settings.run(init.clone(), xs.clone(), body);
        for every in [1, 10, 200] {
            let kept = if reverse {
                rows.slice_step(0, 103 % every..104usize.saturating_sub(every).max(103 % every), every as isize)
            } else {
                rows.slice_step(0, (every - 1).min(103).., every as isize)
            };
            let ((thinned_last, _), thinned) = settings.thin(every).run(init.clone(), xs.clone(), body);
            assert_eq!((values(&thinned), values(&thinned_last)), (values(&kept), values(&last)));

            let mut chunks = settings.thin(every).chunks(4, init.clone(), xs.clone(), body);
            let mut pieces: Vec<Vec<f64>> = chunks.by_ref().map(|chunk| values(&chunk.unwrap().rows)).collect();
            if reverse {
                pieces.reverse();
            }
            assert_eq!((pieces.concat(), values(&chunks.carry().0)), (values(&kept), values(&last)));
        }
    }
}

#[test]
fn chunks_stream_more_than_the_gpu_holds_and_can_be_cancelled() {
    let gpu = unrestricted(lazuli::Options { memory_budget: Some(1 << 20), ..lazuli::Options::default() });
    let (settings, body) = (Scan::new().length(100_000), |c: Array, ()| (&c + 1, c));
    assert!(matches!(settings.run(gpu.arange(1000), (), body).1.eval(), Err(Error::OutOfMemory { .. })));
    assert_eq!((gpu.counters().buffers_created, gpu.counters().dispatches), (0, 0));

    let (mut chunks, mut created) = (settings.chunks(100, gpu.arange(1000), (), body), Vec::new());
    for chunk in chunks.by_ref().take(50) {
        let chunk = chunk.unwrap();
        assert_eq!((chunk.rows.to_vec::<i32>().unwrap()[99_000], chunk.total), (chunk.done as i32 - 1, 100_000));
        created.push(gpu.counters().created());
    }
    assert_eq!((chunks.carry().at(0, 0).item::<i32>(), created[5]), (Ok(5000), created[49]));
}

#[test]
fn metropolis_finds_its_target_and_rejects_nan_proposals() {
    for gpu in [gpu(), unfused()] {
        // The density of a gamma distribution of shape 3, whose logarithm is NaN below 0.
        let density = |x: &Array| 2.0 * x.log() - x;
        let (_, samples) =
            Scan::new().thin(10).run(gpu.ones([2048], DType::F32), Key::new(gpu, 1).split_n(300), |x, key| {
                let [step, accept] = key.split();
                let proposal = &x + 2.5 * step.normal([2048]);
                let x = accept.uniform([2048]).log().less(density(&proposal) - density(&x)).select(proposal, x);
                (x.clone(), x)
            });
        assert_eq!(is_kernel(&samples), gpu != unfused());
        let settled = samples.slice(0, 10..);
        assert!(values(&samples.min(..))[0] > 0.0);
        assert_within("moments", &[values(&settled.mean(..))[0], values(&settled.var(.., 0))[0]], &[3.0, 3.0], |i| {
            [0.05, 0.2][i]
        });
    }
}

#[test]
fn a_particle_filter_agrees_with_the_exact_kalman_filter() {
    const N: usize = 100_000;
    let (gpu, seen) = (
        fresh(),
        Rng(1).floats(40).iter().zip(0..).map(|(noise, t)| (t as f32 * 0.3).sin() * 2.0 + noise).collect::<Vec<_>>(),
    );
    let inputs = (Key::new(&gpu, 1).split_n(seen.len()), gpu.array(&seen, [seen.len()]));
    let (_, (means, variances)) = scan(gpu.zeros([N], DType::F32), inputs, |x, (key, observed)| {
        let [step, pick] = key.split();
        let x = 0.9 * x + 0.5 * step.normal([N]);
        let x = x.take(&pick.resample(&(-0.5 * (observed - &x).square())), 0);
        (x.clone(), (x.mean(..), x.var(.., 0)))
    });
    let exact = seen.iter().scan((0.0, 0.0), |state: &mut (f64, f64), &z| {
        let (mean, variance) = (0.9 * state.0, 0.81 * state.1 + 0.25);
        let gain = variance / (variance + 1.0);
        *state = (mean + gain * (f64::from(z) - mean), (1.0 - gain) * variance);
        Some(*state)
    });
    let exact: (Vec<f64>, Vec<f64>) = exact.unzip();
    assert_within("means", &values(&means), &exact.0, |_| 0.025);
    assert_within("variances", &values(&variances), &exact.1, |_| 0.025);
    assert_eq!(gpu.counters().copied_bytes, 0);
}
