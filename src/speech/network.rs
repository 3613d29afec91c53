//! Whisper's encoder and decoder.
//!
//! Their residual streams are f32, and what goes into products has the activations' dtype.

use super::config::{Config, FRAMES_PER_POSITION};
use crate::lm::pretrained::Stack;
use crate::nn::{Conv1d, Embedding, KvCache, LayerNorm, Linear, MultiHeadAttention, SelfAttention};
use crate::random::Key;
use crate::{Array, Attention, Conv, DType, Device, Weight, module};
use std::collections::BTreeMap;

const EPS: f32 = 1e-5;

/// The keys and values of a window of audio, for the cross-attention of each layer of the decoder.
pub type Encoded = Vec<(Array, Array)>;

#[derive(Clone)]
struct FeedForward {
    norm: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    activation: fn(&Array) -> Array,
}

impl FeedForward {
    fn new(key: &Key, norm: &LayerNorm, Stack { width, hidden, activation, .. }: Stack) -> Self {
        let (fc1, fc2) = (Linear::new(key, width, hidden).with_bias(), Linear::new(key, hidden, width).with_bias());
        Self { norm: norm.clone(), fc1, fc2, activation }
    }

    fn forward(&self, x: &Array, dtype: DType) -> Array {
        self.fc2.forward(&(self.activation)(&self.fc1.forward(&self.norm.forward(x).astype(dtype))))
    }
}

#[derive(Clone)]
struct EncoderLayer {
    self_attn_layer_norm: LayerNorm,
    self_attn: MultiHeadAttention,
    mlp: FeedForward,
}
module!(EncoderLayer {
    self_attn_layer_norm,
    self_attn,
    mlp.norm as "final_layer_norm",
    mlp.fc1 as "fc1",
    mlp.fc2 as "fc2",
});

#[derive(Clone)]
struct DecoderLayer {
    self_attn_layer_norm: LayerNorm,
    self_attn: SelfAttention,
    encoder_attn_layer_norm: LayerNorm,
    encoder_attn: MultiHeadAttention,
    mlp: FeedForward,
}
module!(DecoderLayer {
    self_attn_layer_norm,
    self_attn.q_proj as "self_attn.q_proj",
    self_attn.k_proj as "self_attn.k_proj",
    self_attn.v_proj as "self_attn.v_proj",
    self_attn.o_proj as "self_attn.out_proj",
    encoder_attn_layer_norm,
    encoder_attn,
    mlp.norm as "final_layer_norm",
    mlp.fc1 as "fc1",
    mlp.fc2 as "fc2",
});

#[derive(Clone)]
struct Encoder {
    conv1: Conv1d,
    conv2: Conv1d,
    positions: Array,
    layers: Vec<EncoderLayer>,
    layer_norm: LayerNorm,
}
module!(Encoder { conv1, conv2, positions as "embed_positions.weight", layers, layer_norm });

#[derive(Clone)]
struct Decoder {
    embed_tokens: Embedding,
    positions: Array,
    layers: Vec<DecoderLayer>,
    layer_norm: LayerNorm,
}
module!(Decoder { embed_tokens, positions as "embed_positions.weight", layers, layer_norm });

#[derive(Clone)]
pub struct Network {
    encoder: Encoder,
    decoder: Decoder,
    /// The output layer, unless that is the embedding.
    proj_out: Option<Linear>,
}
module!(Network { encoder, decoder, proj_out });

/// Gives the weights of PyTorch's convolutions the axes of lazuli's.
pub fn move_channels_last(weights: &mut BTreeMap<String, Weight>) {
    for weight in weights.values_mut().filter(|weight| weight.shape().len() == 3) {
        *weight = weight.to_dense().move_axis(1, -1).into();
    }
}

/// Every projection but that of the keys has a bias.
fn attention(key: &Key, stack: Stack) -> MultiHeadAttention {
    let mut layer = MultiHeadAttention::new(key, stack.width, stack.heads, stack.head_dim()).with_bias();
    layer.k_proj.bias = None;
    layer
}

fn causal_attention(key: &Key, stack: Stack) -> SelfAttention {
    let MultiHeadAttention { q_proj, k_proj, v_proj, out_proj: o_proj, head_dim } = attention(key, stack);
    let plain = SelfAttention::new(key, stack.width, stack.heads, stack.heads, head_dim);
    SelfAttention { q_proj, k_proj, v_proj, o_proj, ..plain }
}

impl Network {
    /// A network of the right shape, whose parameters are still to be loaded.
    pub fn new(device: &Device, config: &Config) -> Self {
        let &Config { encoder, decoder, bands, window, context, vocabulary, tied } = config;
        let (key, width) = (&Key::new(device, 0), encoder.width);
        let norm = LayerNorm::new(device, width, EPS);
        let encoder_layer = EncoderLayer {
            self_attn_layer_norm: norm.clone(),
            self_attn: attention(key, encoder),
            mlp: FeedForward::new(key, &norm, encoder),
        };
        let decoder_layer = DecoderLayer {
            self_attn_layer_norm: norm.clone(),
            self_attn: causal_attention(key, decoder),
            encoder_attn_layer_norm: norm.clone(),
            encoder_attn: attention(key, decoder),
            mlp: FeedForward::new(key, &norm, decoder),
        };
        Self {
            encoder: Encoder {
                conv1: Conv1d::new(key, bands, width, 3, Conv::new().padding(1)).with_bias(),
                conv2: Conv1d::new(key, width, width, 3, Conv::new().padding(1).stride(FRAMES_PER_POSITION))
                    .with_bias(),
                positions: device.zeros([window / FRAMES_PER_POSITION, width], DType::F32),
                layers: vec![encoder_layer; encoder.layers],
                layer_norm: norm.clone(),
            },
            decoder: Decoder {
                embed_tokens: Embedding::new(key, vocabulary, width),
                positions: device.zeros([context, width], DType::F32),
                layers: vec![decoder_layer; decoder.layers],
                layer_norm: norm,
            },
            proj_out: (!tied).then(|| Linear::new(key, width, vocabulary)),
        }
    }

    /// Empty caches for the decoder's own tokens, with room for all of them.
    pub fn caches(&self, dtype: DType) -> Vec<KvCache> {
        let Decoder { layers, positions, .. } = &self.decoder;
        layers.iter().map(|layer| layer.self_attn.cache(1, positions.dim(0), dtype)).collect()
    }

    /// Encodes a window of the spectrogram, `[frames, bands]`.
    pub fn encode(&self, window: &Array, dtype: DType) -> Encoded {
        let Encoder { conv1, conv2, positions, layers, layer_norm } = &self.encoder;
        let convolved = conv2.forward(&conv1.forward(&window.expand_dims(0).astype(dtype)).gelu()).gelu();
        let mut x = convolved.astype(DType::F32) + positions;
        for layer in layers {
            x += layer.self_attn.forward(&layer.self_attn_layer_norm.forward(&x).astype(dtype), &Attention::new());
            x += layer.mlp.forward(&x, dtype);
        }
        let states = layer_norm.forward(&x).astype(dtype);
        self.decoder.layers.iter().map(|layer| layer.encoder_attn.keys_and_values(&states)).collect()
    }

    /// Adds `tokens` to the `caches`, which hold `position` tokens, and gives the f32 logits after the last.
    pub fn decode(&self, tokens: &Array, position: &Array, caches: &mut [KvCache], audio: &Encoded) -> Array {
        let Decoder { embed_tokens, positions, layers, layer_norm } = &self.decoder;
        let (dtype, places) = (caches[0].keys.dtype(), tokens.device().arange(tokens.size()) + position);
        let mut x = (embed_tokens.forward(tokens, DType::F32) + positions.take(&places, 0)).expand_dims(0);
        for ((layer, cache), audio) in layers.iter().zip(caches).zip(audio) {
            x += layer.self_attn.forward_cached(&layer.self_attn_layer_norm.forward(&x).astype(dtype), cache, position);
            let queries = layer.encoder_attn_layer_norm.forward(&x).astype(dtype);
            x += layer.encoder_attn.attend(&queries, audio, &Attention::new());
            x += layer.mlp.forward(&x, dtype);
        }
        let last = layer_norm.forward(&x.squeeze(0).at(0, -1));
        self.proj_out.as_ref().map_or_else(|| embed_tokens.logits(&last), |head| head.forward(&last))
    }
}
