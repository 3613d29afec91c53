//! A stack of blocks between an embedding and an output layer.

use super::{linear, rms_norm};
use crate::lm::{Config, Context, Layer, Network};
use crate::nn::{Embedding, LoraLinear, RmsNorm};
use crate::{Array, DType, Result, module};

/// Attention and then a feed-forward layer, each after a norm, and each added to the residual stream.
///
/// That stream is f32, and what goes into the two layers has the context's dtype.
#[derive(Clone)]
pub struct Block {
    /// Before the attention.
    pub input_layernorm: RmsNorm,
    /// What mixes the tokens.
    pub self_attn: Box<dyn Layer>,
    /// Before the feed-forward layer.
    pub post_attention_layernorm: RmsNorm,
    /// What works on each token alone.
    pub mlp: Box<dyn Layer>,
    /// Multiplies what the two add to the stream.
    pub residual_gain: f32,
}
module!(Block { input_layernorm, self_attn, post_attention_layernorm, mlp });

impl Block {
    /// A block of these two layers.
    pub fn new(config: &Config, self_attn: impl Layer + 'static, mlp: Box<dyn Layer>) -> Result<Self> {
        let norm = rms_norm(config, config.width()?)?;
        Ok(Self {
            input_layernorm: norm.clone(),
            self_attn: Box::new(self_attn),
            post_attention_layernorm: norm,
            mlp,
            residual_gain: 1.0,
        })
    }
}

impl Layer for Block {
    fn forward(&self, x: &Array, context: &mut Context) -> Array {
        let halves = [(&self.input_layernorm, &self.self_attn), (&self.post_attention_layernorm, &self.mlp)];
        halves.into_iter().fold(x.clone(), |x, (norm, layer)| {
            let change = layer.forward(&norm.forward(&x).astype(context.dtype()), context);
            // Each workgroup of the next matvec repeats this work, and would not know that a gain is 1.
            let change = change.astype(DType::F32);
            x + if self.residual_gain == 1.0 { change } else { change * self.residual_gain }
        })
    }
}

/// The network of most families, which differ only in their layers.
#[derive(Clone)]
pub struct Decoder {
    /// The vector of each token.
    pub embed_tokens: Embedding,
    /// Each maps the f32 residual stream to the next.
    pub layers: Vec<Box<dyn Layer>>,
    /// After the last layer.
    pub norm: RmsNorm,
    /// Without it, the embedding is the output layer too.
    pub lm_head: Option<LoraLinear>,
    /// Multiplies the embeddings.
    pub embedding_gain: f32,
    /// Multiplies the logits.
    pub logit_gain: f32,
    /// Keeps the logits within this, by a `tanh`.
    pub logit_cap: Option<f32>,
}
module!(Decoder { embed_tokens as "model.embed_tokens", layers as "model.layers", norm as "model.norm", lm_head });

impl Decoder {
    /// A network with the layers that `layer` makes, given their numbers.
    pub fn new<L: Layer + 'static>(config: &Config, mut layer: impl FnMut(usize) -> Result<L>) -> Result<Self> {
        let layers = (0..config.layers()?).map(|number| Ok(Box::new(layer(number)?) as Box<dyn Layer>));
        Ok(Self { layers: layers.collect::<Result<_>>()?, ..Self::without_layers(config)? })
    }

    /// The two ends alone, for a network that runs its layers in a way of its own.
    pub fn without_layers(config: &Config) -> Result<Self> {
        let (width, vocabulary) = (config.width()?, config.size("vocab_size")?);
        Ok(Self {
            embed_tokens: Embedding::new(&config.key(), vocabulary, width),
            layers: Vec::new(),
            norm: rms_norm(config, width)?,
            lm_head: (!config.flag("tie_word_embeddings")?).then(|| linear(config, width, vocabulary, false)),
            embedding_gain: 1.0,
            logit_gain: 1.0,
            logit_cap: None,
        })
    }

    /// The residual stream before the first layer.
    #[track_caller]
    pub fn embed(&self, tokens: &Array) -> Array {
        self.embed_tokens.forward(tokens, DType::F32) * self.embedding_gain
    }
}

impl Network for Decoder {
    fn hidden(&self, tokens: &Array, context: &mut Context) -> Array {
        let last = self.layers.iter().fold(self.embed(tokens), |x, layer| {
            context.record(&x);
            layer.forward(&x, context)
        });
        self.norm.forward(&last)
    }

    fn logits(&self, hidden: &Array) -> Array {
        let logits = output_layer(hidden, &self.embed_tokens, self.lm_head.as_ref()) * self.logit_gain;
        self.logit_cap.map_or(logits.clone(), |cap| (logits / cap).tanh() * cap)
    }
}

/// The logits of the `head`, or without one of the `tied` embedding. They are f32, because half types are too coarse to
/// tell likely tokens apart.
#[track_caller]
pub fn output_layer(hidden: &Array, tied: &Embedding, head: Option<&LoraLinear>) -> Array {
    match head {
        Some(head) if head.lora.is_some() || head.base.bias.is_some() => head.forward(&hidden.astype(DType::F32)),
        _ => hidden.matmul_to_f32(head.map_or(&tied.weight, |head| &head.base.weight).t()),
    }
}
