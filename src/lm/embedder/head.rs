//! The modules that follow the encoder, as sentence-transformers lists them in `modules.json`.

use super::pooling::Pooling;
use crate::checkpoint::{companion, read_json};
use crate::lm::pretrained::{self, parse, parse_optional};
use crate::lm::settings::{Parsed, require, size};
use crate::nn::{Linear, Module};
use crate::random::Key;
use crate::{Array, Device, Error, KeepDims, Result};
use serde_json::{Value, json};
use std::path::{Component, Path, PathBuf};

/// PyTorch's `normalize` divides by at least this.
const LEAST_NORM: f32 = 1e-12;

/// An entry of `modules.json`.
#[derive(serde::Deserialize)]
struct Entry {
    r#type: String,
    path: PathBuf,
}

impl Entry {
    /// The name of its class, if that is one of sentence-transformers' own.
    fn class(&self) -> Option<&str> {
        self.r#type.strip_prefix("sentence_transformers.")?.rsplit('.').next()
    }
}

enum Layer {
    Dense { linear: Linear, has_tanh: bool },
    Normalize,
}

/// Pooling, and then any number of dense layers and normalizations.
pub struct Head {
    pooling: Pooling,
    layers: Vec<Layer>,
    /// The length of its vectors.
    pub dimensions: usize,
}

/// Refuses a module that works on anything but the pooled vector.
fn check_wiring(json: &Value) -> Parsed<()> {
    require("module_input_name", &json["module_input_name"], &[json!("sentence_embedding")])?;
    require("module_output_name", &json["module_output_name"], &[json!("sentence_embedding")])
}

/// The dense layer in `folder`, for vectors of `inputs`.
fn dense(device: &Device, folder: &Path, inputs: usize) -> Result<(Linear, bool)> {
    let (mut linear, has_tanh) = parse(folder, "config.json", |json| {
        let [tanh, identity] =
            ["activation.Tanh", "linear.Identity"].map(|name| json!(format!("torch.nn.modules.{name}")));
        require("activation_function", &json["activation_function"], &[tanh, identity.clone()])?;
        require("setting use_residual =", &json["use_residual"], &[json!(false)])?;
        check_wiring(json)?;
        let linear = Linear::new(&Key::new(device, 0), inputs, size(json, &["out_features"], None)?);
        Ok((if json["bias"] == false { linear } else { linear.with_bias() }, json["activation_function"] != identity))
    })?;
    let weights = pretrained::weights(device, folder, |name| Some(name.trim_start_matches("linear.").into()))?;
    linear.update(weights).map_err(|error| Error::file(folder, error))?;
    linear.eval()?;
    Ok((linear, has_tanh))
}

impl Head {
    /// The head of the model in `folder`, whose encoder has `width`. Without a `modules.json`, it takes the mean.
    ///
    /// If the texts have a prompt, the pooling must include it.
    pub fn load(device: &Device, folder: &Path, width: usize, has_prompt: bool) -> Result<Self> {
        let Some(file) = companion(folder, "modules.json")? else {
            return Ok(Self { pooling: Pooling::default(), layers: Vec::new(), dimensions: width });
        };
        let entries: Vec<Entry> = read_json(&file)?;
        let is_inside = |entry: &&Entry| entry.path.components().all(|part| matches!(part, Component::Normal(_)));
        if let Some(entry) = entries.iter().find(|entry| !is_inside(entry)) {
            return Err(Error::file(&file, format!("the path {:?} is not inside the model's folder", entry.path)));
        }
        let unsupported = |entry: &Entry| {
            let supported = "a Transformer in the model's own folder, a Pooling, and then any Dense and Normalize";
            Error::file(&file, format!("the module {} is not supported there. These are: {supported}", entry.r#type))
        };
        let [encoder, pooling, rest @ ..] = &entries[..] else {
            return Err(Error::file(&file, "it lists no Pooling module"));
        };
        if encoder.class() != Some("Transformer") || encoder.path != Path::new("") {
            return Err(unsupported(encoder));
        } else if pooling.class() != Some("Pooling") {
            return Err(unsupported(pooling));
        }
        let pooling = parse(&folder.join(&pooling.path), "config.json", |json| {
            require("setting include_prompt =", &json["include_prompt"], &[json!(true), json!(has_prompt)])?;
            Pooling::parse(json)
        })?;
        let mut head = Self { dimensions: pooling.dimensions(width), pooling, layers: Vec::new() };
        for entry in rest {
            let own = folder.join(&entry.path);
            match entry.class() {
                Some("Dense") => {
                    let (linear, has_tanh) = dense(device, &own, head.dimensions)?;
                    head.dimensions = linear.weight.shape()[0];
                    head.layers.push(Layer::Dense { linear, has_tanh });
                }
                Some("Normalize") => {
                    parse_optional(&own, "config.json", check_wiring)?;
                    head.layers.push(Layer::Normalize);
                }
                _ => return Err(unsupported(entry)),
            }
        }
        Ok(head)
    }

    /// Maps the f32 states of `[texts, tokens, width]` to `[texts, dimensions]`.
    pub fn forward(&self, states: &Array, lengths: &Array) -> Array {
        self.layers.iter().fold(self.pooling.forward(states, lengths), |x, layer| match layer {
            Layer::Dense { linear, has_tanh: true } => linear.forward(&x).tanh(),
            Layer::Dense { linear, has_tanh: false } => linear.forward(&x),
            Layer::Normalize => &x / x.square().sum(KeepDims(-1)).sqrt().maximum(LEAST_NORM),
        })
    }
}
