//! The plans of typical programs on imagined adapters, compared with those in `tests/plans`.
//!
//! A change that should keep the compiler's choices shows here that it does. After one that should not, run the test
//! with `LAZULI_UPDATE_PLANS=1`, and read the difference.

use crate::nn::{KvCache, Linear, Module, RmsNorm, SelfAttention, SwiGlu, SwitchGlu, loss, top_k_router};
use crate::plan::{Plan, Step, imagined};
use crate::quant::Format;
use crate::random::Key;
use crate::{Array, Attention, DType, Device, Quantized, Rope, Side, Sparsity, Weight, fori_loop, grad, scan};
use DType::{BF16, F16, F32, I32};
use std::fmt::Write;

/// Makes arrays that are only planned, and never read.
struct Inputs(Device);

struct Unread;

impl crate::Source for Unread {
    fn read(&self, _: u64, _: &mut [u8]) -> crate::Result<()> {
        unreachable!("planning reads nothing")
    }
}

impl Inputs {
    fn of(&self, shape: &[usize], dtype: DType) -> Array {
        self.0.from_source(Unread, shape, dtype)
    }

    fn weight(&self, shape: &[usize], format: Option<Format>) -> Weight {
        let Some(format) = format else { return self.of(shape, BF16).into() };
        let like =
            self.of(shape, BF16).quantize(format).or_else(|_| Quantized::from_ggml(&self.0, format, Unread, shape));
        let arrays = Vec::from_iter(like.unwrap().arrays().iter().map(|array| self.of(array.shape(), array.dtype())));
        Quantized::from_arrays(format, arrays).unwrap().into()
    }

    fn loaded<M: Module>(&self, mut module: M, format: Option<Format>) -> M {
        let like =
            |(name, old): (String, Weight)| (name, self.weight(&old.shape(), format.filter(|_| old.shape().len() > 1)));
        module.update(module.parameters().into_iter().map(like).collect()).unwrap();
        module
    }
}

type Programs = Vec<(String, Vec<Array>)>;

fn operations(inputs: &Inputs) -> Programs {
    let (x, long, ids) = (inputs.of(&[3000, 1500], F32), inputs.of(&[5_000_000], F32), inputs.of(&[70_000], I32));
    let (mut sums, mut put) = (inputs.of(&[900, 40], F32), x.clone());
    sums.scatter_add(&ids, &inputs.of(&[70_000, 40], F32), 0);
    put.put_along_axis(&inputs.of(&[3000, 5], I32), &inputs.of(&[3000, 5], F32), 1);
    let (small, targets) = (inputs.of(&[5000, 4, 4], F32), inputs.of(&[3000], I32));
    let programs = [
        ("chain", (&x * 2 + 1).tanh() * x.exp()),
        ("half transpose", inputs.of(&[3000, 1500], BF16).t() + 1),
        ("sum of all", long.sum(..)),
        ("means of columns", x.mean(0)),
        ("argmax", x.argmax(1)),
        ("softmax", x.softmax(1)),
        ("layer norm", x.layer_norm(Some(&inputs.of(&[1500], F32)), None, 1e-5)),
        ("gradient of a loss", grad(x.clone(), |x| loss::cross_entropy(&x, &targets).mean(..))),
        ("cumsum", long.cumsum(0)),
        ("cumsum of columns", x.cumsum(0)),
        ("sort", x.sort(1)),
        ("top-k", inputs.of(&[7, 50_000], F32).top_k(40, 1).0),
        ("scatter-add", sums),
        ("put", put),
        ("take", x.take(&targets, 0)),
        ("cholesky", small.cholesky()),
        ("resample", Key::new(&inputs.0, 0).resample(&long)),
        ("quantize", inputs.of(&[512, 1024], F16).quantize(Format::Q4_0).unwrap().codes().clone()),
    ];
    programs.map(|(name, array)| (name.to_owned(), vec![array])).into()
}

fn products(inputs: &Inputs) -> Programs {
    let (mut programs, four_bits) = (Programs::new(), Some(Format::Affine { bits: 4, group_size: 64 }));
    let name = |format: Option<Format>| format.map_or("dense".to_owned(), |format| format.to_string());
    for format in [None, four_bits, Some(Format::Q8_0), Some(Format::Q6_K)] {
        for [m, n, k] in [[1, 4096, 4096], [1, 14336, 4096], [1, 4096, 14336], [5, 8192, 2048], [4096, 4096, 4096]] {
            let y = inputs.of(&[m, k], BF16).matmul(inputs.weight(&[n, k], format).t());
            programs.push((format!("{} {m}x{n}x{k}", name(format)), vec![y]));
        }
    }
    for format in [None, Some(Format::Q4_0)] {
        let (w, sparsity) = (inputs.weight(&[14336, 4096], format), Sparsity::new(inputs.of(&[1, 14336], F32)));
        let up = inputs.of(&[1, 4096], F16).sparse_matmul(&w, &sparsity);
        programs.push((format!("sparse {}", name(format)), vec![up.sparse_matmul_down(&w, &sparsity)]));
        for (tokens, k) in [(1, 2), (1, 8), (3, 4), (88, 2), (512, 2)] {
            let layer = inputs.loaded(SwitchGlu::new(&Key::new(&inputs.0, 0), 2048, 768, 32), format);
            let (weights, chosen) = top_k_router(&inputs.of(&[tokens, 32], F32), k, true);
            let y = (layer.forward(&inputs.of(&[tokens, 2048], BF16), &chosen) * weights.expand_dims(-1)).sum(-2);
            programs.push((format!("experts {} {tokens}x{k}", name(format)), vec![y]));
        }
    }
    for [m, k, n] in [[4096, 4096, 4096], [2, 2048, 3000], [100, 30_000, 70], [9, 5, 7]] {
        programs
            .push((format!("f32 {m}x{k} by {k}x{n}"), vec![inputs.of(&[m, k], F32).matmul(inputs.of(&[k, n], F32))]));
    }
    programs
}

fn transformer(inputs: &Inputs) -> Programs {
    let (key, format) = (Key::new(&inputs.0, 0), Some(Format::Q4_0));
    let norm = || inputs.loaded(RmsNorm::new(&inputs.0, 4096, 1e-5), None);
    let rope = Some(Rope::with_frequencies(inputs.of(&[64], F32)));
    let attention = SelfAttention { rope, ..inputs.loaded(SelfAttention::new(&key, 4096, 32, 8, 128), format) };
    let feed_forward = inputs.loaded(SwiGlu::new(&key, 4096, 14336), format);
    let layer = |(tokens, keys): (usize, usize)| {
        let stored = || inputs.of(&[1, 8, keys, 128], BF16);
        let (mut cache, x) = (KvCache { keys: stored(), values: stored() }, inputs.of(&[1, tokens, 4096], F32));
        let x = attention.forward_cached(&norm().forward(&x).astype(BF16), &mut cache, 100).astype(F32) + x;
        let x = feed_forward.forward(&norm().forward(&x).astype(BF16)).astype(F32) + x;
        (format!("layer of {tokens} tokens, {keys} keys"), vec![x, cache.keys, cache.values])
    };
    let (queries, keys) = (inputs.of(&[2, 4, 3, 64], F32), inputs.of(&[2, 4, 900, 64], F32));
    let masked = queries.attention(&keys, &keys, &Attention::new().mask(&inputs.of(&[900], DType::Bool)));
    // Work that the settings hide must not count toward the limit on one dispatch.
    let long = inputs.of(&[1, 2, 20_000, 128], F16);
    let hidden = [("causal", Attention::new().causal()), ("windowed", Attention::new().window(300))];
    let hidden = hidden.map(|(name, settings)| (name.into(), vec![long.attention(&long, &long, &settings)]));
    let layers = [(1, 256), (1, 4096), (4, 256), (512, 1024)].map(layer);
    layers.into_iter().chain([("masked".into(), vec![masked])]).chain(hidden).collect()
}

fn loops(inputs: &Inputs) -> Programs {
    let (gpu, keys) = (&inputs.0, |steps| Key::new(&inputs.0, 0).split_n(steps));
    let twice = |x: Array| (x.clone(), x);
    let density = |x: &Array| -0.5 * x.square().sum(-1);
    let hmc = |x: Array, key: Key| {
        let [push, accept] = key.split();
        let (y, _) = fori_loop(0..10, (x.clone(), push.normal([16_384, 4])), |_, (y, p)| {
            let p = p + 0.1 * grad(y.clone(), |y| density(&y).sum(..));
            (y + 0.1 * &p, p)
        });
        twice(accept.uniform([16_384]).log().less(density(&y) - density(&x)).expand_dims(1).select(y, x))
    };
    let filter = |x: Array, key: Key| {
        let x = 0.9 * x + key.normal([1_000_000]);
        let points = gpu.arange(1_000_000) / 1_000_000;
        twice(x.take(&x.square().softmax(0).cumsum(0).searchsorted(&points, Side::Left).minimum(999_999), 0))
    };
    let (w, xs) = (inputs.of(&[256, 256], F32), inputs.of(&[100, 32, 256], F32));
    let rnn = |cell: &dyn Fn(&Array) -> Array| {
        scan(gpu.zeros([32, 256], F32), xs.clone(), |h, x| twice((cell(&h) + x).tanh())).1
    };
    let linear = Linear { weight: w.clone().into(), bias: None };
    let programs = [
        ("stacked scan", crate::scan_n(inputs.of(&[1_000_000], F32), 200, |c| twice((0.99 * c + 0.01).tanh())).1),
        ("hmc", scan(gpu.zeros([16_384, 4], F32), keys(500), hmc).1),
        ("particle filter", scan(gpu.zeros([1_000_000], F32), keys(20), filter).1),
        ("rnn", rnn(&|h| h.matmul(&w))),
        ("rnn of a linear layer", rnn(&|h| linear.forward(h))),
        ("gradient of an rnn", grad(w.clone(), |w| rnn(&|h| h.matmul(&w)).square().mean(..))),
    ];
    programs.map(|(name, array)| (name.to_owned(), vec![array])).into()
}

fn summary(plan: &Plan) -> String {
    // The line of a loop changes with this file.
    let without_line = |path: String| {
        String::from_iter(path.split(' ').filter(|word| !word.contains(file!())).flat_map(|word| [" ", word]))
    };
    let mut text =
        String::from_iter(plan.loops().iter().map(|path| format!("   {}\n", without_line(path.to_string()))));
    Step::visit(&plan.steps, &mut |step| {
        if let Step::Dispatch(dispatch) = step {
            let (workgroups, bindings) = (dispatch.workgroups[0], dispatch.bindings.len());
            writeln!(text, "    {}: {workgroups} workgroups, {bindings} bindings", dispatch.label).unwrap();
        }
    });
    text
}

#[test]
fn plans_are_those_that_were_recorded() {
    let inputs = Inputs(Device::new().unwrap());
    let programs = [operations, products, transformer, loops].map(|family| family(&inputs)).concat();
    for (adapter, target) in imagined::adapters() {
        let describe = |(name, arrays): &(String, Vec<Array>)| match inputs.0.plan_for(arrays, &target) {
            Ok(plan) => format!("{name}\n{}", summary(&plan)),
            Err(error) => format!("{name}\n    {error}\n"),
        };
        let (now, file) = (String::from_iter(programs.iter().map(describe)), format!("tests/plans/{adapter}.txt"));
        if std::env::var_os("LAZULI_UPDATE_PLANS").is_some() {
            std::fs::write(&file, &now).unwrap();
        }
        let recorded = std::fs::read_to_string(&file).unwrap();
        let change = now.lines().zip(recorded.lines()).zip(1..).find(|((now, recorded), _)| now != recorded);
        assert!(now == recorded, "{file} differs. The new line, the old one and their number: {change:?}");
    }
}
