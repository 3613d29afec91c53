//! BERT's encoder, and XLM-RoBERTa's, which differs only in how it numbers positions.

use crate::lm::pretrained::Stack;
use crate::lm::settings::{Parsed, number, require, size};
use crate::nn::{Embedding, LayerNorm, Linear, MultiHeadAttention};
use crate::random::Key;
use crate::{Array, Attention, DType, Device, module};
use serde_json::{Value, json};

/// The `model_type` of each architecture.
pub const ARCHITECTURES: [&str; 2] = ["bert", "xlm-roberta"];

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub stack: Stack,
    pub vocabulary: usize,
    positions: usize,
    token_types: usize,
    eps: f32,
    /// XLM-RoBERTa's padding token. It has the position of its own id, and the other tokens count on from there.
    padding: Option<usize>,
}

impl Config {
    pub fn parse(json: &Value) -> Parsed<Self> {
        if !ARCHITECTURES.iter().any(|name| json["model_type"] == *name) {
            let (found, known) = (&json["model_type"], ARCHITECTURES.join(", "));
            return Err(format!("the architecture {found} is not supported for embeddings. These are: {known}"));
        }
        require("position_embedding_type", &json["position_embedding_type"], &[json!("absolute")])?;
        require("setting is_decoder =", &json["is_decoder"], &[json!(false)])?;
        require("setting add_cross_attention =", &json["add_cross_attention"], &[json!(false)])?;
        let positions = size(json, &["max_position_embeddings"], Some(512))?;
        let padding = || {
            let id = json.get("pad_token_id").unwrap_or(&json!(1)).clone();
            let usable = id.as_u64().filter(|&id| id < positions as u64 - 1);
            usable.map(|id| id as usize).ok_or(format!("its pad_token_id is {id}, which leaves no positions"))
        };
        let keys = ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "hidden_act"];
        Ok(Self {
            stack: Stack::parse(json, keys)?,
            vocabulary: size(json, &["vocab_size"], None)?,
            positions,
            token_types: size(json, &["type_vocab_size"], Some(2))?,
            eps: number(json, "layer_norm_eps", Some(1e-12))? as f32,
            padding: (json["model_type"] != "bert").then(padding).transpose()?,
        })
    }

    /// The most tokens that have a position.
    pub fn context(&self) -> usize {
        self.positions - self.padding.map_or(0, |id| id + 1)
    }
}

/// The encoder's name for a tensor of a checkpoint. Task heads and stored index buffers have none.
pub fn rename(name: &str) -> Option<String> {
    let name = name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name);
    let is_used = (name.starts_with("embeddings.") || name.starts_with("encoder.")) && !name.ends_with("_ids");
    is_used.then(|| name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"))
}

#[derive(Clone)]
struct Layer {
    attention: MultiHeadAttention,
    attention_norm: LayerNorm,
    intermediate: Linear,
    output: Linear,
    output_norm: LayerNorm,
}
module!(Layer {
    attention.q_proj as "attention.self.query",
    attention.k_proj as "attention.self.key",
    attention.v_proj as "attention.self.value",
    attention.out_proj as "attention.output.dense",
    attention_norm as "attention.output.LayerNorm",
    intermediate as "intermediate.dense",
    output as "output.dense",
    output_norm as "output.LayerNorm",
});

#[derive(Clone)]
pub struct Bert {
    words: Embedding,
    positions: Array,
    token_types: Array,
    norm: LayerNorm,
    layers: Vec<Layer>,
    config: Config,
}
module!(Bert {
    words as "embeddings.word_embeddings",
    positions as "embeddings.position_embeddings.weight",
    token_types as "embeddings.token_type_embeddings.weight",
    norm as "embeddings.LayerNorm",
    layers as "encoder.layer",
});

impl Bert {
    /// An encoder of the right shape, whose parameters are still to be loaded.
    pub fn new(device: &Device, config: Config) -> Self {
        let Stack { layers, width, heads, hidden, .. } = config.stack;
        let (key, norm) = (&Key::new(device, 0), LayerNorm::new(device, width, config.eps));
        let layer = Layer {
            attention: MultiHeadAttention::new(key, width, heads, config.stack.head_dim()).with_bias(),
            attention_norm: norm.clone(),
            intermediate: Linear::new(key, width, hidden).with_bias(),
            output: Linear::new(key, hidden, width).with_bias(),
            output_norm: norm.clone(),
        };
        Self {
            words: Embedding::new(key, config.vocabulary, width),
            positions: device.zeros([config.positions, width], DType::F32),
            token_types: device.zeros([config.token_types, width], DType::F32),
            norm,
            layers: vec![layer; layers],
            config,
        }
    }

    /// The last hidden states of `[texts, tokens]`, of which each row has as many as `lengths` says, and then padding.
    ///
    /// The residual stream is f32, and what goes into products has `dtype`.
    pub fn forward(&self, tokens: &Array, lengths: &Array, dtype: DType) -> Array {
        let positions = match self.config.padding {
            None => self.positions.slice(0, ..tokens.dim(1)),
            Some(padding) => {
                let counts = tokens.not_equal(padding).astype(DType::I32);
                self.positions.take(&(counts.cumsum(1) * &counts + padding), 0)
            }
        };
        let embedded = self.words.forward(tokens, DType::F32) + self.token_types.at(0, 0) + positions;
        let is_token = tokens.device().arange(tokens.dim(1)).less(lengths.reshape([tokens.dim(0), 1, 1, 1]));
        let settings = Attention::new().mask(&is_token);
        self.layers.iter().fold(self.norm.forward(&embedded), |x, layer| {
            let x = layer.attention_norm.forward(&(layer.attention.forward(&x.astype(dtype), &settings) + &x));
            let hidden = (self.config.stack.activation)(&layer.intermediate.forward(&x.astype(dtype)));
            layer.output_norm.forward(&(layer.output.forward(&hidden) + x))
        })
    }
}
