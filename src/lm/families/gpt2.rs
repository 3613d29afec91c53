//! GPT-2: learned positions, layer norms, and a bias everywhere.

use super::Family;
use crate::checkpoint::Files;
use crate::lm::layers::{Activation, Heads, activation, linear, output_layer};
use crate::lm::weights::rename;
use crate::lm::{Config, Context, Network, Weights};
use crate::nn::{Embedding, LayerNorm, LoraLinear};
use crate::{Array, DType, Result, module};
use serde_json::json;

pub const GPT2: Family = Family {
    defaults: || {
        json!({
            "vocab_size": 50_257, "max_position_embeddings": 1024, "hidden_size": 768, "num_hidden_layers": 12,
            "num_attention_heads": 12, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
            "scale_attn_weights": true, "tie_word_embeddings": true, "eos_token_id": 50_256,
        })
    },
    aliases: &[
        ("n_positions", "max_position_embeddings"),
        ("n_embd", "hidden_size"),
        ("n_layer", "num_hidden_layers"),
        ("n_head", "num_attention_heads"),
        ("n_inner", "intermediate_size"),
    ],
    weights,
    ..Family::new("gpt2", build)
};

#[derive(Clone)]
struct Block {
    ln_1: LayerNorm,
    qkv_proj: LoraLinear,
    heads: Heads,
    o_proj: LoraLinear,
    ln_2: LayerNorm,
    up_proj: LoraLinear,
    activation: Activation,
    down_proj: LoraLinear,
}
module!(Block {
    ln_1, qkv_proj as "attn.c_attn", o_proj as "attn.c_proj", ln_2, up_proj as "mlp.c_fc", down_proj as "mlp.c_proj",
});

impl Block {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let fused = self.qkv_proj.forward(&self.ln_1.forward(x).astype(context.dtype()));
        let x = x + self.o_proj.forward(&self.heads.attend_fused(&fused, context));
        let hidden = (self.activation)(&self.up_proj.forward(&self.ln_2.forward(&x).astype(context.dtype())));
        x + self.down_proj.forward(&hidden.astype(context.dtype()))
    }
}

#[derive(Clone)]
struct Gpt2 {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    lm_head: Option<LoraLinear>,
}
module!(Gpt2 {
    tokens as "model.embed_tokens", positions as "model.wpe", blocks as "model.h", norm as "model.ln_f", lm_head,
});

impl Network for Gpt2 {
    fn hidden(&self, tokens: &Array, context: &mut Context) -> Array {
        let positions = context.positions().expand_dims(1) + tokens.device().arange(tokens.dim(1)).astype(DType::U32);
        let first = self.tokens.forward(tokens, DType::F32) + self.positions.forward(&positions, DType::F32);
        self.norm.forward(&self.blocks.iter().fold(first, |x, block| {
            context.record(&x);
            block.forward(&x, context)
        }))
    }

    fn logits(&self, hidden: &Array) -> Array {
        output_layer(hidden, &self.tokens, self.lm_head.as_ref())
    }
}

fn build(config: &Config) -> Result<Box<dyn Network>> {
    config.require("add_cross_attention", &[json!(false)])?;
    let (width, vocabulary) = (config.width()?, config.size("vocab_size")?);
    let hidden = config.optional_size("intermediate_size")?.unwrap_or(4 * width);
    let norm = LayerNorm::new(config.device(), width, config.number("layer_norm_epsilon")?);
    let block = |layer: usize| {
        let mut heads = Heads::new(config, None)?;
        if !config.flag("scale_attn_weights")? {
            heads.scale = 1.0;
        }
        if config.flag("scale_attn_by_inverse_layer_idx")? {
            heads.scale /= (layer + 1) as f32;
        }
        Ok(Block {
            ln_1: norm.clone(),
            qkv_proj: linear(config, width, (heads.count + 2 * heads.kv_count) * heads.dim, true),
            o_proj: linear(config, heads.count * heads.dim, width, true),
            heads,
            ln_2: norm.clone(),
            up_proj: linear(config, width, hidden, true),
            activation: activation(config, "activation_function")?,
            down_proj: linear(config, hidden, width, true),
        })
    };
    Ok(Box::new(Gpt2 {
        tokens: Embedding::new(&config.key(), vocabulary, width),
        positions: Embedding::new(&config.key(), config.size("max_position_embeddings")?, width),
        blocks: (0..config.layers()?).map(block).collect::<Result<_>>()?,
        lm_head: (!config.flag("tie_word_embeddings")?).then(|| linear(config, width, vocabulary, false)),
        norm,
    }))
}

/// transformers stores the matrices of a block transposed, and once stored its causal masks too. mlx-lm, whose names
/// start with `model.`, and GGUF do neither.
fn weights(config: &Config, mut files: Files) -> Result<Weights> {
    let is_transposed = !config.is_gguf && !files.tensors.keys().any(|name| name.starts_with("model."));
    rename(&mut files, |name| {
        let is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
        let is_bare = ["h.", "wte", "wpe", "ln_f"].iter().any(|start| name.starts_with(start));
        (!is_mask).then(|| if is_bare { format!("model.{name}") } else { name.to_owned() })
    });
    let mut weights = config.weights(files)?;
    for (_, matrix) in weights.iter_mut().filter(|(name, weight)| name.contains(".c_") && weight.shape().len() == 2) {
        if is_transposed {
            *matrix = matrix.to_dense().t().into();
        }
    }
    Ok(weights)
}
