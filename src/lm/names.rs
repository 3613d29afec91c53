//! One naming for the tensors of every source. It is mlx-lm's, with experts stacked as `switch_mlp`.

use crate::checkpoint::{Files, Tensor};
use crate::quant::Format;
use crate::{Error, Result, Source};
use indexmap::IndexMap;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// GGUF's names for modules, outside and inside a layer.
const GGUF: [(&str, &str); 18] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
];

/// The name that the network gives a weight of mlx-lm's or GGUF's.
pub fn in_network(name: &str) -> String {
    let (layer, rest) = match name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
        Some((number, rest)) => (format!("model.layers.{number}."), rest),
        None => (String::new(), name),
    };
    let renamed = rest
        .rsplit_once('.')
        .and_then(|(module, part)| Some(format!("{layer}{}.{part}", GGUF.iter().find(|pair| pair.0 == module)?.1)));
    renamed
        .unwrap_or_else(|| name.replace("block_sparse_moe.router.layer", "mlp.gate").replace("block_sparse_moe", "mlp"))
}

/// The format for one weight of a model that is quantized to `format`, if it is a matrix that can be.
///
/// Routers decide among near ties, so they get 8 bits.
pub fn format_for(name: &str, shape: &[usize], format: Format) -> Option<Format> {
    let name = in_network(name);
    let format = if name.ends_with(".mlp.gate.weight") { Format::Affine { bits: 8, group_size: 64 } } else { format };
    let is_matrix = name.ends_with(".weight") && shape.len() == if name.contains(".switch_mlp.") { 3 } else { 2 };
    (is_matrix && format.check(shape[shape.len() - 1]).is_ok()).then_some(format)
}

/// Leaves one copy of the embedding in a model whose config ties the output layer to it, and says whether it could.
///
/// As in transformers, a stored output layer that differs from the embedding is used after all.
pub fn tie(files: &mut Files) -> Result<bool> {
    const HEAD: &str = "lm_head";
    const EMBEDDING: &str = "model.embed_tokens";
    let [head, embedding] = [HEAD, EMBEDDING].map(|module| {
        let parts = files
            .tensors
            .iter()
            .filter_map(|(name, tensor)| Some((name.strip_prefix(module)?.to_owned(), tensor.clone())));
        BTreeMap::from_iter(parts.filter(|part| part.0.starts_with('.')))
    });
    if embedding.is_empty() {
        files.tensors.extend(head.iter().map(|(part, tensor)| (format!("{EMBEDDING}{part}"), tensor.clone())));
        if let Some(settings) = files.quantization.get(HEAD).cloned() {
            files.quantization[EMBEDDING] = settings;
        }
    } else if !head.is_empty() {
        for (part, tensor) in &head {
            if head.len() != embedding.len()
                || !embedding.get(part).map_or(Ok(false), |other| are_equal(tensor, other))?
            {
                return Ok(false);
            }
        }
    }
    files.tensors.retain(|name, _| name.strip_prefix(HEAD).is_none_or(|part| !head.contains_key(part)));
    Ok(true)
}

fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    const PIECE_BYTES: u64 = 1 << 20;
    if (a.dtype(), a.shape()) != (b.dtype(), b.shape()) {
        return Ok(false);
    }
    let piece = |tensor: &Tensor, number: u64| {
        let mut bytes = vec![0; PIECE_BYTES.min(tensor.bytes() - number * PIECE_BYTES) as usize];
        tensor.read(number * PIECE_BYTES, &mut bytes).map(|()| bytes)
    };
    let outcomes =
        (0..a.bytes().div_ceil(PIECE_BYTES)).into_par_iter().map(|number| Ok(piece(a, number)? == piece(b, number)?));
    outcomes.find_any(|outcome| *outcome != Ok(true)).unwrap_or(Ok(true))
}

/// Stacks and splits experts as mlx-lm does, and drops the tensors that it does not use. Nothing is read.
pub fn arrange(files: Files) -> Result<Files> {
    // The experts of each stack, by number. Other tensors are alone, with none.
    let mut groups: IndexMap<String, Vec<(Option<usize>, Tensor)>> = IndexMap::new();
    for (name, tensor) in files.tensors {
        let mut put = |name: String, number, tensor| groups.entry(name).or_default().push((number, tensor));
        let expert = name.split_once(".experts.").and_then(|(layer, rest)| Some((layer, rest.split_once('.')?)));
        let fused = name.split_once(".input_linear.").or_else(|| name.split_once(".experts.gate_up_proj"));
        if name.ends_with("rotary_emb.inv_freq") {
            continue;
        } else if let Some((layer, (Ok(number), rest))) =
            expert.map(|(layer, (number, rest))| (layer, (number.parse(), rest)))
        {
            put(format!("{layer}.switch_mlp.{rest}"), Some(number), tensor);
        } else if let Some((layer, part)) = fused {
            let part = if part.is_empty() { "weight" } else { part };
            for (half, role) in tensor.halves()?.into_iter().zip(["gate", "up"]) {
                put(format!("{layer}.switch_mlp.{role}_proj.{part}"), None, half);
            }
        } else {
            let name = name.replace(".output_linear.", ".switch_mlp.down_proj.");
            put(
                name.strip_suffix(".experts.down_proj")
                    .map_or(name.clone(), |layer| format!("{layer}.switch_mlp.down_proj.weight")),
                None,
                tensor,
            );
        }
    }
    let tensors = groups.into_iter().map(|(name, mut group)| {
        group.sort_by_key(|expert| expert.0);
        let (numbers, mut tensors): (Vec<_>, Vec<_>) = group.into_iter().unzip();
        if numbers == [None] {
            Ok((name, tensors.remove(0)))
        } else if numbers.into_iter().eq((0..tensors.len()).map(Some)) {
            Ok((name, Tensor::stack(&tensors)?))
        } else {
            Err(Error::Invalid(format!("an expert of `{name}` is missing or given twice")))
        }
    });
    Ok(Files { tensors: tensors.collect::<Result<_>>()?, ..files })
}
