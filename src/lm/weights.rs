//! One naming for the tensors of every source. It is mlx-lm's, with experts stacked as `switch_mlp`.

use super::config::check_quantization;
use super::{Config, gguf};
use crate::checkpoint::{Checkpoint, Files, Tensor};
use crate::quant::Format;
use crate::{DType, Error, Result, Source, Weight};
use indexmap::IndexMap;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// The weights of a model, by the names of its network's parameters.
pub type Weights = BTreeMap<String, Weight>;

/// The parts of a checkpoint that see, hear or guess ahead.
const NOT_FOR_TEXT: [&str; 8] = [
    "vision_tower",
    "vision_embedder",
    "visual",
    "embed_vision",
    "multi_modal_projector",
    "audio_tower",
    "embed_audio",
    "mtp",
];

/// Parts of names in checkpoints, and what the networks call them. They apply in this order.
const RENAMED: [(&str, &str); 8] = [
    (".model.language_model.", ".model."),
    (".language_model.", "."),
    (".transformer.", ".model."),
    (".wte.", ".embed_tokens."),
    (".block_sparse_moe.router.layer.", ".mlp.gate."),
    (".block_sparse_moe.", ".mlp."),
    (".experts.switch_glu.", ".switch_mlp."),
    (".mlp.experts.", ".mlp.switch_mlp."),
];

/// Whether the tensor `name` belongs to the part of a model that reads and writes text.
pub fn is_for_text(name: &str) -> bool {
    !name.split('.').any(|part| NOT_FOR_TEXT.contains(&part))
}

/// The name that a network gives a tensor or a module of transformers' or mlx-lm's.
pub fn in_network(name: &str) -> String {
    let dotted = RENAMED.iter().fold(format!(".{name}."), |name, (theirs, ours)| name.replace(theirs, ours));
    dotted.trim_matches('.').to_owned()
}

/// Gives each tensor and quantized module its new name, and drops those that get none.
pub fn rename(files: &mut Files, new_name: impl Fn(&str) -> Option<String>) {
    files.tensors = files.tensors.drain(..).filter_map(|(name, tensor)| Some((new_name(&name)?, tensor))).collect();
    if let Some(modules) = files.quantization.as_object_mut() {
        *modules = std::mem::take(modules).into_iter().filter_map(|(name, it)| Some((new_name(&name)?, it))).collect();
    }
}

/// Adds 1, in f32, to the dense weights whose names `choose` accepts.
pub fn add_one(weights: &mut Weights, choose: impl Fn(&str) -> bool) {
    for (_, weight) in weights.iter_mut().filter(|(name, _)| choose(name)) {
        *weight = (weight.to_dense().astype(DType::F32) + 1).into();
    }
}

impl Config {
    /// The weights of the model's text part, under mlx-lm's names. Experts are stacked, and a tied output layer that
    /// equals the embedding is left out. Nothing is uploaded.
    pub fn weights(&self, mut files: Files) -> Result<Weights> {
        check_quantization(self.json()).map_err(Error::Invalid)?;
        if self.is_gguf {
            rename(&mut files, |name| gguf::in_folder(self, name));
        }
        rename(&mut files, |name| is_for_text(name).then(|| name.to_owned()));
        let mut files = arrange(files)?;
        rename(&mut files, |name| Some(in_network(name)));
        if self.flag("tie_word_embeddings")? {
            tie(&mut files)?;
        }
        Checkpoint::new(self.device(), files, &self.path).weights()
    }
}

/// The format for one weight of a model that is quantized to `format`, if it is a matrix that can be.
///
/// Routers decide among near ties, so they get 8 bits.
pub fn format_for(name: &str, shape: &[usize], format: Format) -> Option<Format> {
    let name = in_network(name);
    let module = name.strip_suffix(".weight")?;
    let is_router =
        [".mlp.gate", ".router", ".router.proj", ".shared_expert_gate"].iter().any(|it| module.ends_with(it));
    let format = if is_router { Format::Affine { bits: 8, group_size: 64 } } else { format };
    let is_matrix = shape.len() == if name.contains(".switch_mlp.") { 3 } else { 2 };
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
        let name =
            name.replace(".input_linear.", ".experts.gate_up_proj.").replace(".output_linear.", ".experts.down_proj.");
        let Some((layer, rest)) = name.split_once(".experts.").filter(|(_, rest)| !rest.starts_with("switch_glu."))
        else {
            if !name.ends_with("rotary_emb.inv_freq") {
                put(name, None, tensor);
            }
            continue;
        };
        // Gemma 4 has its experts beside its MLP, not in it.
        let is_in_mlp = layer.ends_with(".mlp") || layer.ends_with(".block_sparse_moe");
        let stack = format!("{layer}.{}", if is_in_mlp { "switch_mlp" } else { "experts.switch_glu" });
        let (first, part) = rest.split_once('.').unwrap_or((rest, "weight"));
        if let Ok(number) = first.parse() {
            let roles = [("w1.", "gate_proj."), ("w2.", "down_proj."), ("w3.", "up_proj.")];
            let part = roles.iter().fold(part.to_owned(), |part, (theirs, ours)| part.replace(theirs, ours));
            put(format!("{stack}.{part}"), Some(number), tensor);
        } else if first == "gate_up_proj" {
            for (half, role) in tensor.halves()?.into_iter().zip(["gate", "up"]) {
                put(format!("{stack}.{role}_proj.{part}"), None, half);
            }
        } else {
            put(format!("{stack}.{first}.{part}"), None, tensor);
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
