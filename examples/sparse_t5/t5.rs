//! The original T5, whose feed-forward blocks are `down(relu(up(x)))`. The caller says how those are computed.

use anyhow::{Context, Result, ensure};
use lazuli::checkpoint::{self, read_json};
use lazuli::nn::{Embedding, Linear, Module, MultiHeadAttention, RmsNorm};
use lazuli::random::Key;
use lazuli::{Array, Attention, DType, Device, Weight};
use std::path::Path;

/// Padding, which is also the decoder's first token, and the end of a text.
const START: u32 = 0;
const END: u32 = 1;

#[derive(serde::Deserialize)]
struct Config {
    model_type: String,
    vocab_size: usize,
    d_model: usize,
    d_kv: usize,
    d_ff: usize,
    num_heads: usize,
    num_layers: usize,
    num_decoder_layers: Option<usize>,
    layer_norm_epsilon: f32,
    relative_attention_num_buckets: usize,
    relative_attention_max_distance: Option<usize>,
    feed_forward_proj: Option<String>,
}

#[derive(Clone)]
struct AttentionBlock {
    norm: RmsNorm,
    layer: MultiHeadAttention,
}
lazuli::module!(AttentionBlock {
    norm as "layer_norm", layer.q_proj as "q", layer.k_proj as "k", layer.v_proj as "v", layer.out_proj as "o",
});

#[derive(Clone)]
pub struct FeedForward {
    norm: RmsNorm,
    /// `[neurons, width]`.
    pub up: Linear,
    /// Also `[neurons, width]`, so that a neuron that is skipped is a row that is not read.
    pub down: Weight,
}
lazuli::module!(FeedForward { norm as "layer_norm", up as "wi", down as "wo.weight" });

/// Computes a feed-forward block for a normalized input. The decoder's blocks are numbered after the encoder's.
pub type Compute<'a> = &'a mut dyn FnMut(usize, &FeedForward, &Array) -> Array;

#[derive(Clone)]
struct Layer {
    attention: AttentionBlock,
    cross_attention: Option<AttentionBlock>,
    feed_forward: FeedForward,
}
lazuli::module!(Layer { attention, cross_attention, feed_forward });

#[derive(Clone)]
struct Stack {
    block: Vec<Layer>,
    final_layer_norm: RmsNorm,
    /// What each head adds to the score of a key at each range of distances, as `[buckets, heads]`.
    position_bias: Array,
}
lazuli::module!(Stack { block, final_layer_norm, position_bias });

#[derive(Clone)]
pub struct T5 {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    max_distance: usize,
}
lazuli::module!(T5 { shared, encoder, decoder });

/// The name here of a tensor of transformers'.
fn rename(name: &str) -> String {
    let feed_forward = if name.starts_with("encoder") { "layer.1" } else { "layer.2" };
    let replacements = [
        ("block.0.layer.0.SelfAttention.relative_attention_bias.weight", "position_bias"),
        (&format!(".{feed_forward}."), ".feed_forward."),
        (".layer.0.", ".attention."),
        (".layer.1.", ".cross_attention."),
        ("SelfAttention.", ""),
        ("EncDecAttention.", ""),
        ("DenseReluDense.", ""),
    ];
    replacements.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
}

impl T5 {
    pub fn load(gpu: &Device, folder: &Path) -> Result<Self> {
        let config: Config = read_json(&folder.join("config.json")).context("this example needs a T5 model")?;
        let is_relu = config.feed_forward_proj.as_deref().is_none_or(|kind| kind == "relu");
        ensure!(config.model_type == "t5" && is_relu, "this example needs a T5 with ReLU, such as t5-small");
        let (key, width) = (&Key::new(gpu, 0), config.d_model);
        let norm = RmsNorm::new(gpu, width, config.layer_norm_epsilon);
        let layer = MultiHeadAttention::new(key, width, config.num_heads, config.d_kv);
        let (attention, up) = (AttentionBlock { norm: norm.clone(), layer }, Linear::new(key, width, config.d_ff));
        let feed_forward = FeedForward { norm: norm.clone(), down: up.weight.clone(), up };
        let stack = |layers, cross_attention| Stack {
            block: vec![
                Layer { attention: attention.clone(), cross_attention, feed_forward: feed_forward.clone() };
                layers
            ],
            final_layer_norm: norm.clone(),
            position_bias: gpu.zeros([config.relative_attention_num_buckets, config.num_heads], DType::F32),
        };
        let mut model = Self {
            shared: Embedding::new(key, config.vocab_size, width),
            encoder: stack(config.num_layers, None),
            decoder: stack(config.num_decoder_layers.unwrap_or(config.num_layers), Some(attention.clone())),
            max_distance: config.relative_attention_max_distance.unwrap_or(128),
        };
        let weights = checkpoint::load(gpu, folder)?.weights()?.into_iter();
        // Older checkpoints have a position bias for cross-attention, which nothing uses.
        let used = weights.filter(|(name, _)| !name.contains("EncDecAttention.relative_attention_bias"));
        let arranged =
            used.map(|(name, weight)| (rename(&name), if name.ends_with(".wo.weight") { weight.t() } else { weight }));
        model.update(arranged.collect())?;
        model.eval()?;
        Ok(model)
    }

    /// The feed-forward blocks of the encoder, and those of the decoder.
    pub fn feed_forwards(&self) -> [Vec<&FeedForward>; 2] {
        [&self.encoder, &self.decoder].map(|stack| stack.block.iter().map(|layer| &layer.feed_forward).collect())
    }

    /// What is added to the scores of `len` tokens for each other, as `[heads, len, len]`.
    ///
    /// Short distances have a bucket each, and longer ones share buckets that grow exponentially.
    fn position_bias(&self, stack: &Stack, len: usize, is_causal: bool) -> Array {
        let buckets = stack.position_bias.dim(0) / if is_causal { 1 } else { 2 };
        let exact = buckets / 2;
        let bucket = |query: usize, key: usize| {
            let distance = query.abs_diff(key);
            let share = (distance as f32 / exact as f32).ln() / (self.max_distance as f32 / exact as f32).ln();
            let shared = (exact + (share * (buckets - exact) as f32) as usize).min(buckets - 1);
            (if distance < exact { distance } else { shared }) + if key > query && !is_causal { buckets } else { 0 }
        };
        let table = Vec::from_iter((0..len * len).map(|place| bucket(place / len, place % len) as u32));
        stack.position_bias.take(&stack.position_bias.device().from_vec(table, [len, len]), 0).move_axis(-1, 0)
    }

    fn embed(&self, tokens: &[u32]) -> Array {
        self.shared.forward(&self.encoder.position_bias.device().array(tokens, [1, tokens.len()]), DType::F32)
    }

    fn encode(&self, prompt: &[u32], compute: Compute) -> Array {
        let settings = Attention::new().scale(1.0).mask(&self.position_bias(&self.encoder, prompt.len(), false));
        let mut x = self.embed(prompt);
        for (number, Layer { attention, feed_forward, .. }) in self.encoder.block.iter().enumerate() {
            x += attention.layer.forward(&attention.norm.forward(&x), &settings);
            x += compute(number, feed_forward, &feed_forward.norm.forward(&x));
        }
        self.encoder.final_layer_norm.forward(&x)
    }

    /// The likeliest answer to `prompt`, of up to `limit` tokens, and the logits of its last step.
    pub fn generate(&self, prompt: &[u32], limit: usize, compute: Compute) -> Result<(Vec<u32>, Array)> {
        let (source, layers) = (self.encode(prompt, compute), &self.decoder.block);
        let (gpu, bias) = (source.device(), self.position_bias(&self.decoder, limit, true));
        let cross = layers.iter().flat_map(|layer| &layer.cross_attention);
        let cross = Vec::from_iter(cross.map(|block| (block, block.layer.keys_and_values(&source))));
        let like = &cross[0].1.0;
        let empty = gpu.zeros([1, like.dim(1), limit, like.dim(3)], DType::F32);
        let (mut caches, mut tokens) = (vec![(empty.clone(), empty); layers.len()], Vec::new());
        loop {
            let (position, mut x) = (tokens.len(), self.embed(&[*tokens.last().unwrap_or(&START)]));
            let settings = Attention::new().scale(1.0).length(position + 1).mask(&bias.slice(1, position..=position));
            for (number, Layer { attention, feed_forward, .. }) in layers.iter().enumerate() {
                let (normal, cache, (block, source)) =
                    (attention.norm.forward(&x), &mut caches[number], &cross[number]);
                let (key, value) = attention.layer.keys_and_values(&normal);
                cache.0.update(2, position, &key);
                cache.1.update(2, position, &value);
                x += attention.layer.attend(&normal, cache, &settings);
                x += block.layer.attend(&block.norm.forward(&x), source, &Attention::new().scale(1.0));
                x += compute(self.encoder.block.len() + number, feed_forward, &feed_forward.norm.forward(&x));
            }
            let last = self.decoder.final_layer_norm.forward(&x).flatten();
            let logits = self.shared.logits(&(&last / (last.size() as f32).sqrt()));
            let token = logits.argmax(..).item::<i32>()? as u32;
            tokens.extend((token != END).then_some(token));
            if token == END || tokens.len() == limit {
                return Ok((tokens, logits));
            }
        }
    }
}
