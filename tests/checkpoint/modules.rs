//! Modules: their layers, their parameters, and loading them for ever.

use crate::common::*;
use crate::*;
use lazuli::nn::*;
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Array, Device, Error, RowMap, Weight, concatenate, module};

#[derive(Clone)]
struct Everything {
    embedding: Embedding,
    norms: Vec<RmsNorm>,
    layer_norm: LayerNorm,
    attention: SelfAttention,
    mlp: SwiGlu,
    experts: SwitchGlu,
    sparse: SparseFeedForward,
    head: Linear,
}
module!(Everything { embedding, norms, layer_norm, attention, mlp, experts, sparse, head as "lm_head" });

impl Everything {
    fn new(gpu: &Device, seed: u64) -> Self {
        let [a, b, c, d, e, f] = Key::new(gpu, seed).split();
        Self {
            embedding: Embedding::new(&a, 20, 64),
            norms: vec![RmsNorm::new(gpu, 64, 1e-5); 2],
            layer_norm: LayerNorm::new(gpu, 64, 1e-5),
            attention: SelfAttention {
                rope: Some(Rope::new(gpu, 16, 100.0, 1.0)),
                ..SelfAttention::new(&b, 64, 4, 2, 16)
            },
            mlp: SwiGlu::new(&c, 64, 32),
            experts: SwitchGlu::new(&d, 64, 32, 4),
            sparse: SparseFeedForward::new(&e, 64, 48, 32),
            head: Linear::new(&f, 64, 20).with_bias(),
        }
    }

    fn forward(&self, tokens: &Array) -> Array {
        let x = self.embedding.forward(tokens, DType::F32);
        let x = self.attention.forward(&self.norms[0].forward(&x)) + x;
        let x = self.mlp.forward(&self.norms[1].forward(&x)) + x;
        let (weights, chosen) = top_k_router(&x.slice(-1, ..4), 2, false);
        let x = (self.experts.forward(&x, &chosen) * weights.expand_dims(-1)).sum(-2) + self.sparse.forward(&x) + x;
        self.head.forward(&self.layer_norm.forward(&x))
    }
}

fn run(model: &Everything) -> Vec<f64> {
    values(&model.forward(&model.norms[0].weight.device().array(&[3, 19], [1, 2])))
}

#[test]
fn a_module_in_mixed_formats_is_saved_and_loaded_whole() {
    let (folder, mut model, mut other) =
        (tempfile::tempdir().unwrap(), Everything::new(gpu(), 1), Everything::new(gpu(), 2));
    let formats = [Format::Q4_0, Format::Mxfp4, Format::Q8_0, Format::Affine { bits: 3, group_size: 32 }];
    model.quantize(|name, _| formats.get(name.len() % 5).copied()).unwrap();
    model.save(&folder).unwrap();
    other.load(&checkpoint::load(gpu(), &folder).unwrap()).unwrap();
    let described = |model: &Everything| {
        Vec::from_iter(model.parameters().into_iter().map(|(name, weight)| (name, weight.format())))
    };
    assert_eq!((described(&other), run(&other)), (described(&model), run(&model)));
    assert!(
        ["lm_head.bias", "norms.1.weight", "sparse.down.weight"]
            .iter()
            .all(|name| model.parameters().contains_key(*name))
    );

    let dense = model.parameters().into_iter().map(|(name, weight)| (name, weight.to_dense().into()));
    other.update(dense.collect()).unwrap();
    assert_relative("dequantized", &run(&other), &run(&model), 1e-5);
}

#[test]
fn an_update_that_does_not_fit_lists_why_and_changes_nothing() {
    let mut model = Everything::new(gpu(), 1);
    let (before, mut wrong) = (run(&model), Everything::new(gpu(), 2).parameters());
    let bias = wrong.remove("lm_head.bias").unwrap();
    wrong.extend([("stray".into(), bias.clone()), ("norms.0.weight".into(), bias)]);
    let error = model.update(wrong).unwrap_err();
    let expected = "the weights do not fit the model. Missing: lm_head.bias. Extra: stray. Misshapen: norms.0.weight is [20], not [64].";
    assert!(matches!(error, Error::Mismatch { .. }) && error.to_string() == expected, "{error}");

    let error = model.quantize(|_, _| Some(Format::Affine { bits: 4, group_size: 64 })).unwrap_err().to_string();
    assert!(error.starts_with("mlp.down_proj.weight: affine4/64 needs rows"), "{error}");
    assert_eq!(run(&model), before);
}

#[test]
fn attention_gives_the_same_with_a_growing_cache() {
    let (layer, x) = (Everything::new(gpu(), 1).attention, Rng(1).array(gpu(), &[2, 9, 64]));
    let mut cache = layer.cache(2, 1, DType::F32);
    let pieces = [0..4, 4..5, 5..9].map(|part| {
        cache.reserve(part.end);
        layer.forward_cached(&x.slice(1, part.clone()), &mut cache, part.start)
    });
    assert_relative("cached", &values(&concatenate(&pieces, 1)), &values(&layer.forward(&x)), 1e-5);
    assert_eq!(cache.keys.shape(), [2, 2, 16, 16]);
}

#[test]
fn a_sparse_layer_is_the_dense_one_with_a_mask() {
    let (mut layer, x) = (Everything::new(gpu(), 1).sparse, Rng(1).array(gpu(), &[3, 64]));
    let hidden =
        layer.scores(&x).less(0).select(0, x.matmul(layer.gate.as_ref().unwrap().t()).relu() * x.matmul(layer.up.t()));
    assert_relative("all stored", &values(&layer.forward(&x)), &values(&hidden.matmul(&layer.down)), 1e-5);

    let hot = 47 - 3 * gpu().arange(16);
    for weight in [&mut layer.up, &mut layer.down].into_iter().chain(&mut layer.gate) {
        *weight = Weight::from(weight.rows(&hot, DType::F32));
    }
    layer.row_map = Some(RowMap::new(&hot, 48));
    assert_relative(
        "some stored",
        &values(&layer.forward(&x)),
        &values(&hidden.take(&hot, 1).matmul(&layer.down)),
        1e-5,
    );
}

/// Open files and threads, where the system lists them.
fn descriptors_and_threads() -> [usize; 2] {
    ["/dev/fd", "/proc/self/task"].map(|list| std::fs::read_dir(list).map_or(0, Iterator::count))
}

#[test]
fn building_quantizing_loading_running_and_dropping_leaves_nothing() {
    alone("ulimit -n 64", || {
        let (folder, gpu) = (tempfile::tempdir().unwrap(), fresh());
        let quantized = |seed| {
            let mut model = Everything::new(&gpu, seed);
            model.quantize(|_, _| Some(Format::Affine { bits: 4, group_size: 32 })).unwrap();
            model
        };
        let expected = run(&quantized(0));
        save(&folder, &Files::from_weights(quantized(0).parameters()).unwrap(), 9000);
        let cycle = |seed: u64| {
            let mut model = quantized(seed);
            model.load(&checkpoint::load(&gpu, &folder).unwrap()).unwrap();
            let dispatches = gpu.counters().dispatches;
            model.eval().unwrap();
            assert_eq!(gpu.counters().dispatches, dispatches, "an initialiser ran");
            assert_relative("reloaded", &run(&model), &expected, 1e-6);
            drop(model);
            gpu.trim().unwrap();
        };
        (1..10).for_each(cycle);
        gpu.reset_peak();
        let (memory, handles, heap) = (gpu.memory(), descriptors_and_threads(), heap::live());
        (10..510).for_each(cycle);
        gpu.reset_peak();
        assert_eq!((gpu.memory(), descriptors_and_threads()), (memory, handles));
        assert_eq!((memory.nodes, memory.live_bytes, memory.pooled_bytes), (0, 0, 0));
        // Hash tables may settle at their next size. A leak of one node in each cycle would be more.
        assert!(
            heap::live() < heap + 40_000 && memory.wgpu_bytes < 1 << 20,
            "{} bytes more heap, {memory:?}",
            heap::live() - heap
        );
    });
}
