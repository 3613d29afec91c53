//! The Llama architecture.

use super::config::Config;
use crate::checkpoint::Checkpoint;
use crate::quant::Format;
use crate::{Array, Attention, DType, Device, Error, INFER, Result, Rope, Weight};

struct Layer {
    norms: [Array; 2],
    /// Queries, keys, values and output.
    attention: [Weight; 4],
    /// Gate, up and down.
    mlp: [Weight; 3],
}

pub struct Llama {
    config: Config,
    embedding: Weight,
    layers: Vec<Layer>,
    norm: Array,
    head: Weight,
    rope: Rope,
    /// The dtype of the cache and of what goes into products. The residual stream is always f32.
    pub dtype: DType,
}

impl Llama {
    pub fn load(
        device: &Device,
        file: &Checkpoint,
        config: &Config,
        format: Option<Format>,
        dtype: Option<DType>,
    ) -> Result<Self> {
        let check = |name: &str, shape: &[usize], expected: &[usize]| {
            let fault =
                || Error::Invalid(format!("`{name}` has the shape {shape:?}, and config.json says {expected:?}"));
            if shape == expected { Ok(()) } else { Err(fault()) }
        };
        let norm = |name: &str| {
            let weight = file.array(&format!("{name}.weight"))?;
            check(name, weight.shape(), &[config.width]).map(|()| weight)
        };
        let matrix = |name: &str, rows: usize, width: usize| {
            let weight = file.weight(name)?;
            check(name, &weight.shape(), &[rows, width])?;
            format
                .filter(|format| width.is_multiple_of(format.group_size()))
                .map_or(Ok(weight.clone()), |format| weight.quantize(format))
        };
        let &Config { width, hidden, heads, kv_heads, head_dim, vocabulary, .. } = config;
        let layer = |number: usize| {
            let name = |part: &str| format!("model.layers.{number}.{part}");
            Ok(Layer {
                norms: [norm(&name("input_layernorm"))?, norm(&name("post_attention_layernorm"))?],
                attention: [
                    matrix(&name("self_attn.q_proj"), heads * head_dim, width)?,
                    matrix(&name("self_attn.k_proj"), kv_heads * head_dim, width)?,
                    matrix(&name("self_attn.v_proj"), kv_heads * head_dim, width)?,
                    matrix(&name("self_attn.o_proj"), width, heads * head_dim)?,
                ],
                mlp: [
                    matrix(&name("mlp.gate_proj"), hidden, width)?,
                    matrix(&name("mlp.up_proj"), hidden, width)?,
                    matrix(&name("mlp.down_proj"), width, hidden)?,
                ],
            })
        };
        let (embedding, norm) = (matrix("model.embed_tokens", vocabulary, width)?, norm("model.norm")?);
        Ok(Self {
            head: if config.tied { embedding.clone() } else { matrix("lm_head", vocabulary, width)? },
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            rope: Rope::new(device, head_dim, config.rope_base, 1.0),
            dtype: dtype.unwrap_or(if norm.dtype().is_float() { norm.dtype() } else { DType::F32 }),
            config: config.clone(),
            embedding,
            norm,
        })
    }

    pub fn arrays(&self) -> Vec<&Array> {
        let layers = self.layers.iter().flat_map(|layer| layer.attention.iter().chain(&layer.mlp));
        let weights = layers.chain([&self.embedding, &self.head]).flat_map(Weight::arrays);
        weights.chain(self.layers.iter().flat_map(|layer| &layer.norms)).chain([&self.norm]).collect()
    }

    fn normed(&self, x: &Array, weight: &Array) -> Array {
        x.rms_norm(Some(weight), self.config.eps).astype(self.dtype)
    }

    /// The last hidden state of each of `tokens`, of which the first is number `position` of the sequence.
    pub fn hidden(&self, tokens: &Array, position: &Array, cache: &mut [[Array; 2]]) -> Array {
        let count = tokens.size();
        let attention = Attention::new().causal().length(position + count);
        let mut x = self.embedding.rows(tokens, DType::F32);
        for (Layer { norms, attention: [q, k, v, o], mlp: [gate, up, down] }, [keys, values]) in
            self.layers.iter().zip(cache)
        {
            let h = self.normed(&x, &norms[0]);
            let heads =
                |weight: &Weight| h.matmul(weight.t()).reshape([1, count, INFER, self.config.head_dim]).swap_axes(1, 2);
            keys.update(2, position, &heads(k).rope(&self.rope, position));
            values.update(2, position, &heads(v));
            let attended = heads(q).rope(&self.rope, position).attention(keys, values, &attention);
            x += attended.swap_axes(1, 2).reshape([count, INFER]).matmul(o.t());

            let h = self.normed(&x, &norms[1]);
            x += (h.matmul(gate.t()).silu() * h.matmul(up.t())).matmul(down.t());
        }
        x
    }

    pub fn logits(&self, hidden: &Array) -> Array {
        hidden.rms_norm(Some(&self.norm), self.config.eps).matmul(self.head.t())
    }
}
