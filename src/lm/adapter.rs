//! LoRA adapters in the folders of PEFT and mlx-lm.

use super::layers::head_dim;
use super::load::about;
use super::weights::{in_network, is_for_text};
use super::{Config, Model, Network};
use crate::checkpoint::{self, Files, SaveOptions, read_json};
use crate::nn::{Lora, Parameters};
use crate::{Array, Error, INFER, Result};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::path::Path;

const CONFIG: &str = "adapter_config.json";
const PEFT_FILE: &str = "adapter_model.safetensors";
const MLX_FILE: &str = "adapters.safetensors";
const PEFT_PREFIX: &str = "base_model.model.";

/// Whether `pattern` is the last parts of `name`. PEFT takes it as a regular expression, so a dot stands for any
/// character. `check_supported` refuses all other special characters.
fn is_end_of(pattern: &str, name: &str) -> bool {
    let Some((start, end)) = name.len().checked_sub(pattern.len()).and_then(|at| name.split_at_checked(at)) else {
        return false;
    };
    (start.is_empty() || start.ends_with('.')) && pattern.bytes().zip(end.bytes()).all(|(a, b)| a == b || a == b'.')
}

/// What multiplies the change of the module `name`, whose adapter has this `rank`.
fn scale(settings: &Config, name: &str, rank: usize) -> Result<f32> {
    if let Some(own) = settings["lora_parameters"].as_object() {
        return settings.with(&own.clone().into()).number("scale");
    }
    let patterns = settings["alpha_pattern"].as_object().into_iter().flatten();
    let mut own = patterns.filter(|(end, _)| is_end_of(end, name));
    let alpha = own.next().map_or(&settings["lora_alpha"], |(_, alpha)| alpha);
    let alpha = settings.with(&json!({ "lora_alpha": alpha })).number("lora_alpha")?;
    Ok(alpha / if settings.flag("use_rslora")? { (rank as f32).sqrt() } else { rank as f32 })
}

fn check_supported(settings: &Config) -> Result<()> {
    settings.require("peft_type", &[json!("LORA")])?;
    settings.require("fine_tune_type", &[json!("lora")])?;
    for key in ["use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens"] {
        settings.require(key, &[json!(false)])?;
    }
    if settings["target_parameters"].as_array().is_some_and(|targets| !targets.is_empty()) {
        return Err(Error::Invalid("adapters on experts, which `target_parameters` names, are not supported".into()));
    }
    // The other ways to start an adapter change the model's own weights too.
    let harmless = [json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")];
    settings.require("init_lora_weights", &harmless)?;
    let mut patterns = settings["alpha_pattern"].as_object().into_iter().flat_map(Map::keys);
    match patterns.find(|pattern| pattern.contains(|c: char| !c.is_alphanumeric() && !"._".contains(c))) {
        Some(pattern) => Err(Error::Invalid(format!("the alpha_pattern {pattern:?} is not a plain name"))),
        None => Ok(()),
    }
}

/// The adapters in `file`, by the names of their modules.
fn read(config: &Config, settings: &Config, file: &Path) -> Result<BTreeMap<String, Lora>> {
    let mut weights = checkpoint::load(config.device(), file)?.weights()?;
    weights.retain(|name, _| is_for_text(name));
    let mut adapters = BTreeMap::new();
    for name in Vec::from_iter(weights.keys().cloned()) {
        // mlx-lm stores both matrices transposed.
        let (module, second, is_transposed) = match (name.strip_suffix(".lora_A.weight"), name.strip_suffix(".lora_a"))
        {
            (Some(module), _) => (module, ".lora_B.weight", false),
            (_, Some(module)) => (module, ".lora_b", true),
            _ => continue,
        };
        let [lora_a, lora_b] = [name.clone(), format!("{module}{second}")].map(|name| {
            let matrix = weights.remove(&name).map(|weight| weight.to_dense());
            let matrix = matrix.filter(|matrix| matrix.ndim() == 2 && matrix.size() > 0 && matrix.dtype().is_float());
            let matrix = matrix.ok_or_else(|| Error::Invalid(format!("`{name}` is missing, or is not one matrix")))?;
            Result::<Array>::Ok(if is_transposed { matrix.t() } else { matrix })
        });
        let (lora_a, lora_b, module) = (lora_a?, lora_b?, module.strip_prefix(PEFT_PREFIX).unwrap_or(module));
        adapters.insert(in_network(module), Lora { scale: scale(settings, module, lora_a.dim(0))?, lora_a, lora_b });
    }
    match weights.into_keys().next() {
        Some(name) => Err(Error::Invalid(format!(
            "`{name}` is not one of the two matrices of a linear layer's adapter. What PEFT saves for `bias`, \
             `modules_to_save` or `save_embedding_layers` is not supported"
        ))),
        None if adapters.is_empty() => Err(Error::Invalid("it adapts no layer of the language model".into())),
        None => Ok(adapters),
    }
}

/// Puts the rows of an adapter's second matrix into the order of a GGUF file's, or back from that.
fn reorder(config: &Config, name: &str, rows: &Array, is_back: bool) -> Result<Array> {
    if config.is_gguf && name.contains(".linear_attn.") {
        return Err(Error::Invalid(format!("an adapter for `{name}` cannot be used with a GGUF file")));
    } else if !(config.flag("gguf.rope_pairs")? && (name.ends_with(".q_proj") || name.ends_with(".k_proj"))) {
        return Ok(rows.clone());
    }
    let half = head_dim(config)? / 2;
    let split = if is_back { [half, 2] } else { [2, half] };
    Ok(rows.reshape([INFER, split[0], split[1], rows.dim(1)]).swap_axes(1, 2).reshape(rows.shape()))
}

/// Gives `network` the adapter in `folder`.
pub fn load(network: &mut Box<dyn Network>, config: &Config, folder: &Path) -> Result<()> {
    let settings = config.of(read_json::<Map<String, Value>>(&folder.join(CONFIG))?.into());
    check_supported(&settings).map_err(about(&folder.join(CONFIG)))?;
    let file = folder.join(if settings["lora_parameters"].is_null() { PEFT_FILE } else { MLX_FILE });
    let (mut adapters, mut outcome) = (read(config, &settings, &file).map_err(about(&file))?, Ok(()));
    network.visit_adaptable("", &mut |name, layer| {
        let Some(lora) = adapters.remove(name) else { return };
        let (shape, Lora { lora_a, lora_b, .. }) = (layer.base.weight.shape(), &lora);
        if shape != [lora_b.dim(0), lora_a.dim(1)] || lora_a.dim(0) != lora_b.dim(1) {
            outcome =
                Err(Error::Invalid(format!("{lora_b:?} times {lora_a:?} does not fit `{name}`, which is {shape:?}")));
            return;
        }
        match reorder(config, name, lora_b, false) {
            Ok(lora_b) => layer.lora = Some(Lora { lora_b, ..lora }),
            Err(error) => outcome = Err(error),
        }
    });
    if let Some(name) = adapters.into_keys().next() {
        let reason = if name == "lm_head" { ", because its output layer is tied to its embedding" } else { "" };
        outcome = Err(Error::Invalid(format!("the model has no layer `{name}` that can take an adapter{reason}")));
    }
    outcome.map_err(about(&file))
}

impl Model {
    /// Saves its adapters in `folder` as PEFT does, for [`LoadOptions::adapter`](super::LoadOptions::adapter).
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, mut adapters) = (folder.as_ref(), Vec::new());
        self.network().visit_adaptable("", &mut |name, layer| {
            adapters.extend(layer.lora.clone().map(|it| (name.to_owned(), it)))
        });
        let (mut files, mut ranks, mut alphas) = (Files::default(), Map::new(), Map::new());
        for (name, Lora { lora_a, lora_b, scale }) in &adapters {
            let (lora_b, name) =
                (reorder(self.config(), name, lora_b, true)?, name.replace("model.h.", "transformer.h."));
            for (part, matrix) in [("A", lora_a), ("B", &lora_b)] {
                files.insert(&format!("{PEFT_PREFIX}{name}.lora_{part}.weight"), None, vec![matrix.into()])?;
            }
            ranks.insert(name.clone(), lora_a.dim(0).into());
            alphas.insert(name, (scale * lora_a.dim(0) as f32).into());
        }
        let (Some(rank), Some(alpha)) = (ranks.values().next().cloned(), alphas.values().next().cloned()) else {
            return Err(Error::Invalid("the model has no adapter to save".into()));
        };
        let modules = Vec::from_iter(ranks.keys().cloned());
        ranks.retain(|_, own| *own != rank);
        alphas.retain(|_, own| *own != alpha);
        let settings = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": modules, "r": rank, "lora_alpha": alpha,
            "rank_pattern": ranks, "alpha_pattern": alphas,
        });
        let beside = BTreeMap::from([(CONFIG.into(), format!("{settings:#}\n").into_bytes())]);
        checkpoint::save_file(folder.join(PEFT_FILE), &files, &SaveOptions { files: beside, ..SaveOptions::default() })
    }
}
