//! Causal attention with grouped heads.

use super::{Rotation, head_dim, linear, rms_norm};
use crate::lm::settings::MAX_SIZE;
use crate::lm::{Config, Context, Keys, Layer};
use crate::nn::{LoraLinear, RmsNorm};
use crate::{Array, Attention, Error, INFER, Result, module};

/// All of an attention layer that lies between its projections.
#[derive(Clone, Debug)]
pub struct Heads {
    /// The heads of the queries.
    pub count: usize,
    /// The heads of the keys and values.
    pub kv_count: usize,
    /// The features of one head.
    pub dim: usize,
    /// Applied to each head of the queries, before the rotation.
    pub q_norm: Option<RmsNorm>,
    /// Applied to each head of the keys, before the rotation.
    pub k_norm: Option<RmsNorm>,
    /// Rotates queries and keys by their position.
    pub rotation: Option<Rotation>,
    /// How many tokens a query sees, its own among them.
    pub window: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    /// `[heads]`: see [`Attention::sinks`].
    pub sinks: Option<Array>,
}
module!(Heads { q_norm, k_norm, sinks });

impl Heads {
    /// The config's heads, without norms or a window.
    pub fn new(config: &Config, rotation: Option<&Rotation>) -> Result<Self> {
        let (count, dim) = (config.size("num_attention_heads")?, head_dim(config)?);
        let kv_count = config.optional_size("num_key_value_heads")?.unwrap_or(count);
        if !count.is_multiple_of(kv_count) || !(1..=1024).contains(&dim) || count * dim > MAX_SIZE {
            let cause = format!("{count} heads of size {dim} with {kv_count} key heads are not supported");
            return Err(Error::Invalid(cause));
        }
        let scale = config.optional_number("gguf.attention_scale")?.unwrap_or((dim as f32).sqrt().recip());
        let rotation = rotation.cloned();
        Ok(Self { count, kv_count, dim, q_norm: None, k_norm: None, rotation, window: None, scale, sinks: None })
    }

    /// Adds a norm for the queries and one for the keys.
    pub fn with_norms(self, config: &Config) -> Result<Self> {
        let norm = Some(rms_norm(config, self.dim)?);
        Ok(Self { q_norm: norm.clone(), k_norm: norm, ..self })
    }

    /// Splits `[batch, tokens, heads * dim]` into `[batch, tokens, heads, dim]`.
    #[track_caller]
    pub fn split(&self, x: &Array) -> Array {
        x.reshape([x.dim(0), x.dim(1), INFER, self.dim])
    }

    #[track_caller]
    fn placed(&self, x: &Array, norm: &Option<RmsNorm>, context: &mut Context) -> Array {
        let heads = self.split(x);
        let heads = norm.as_ref().map_or(heads.clone(), |norm| norm.forward(&heads)).swap_axes(1, 2);
        self.rotation.as_ref().map_or(heads.clone(), |rotation| rotation.forward(&heads, context))
    }

    /// Adds projected `keys` and `values`, `[batch, tokens, kv_heads * dim]`, to those of the tokens before.
    #[track_caller]
    pub fn remember(&self, keys: &Array, values: &Array, context: &mut Context) -> Keys {
        let keys = self.placed(keys, &self.k_norm, context);
        context.remember(&keys, &self.split(values).swap_axes(1, 2), self.window)
    }

    /// What projected `queries`, `[batch, tokens, heads * dim]`, find among `keys`, in the same shape.
    #[track_caller]
    pub fn attend(&self, queries: &Array, keys: &Keys, context: &mut Context) -> Array {
        let settings = |settings: Attention| self.sinks.iter().fold(settings.scale(self.scale), Attention::sinks);
        let placed = self.placed(queries, &self.q_norm, context).astype(context.dtype());
        keys.attend(&placed, settings).swap_axes(1, 2).reshape([queries.dim(0), queries.dim(1), INFER])
    }

    /// [`Heads::remember`] and [`Heads::attend`], for one projection that gives queries, keys and values side by side.
    #[track_caller]
    pub fn attend_fused(&self, fused: &Array, context: &mut Context) -> Array {
        let parts = fused.split_at([self.count * self.dim, (self.count + self.kv_count) * self.dim], -1);
        let keys = self.remember(&parts[1], &parts[2], context);
        self.attend(&parts[0], &keys, context)
    }
}

/// Attention with a projection each for queries, keys, values and the result.
#[derive(Clone, Debug)]
pub struct GroupedAttention {
    /// From the width to `heads * dim`.
    pub q_proj: LoraLinear,
    /// From the width to `kv_heads * dim`.
    pub k_proj: LoraLinear,
    /// From the width to `kv_heads * dim`.
    pub v_proj: LoraLinear,
    /// From `heads * dim` back to the width.
    pub o_proj: LoraLinear,
    /// What lies between.
    pub heads: Heads,
}
module!(GroupedAttention { q_proj, k_proj, v_proj, o_proj, heads as "" });

impl GroupedAttention {
    /// A layer around `heads`, whose projections have a bias if the config has `attention_bias`.
    pub fn new(config: &Config, heads: Heads) -> Result<Self> {
        let (width, has_bias) = (config.width()?, config.flag("attention_bias")?);
        let [q_proj, k_proj, v_proj] = [heads.count, heads.kv_count, heads.kv_count]
            .map(|count| linear(config, width, count * heads.dim, has_bias));
        Ok(Self { q_proj, k_proj, v_proj, o_proj: linear(config, heads.count * heads.dim, width, has_bias), heads })
    }
}

impl Layer for GroupedAttention {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let [queries, keys, values] = [&self.q_proj, &self.k_proj, &self.v_proj].map(|layer| layer.forward(x));
        let keys = self.heads.remember(&keys, &values, context);
        self.o_proj.forward(&self.heads.attend(&queries, &keys, context))
    }
}
