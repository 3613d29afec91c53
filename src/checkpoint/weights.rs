//! Which tensors make up each weight, in MLX's layout.
//!
//! A quantized module `P` has its codes in `P.weight`, and its other arrays in `P.scales` and `P.biases`.

use super::{Files, Tensor, TensorType};
use crate::quant::Format;
use crate::{DType, Error, Result, Weight};
use serde_json::{Value, json};
use std::collections::HashSet;

/// The names of a quantized module's arrays after its codes. Only Q4_K and Q5_K have a third.
const PARTS: [&str; 3] = ["scales", "biases", "units"];

fn module_of(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

impl Files {
    /// Weights to [`save`](super::save). Quantized ones stay packed, in MLX's layout.
    pub fn from_weights(weights: impl IntoIterator<Item = (String, Weight)>) -> Result<Self> {
        let mut files = Self::default();
        for (name, weight) in weights {
            let tensors = weight.arrays().into_iter().map(Tensor::from).collect();
            if matches!(&weight, Weight::Quantized(packed) if packed.is_transposed()) {
                return Err(Error::Invalid(format!(
                    "`{name}` is quantized and transposed: save it as it was quantized"
                )));
            }
            files.insert(&name, weight.format(), tensors)?;
        }
        Ok(files)
    }

    /// Adds one dense tensor, or the tensors of a weight in `format`. It is an error if a name is taken.
    pub fn insert(&mut self, name: &str, format: Option<Format>, tensors: Vec<Tensor>) -> Result<()> {
        let names: Vec<String> = [name.to_owned()]
            .into_iter()
            .chain(PARTS.map(|part| format!("{}.{part}", module_of(name))))
            .take(tensors.len())
            .collect();
        if let Some(taken) = names.iter().find(|name| self.tensors.contains_key(*name)) {
            return Err(Error::Invalid(format!("two tensors are named `{taken}`")));
        }
        self.tensors.extend(names.into_iter().zip(tensors));
        if let Some(format) = format {
            let mode = match format {
                Format::Affine { .. } => "affine".into(),
                Format::Fp8 { .. } => "fp8".into(),
                _ => format.to_string(),
            };
            self.quantization[module_of(name)] =
                json!({ "group_size": format.group_size(), "bits": format.bits(), "mode": mode });
        }
        Ok(())
    }

    /// The names of the weights: those of the tensors, without the scales and biases of quantized ones.
    pub fn weight_names(&self) -> impl Iterator<Item = &str> {
        let parts: HashSet<_> = self.tensors.keys().flat_map(|name| self.parts_of(name)).map(|part| part.0).collect();
        self.tensors.keys().filter(move |name| !parts.contains(name)).map(String::as_str)
    }

    /// The tensors that go with `name`, if it is the codes of a quantized weight.
    fn parts_of(&self, name: &str) -> impl Iterator<Item = (&String, &Tensor)> {
        let is_codes = self.tensors.get(name).is_some_and(|codes| *codes.dtype() == TensorType::Dense(DType::U32));
        let parts = if is_codes { &PARTS[..] } else { &[] };
        parts.iter().map_while(move |part| self.tensors.get_key_value(&format!("{}.{part}", module_of(name))))
    }

    /// The tensors of the weight `name`, and their format if they are the arrays of a quantized one.
    pub fn weight(&self, name: &str) -> Result<(Option<Format>, Vec<Tensor>)> {
        let first = self.tensors.get(name).ok_or_else(|| Error::Invalid(format!("there is no tensor `{name}`")))?;
        let parts = self.parts_of(name).map(|part| part.1);
        let tensors: Vec<Tensor> = [first].into_iter().chain(parts).cloned().collect();
        Ok(((tensors.len() > 1).then(|| self.format_of(module_of(name))).transpose()?, tensors))
    }

    /// A module's own entry, if it has one, replaces the settings for all.
    fn format_of(&self, module: &str) -> Result<Format> {
        let fault = |cause: String| Error::Invalid(format!("`{module}` is quantized, but {cause}"));
        let settings = Some(&self.quantization[module]).filter(|own| own.is_object()).unwrap_or(&self.quantization);
        let number = |key: &str| {
            settings[key]
                .as_u64()
                .map(|n| n as usize)
                .ok_or_else(|| fault(format!("config.json has no quantization.{key}")))
        };
        match settings.get("mode").and_then(Value::as_str).unwrap_or("affine") {
            "affine" => Ok(Format::Affine { bits: number("bits")?, group_size: number("group_size")? }),
            "fp8" => Ok(Format::Fp8 { group_size: number("group_size")? }),
            mode => Format::GGML
                .iter()
                .copied()
                .find(|format| format.to_string() == mode)
                .ok_or_else(|| fault(format!("its mode {mode} is not supported"))),
        }
    }
}
