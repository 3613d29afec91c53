//! Quantizing, casting and resharding a model's folder, without a GPU.

use super::config::check_quantization;
use super::layers::rope_settings;
use super::{gguf, weights};
use crate::checkpoint::{self, Files, SaveOptions, Tensor, TensorType, companion, read_json, read_text};
use crate::quant::Format;
use crate::{DType, Error, Result};
use serde_json::{Map, Value};
use std::collections::BTreeMap;
use std::path::Path;

/// Files that go with the weights, if the model has them.
const COMPANIONS: [&str; 9] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
];

/// What [`convert`] does. By default it only shards. Fill in the rest with `..ConvertOptions::default()`.
#[derive(Default)]
pub struct ConvertOptions<'a> {
    /// Quantizes each matrix whose width allows it, as mlx-lm does. It is an affine format or mxfp4.
    pub format: Option<Format>,
    /// Turns quantized weights back into floats.
    pub dequantize: bool,
    /// Converts all floats, before any quantizing. The scales of GGML's formats stay f16.
    pub dtype: Option<DType>,
    /// The size of shards, and progress.
    pub save: SaveOptions<'a>,
}

/// Writes the safetensors model at `from` to the new folder `to`, with its config and tokenizer files.
///
/// Tensors stream through in pieces, and those that are not floats are copied as they are. A conversion that would
/// damage values is an error, as is any but resharding of a model that another library has quantized.
pub fn convert(from: impl AsRef<Path>, to: impl AsRef<Path>, options: ConvertOptions) -> Result<()> {
    let (from, to, ConvertOptions { format, dequantize, dtype, mut save }) = (from.as_ref(), to.as_ref(), options);
    let exists = || Error::file(to, "it exists already: name a new folder");
    if to.symlink_metadata().is_ok() && !has_only_a_save(to) {
        return Err(exists());
    }
    format.map_or(Ok(()), |format| format.check(0))?;
    let (mut source, folder) = (checkpoint::open(from)?, super::folder(from));
    if gguf::architecture(&source).is_some() {
        return Err(Error::file(from, "GGUF cannot be converted. It can be run as it is"));
    }
    let mut config: Option<Map<String, Value>> =
        companion(folder, "config.json")?.map(|file| read_json(&file)).transpose()?;
    if format.is_some() || dequantize || dtype.is_some() {
        check_convertible(&source, &config.clone().into())
            .map_err(|cause| Error::file(from, format!("{cause}, so it can only be resharded")))?;
    }
    if format.is_some() {
        if let Some(name) = source.tensors.keys().find(|name| is_transposed(name)) {
            let advice = "so it cannot be quantized here. It can be quantized as it is loaded";
            return Err(Error::file(from, format!("`{name}` is stored transposed, {advice}")));
        }
        if let Some(Value::Bool(is_tied @ true)) =
            config.as_mut().and_then(|config| config.get_mut("tie_word_embeddings"))
        {
            *is_tied = weights::tie(&mut source)?;
        }
        source = weights::arrange(source)?;
        source.metadata.insert("format".into(), "mlx".into());
    }

    let mut converted = Files { metadata: source.metadata.clone(), ..Files::default() };
    for name in source.weight_names() {
        let (mut stored, mut tensors) = source.weight(name)?;
        let wanted = format.and_then(|format| weights::format_for(name, &unpacked_shape(stored, &tensors), format));
        if let Some(old) = stored.filter(|&old| dequantize || wanted.is_some_and(|new| new != old)) {
            let float = dtype.or(tensors[1].float_dtype()).unwrap_or(DType::BF16);
            (stored, tensors) = (None, vec![Tensor::dequantize(old, &tensors, float)?]);
        }
        check_size(name, stored, &tensors, wanted, dtype)?;
        // Only affine formats can have their scales in any dtype.
        let dtype = dtype.filter(|_| matches!(stored, None | Some(Format::Affine { .. })));
        for tensor in &mut tensors {
            if let Some(dtype) = dtype.filter(|_| tensor.float_dtype().is_some()) {
                *tensor = tensor.astype(dtype)?;
            }
        }
        if let Some(new) = wanted.filter(|_| tensors[0].float_dtype().is_some()) {
            (stored, tensors) = (Some(new), tensors[0].quantize(new)?);
        }
        converted.insert(name, stored, tensors)?;
    }
    converted.quantization = with_defaults(&converted.quantization);

    for name in COMPANIONS {
        if let Some(path) = companion(folder, name)? {
            save.files.insert(name.into(), std::fs::read(&path).map_err(|error| Error::file(&path, error))?);
        }
    }
    if let Some(path) = companion(folder, "additional_chat_templates/default.jinja")? {
        save.files.insert("chat_template.jinja".into(), read_text(&path)?.into());
    }
    save.files.extend(config.map(|config| {
        ("config.json".into(), format!("{:#}\n", updated(config, &converted.quantization, dtype)).into_bytes())
    }));
    // By the first step, any other conversion to the same folder has finished or has been cleared away.
    let (report, is_first_step) = (save.progress, std::cell::Cell::new(true));
    let progress =
        &|done, total| if is_first_step.take() && !has_only_a_save(to) { Err(exists()) } else { report(done, total) };
    checkpoint::save(to, &converted, &SaveOptions { progress, ..save })
}

/// Whether `name` shows the layout in which transformers stores GPT-2 or gpt-oss.
fn is_transposed(name: &str) -> bool {
    name.ends_with(".attn.c_attn.weight") && !name.starts_with("model.") || name.ends_with(".gate_up_proj_bias")
}

/// Whether `folder` has the hidden files of a save that is running or was killed, and nothing else.
fn has_only_a_save(folder: &Path) -> bool {
    let names = Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name()));
    let is_hidden = |name: &str| name.starts_with('.') && name.contains(".lazuli-");
    !names.is_empty() && names.iter().all(|name| name.to_str().is_some_and(is_hidden))
}

/// Refuses a model whose values would change their meaning, or stay as they are while the config says otherwise.
fn check_convertible(files: &Files, config: &Value) -> Result<(), String> {
    check_quantization(config)?;
    let is_foreign_float =
        |tensor: &Tensor| matches!(tensor.dtype(), TensorType::Other(name) if name.starts_with('F') && name != "F64");
    match files.tensors.iter().find(|(_, tensor)| is_foreign_float(tensor)) {
        Some((name, tensor)) => Err(format!("`{name}` is {}, which lazuli cannot convert", tensor.dtype())),
        None => Ok(()),
    }
}

/// Refuses a weight whose values are all so small that its `new_format` or `new_dtype` would lose them.
fn check_size(
    name: &str,
    format: Option<Format>,
    tensors: &[Tensor],
    new_format: Option<Format>,
    new_dtype: Option<DType>,
) -> Result<()> {
    /// Steps of f16 are 6e-8, and a scale of an affine format is at least 1e-7.
    const LEAST: f32 = 1e-6;
    let Some(floats) = tensors[usize::from(format.is_some())].float_dtype() else { return Ok(()) };
    let is_narrowed = new_dtype == Some(DType::F16) && floats != DType::F16;
    let (least, target) = match format.or(new_format) {
        // The scale is the part that must fit.
        Some(Format::Affine { bits, .. }) if is_narrowed => (LEAST * (1 << bits) as f32, "scales in f16"),
        Some(Format::Affine { .. }) if format.is_none() => (LEAST, "an affine format"),
        // A bias is added to larger numbers, so nothing is lost with it.
        _ if is_narrowed && format.is_none() && !name.ends_with("bias") => (LEAST, "f16"),
        _ => return Ok(()),
    };
    let values = format.map_or(Ok(tensors[0].clone()), |format| Tensor::dequantize(format, tensors, DType::F32))?;
    if !values.reaches(least)? && values.reaches(f32::MIN_POSITIVE)? {
        return Err(Error::Invalid(format!("the values of `{name}` are all below {least:e}, too small for {target}")));
    }
    Ok(())
}

fn unpacked_shape(format: Option<Format>, tensors: &[Tensor]) -> Vec<usize> {
    let mut shape = tensors[usize::from(format.is_some())].shape().to_vec();
    shape.last_mut().into_iter().for_each(|width| *width = width.saturating_mul(format.map_or(1, Format::group_size)));
    shape
}

/// MLX's form of the modules' settings: the commonest for all, and an entry only for each that differs.
fn with_defaults(modules: &Value) -> Value {
    let modules = Vec::from_iter(modules.as_object().into_iter().flatten());
    let mut counts: BTreeMap<String, (usize, &Value)> = BTreeMap::new();
    modules.iter().for_each(|(_, settings)| counts.entry(settings.to_string()).or_insert((0, settings)).0 += 1);
    let Some((_, usual)) = counts.into_values().max_by_key(|counted| counted.0) else { return Value::Null };
    let mut all = usual.clone();
    modules.into_iter().filter(|module| module.1 != usual).for_each(|(name, settings)| all[name] = settings.clone());
    all
}

/// `config` for the new weights, with each renamed key in both spellings: mlx-lm reads the old, transformers the new.
fn updated(mut config: Map<String, Value>, quantization: &Value, dtype: Option<DType>) -> Value {
    if config.remove("quantization").is_some() {
        config.remove("quantization_config");
    }
    config.retain(|key, _| key != "_name_or_path");
    let mut json = Value::from(config);
    let mut both = |old: &str, new: &str, given: Value| {
        let known = [&given, &json[new], &json[old]].into_iter().find(|value| !value.is_null()).cloned();
        if let Some(value) = known {
            (json[old], json[new]) = (value.clone(), value);
        }
    };
    both(
        "quantization",
        if quantization.is_null() { "quantization" } else { "quantization_config" },
        quantization.clone(),
    );
    both("num_experts", "num_local_experts", Value::Null);
    let float = |dtype| {
        [(DType::F16, "float16"), (DType::BF16, "bfloat16")]
            .iter()
            .find(|pair| pair.0 == dtype)
            .map_or("float32", |pair| pair.1)
    };
    both("torch_dtype", "dtype", dtype.map(float).into());

    let mut rope = rope_settings(&json).as_object().cloned().unwrap_or_default();
    // Settings for each kind of layer stay as they are, and so does a scaling that is for one kind alone.
    let is_by_kind = rope.values().any(Value::is_object) || json["model_type"] == "gemma3_text";
    let base = rope.remove("rope_theta").or_else(|| json.get("rope_theta").cloned());
    if let Some(base) = base.filter(|_| !is_by_kind) {
        let kind = rope.get("rope_type").or(rope.get("type")).cloned().unwrap_or("default".into());
        if kind != "default" {
            json["rope_scaling"] = rope.clone().into();
        }
        rope.extend([("rope_type".into(), kind), ("rope_theta".into(), base.clone())]);
        (json["rope_theta"], json["rope_parameters"]) = (base, rope.into());
    }
    json.sort_all_objects();
    json
}
