//! Which files of a repository a model's id stands for.

use anyhow::{Result, bail, ensure};
use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

/// The files that go with safetensors weights. A `*` stands for any text.
const COMPANIONS: [&str; 7] = [
    "model*.json",
    "*config.json",
    "modules.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];
const WEIGHTS: [&str; 2] = ["model*.safetensors", "*_Dense/model.safetensors"];
/// What llama.cpp takes from a repository of several GGUF files.
const USUAL_QUANTIZATION: &str = "Q4_K_M";

pub struct Request<'a> {
    id: &'a str,
    pub owner: &'a str,
    pub name: &'a str,
    wanted: Wanted<'a>,
}

enum Wanted<'a> {
    /// Its safetensors model or, without one, its usual GGUF file.
    Usual,
    Quantization(&'a str),
    File(&'a str),
}

/// Paths in a repository.
pub struct Selection {
    pub companions: Vec<String>,
    pub weights: Vec<String>,
    /// The file to open, which is the first part of a split one.
    pub gguf: Option<String>,
}

/// Whether `path` stays inside the folder that it is joined to.
pub fn is_relative(path: &str) -> bool {
    path.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part) && !part.contains(':'))
}

fn matches(pattern: &str, path: &str) -> bool {
    pattern.split_once('*').map_or(path == pattern, |(start, end)| path.starts_with(start) && path.ends_with(end))
}

/// The path of a GGUF file without its ending, and the number of parts that it is one of.
fn stem_and_parts(path: &str) -> Option<(&str, Option<usize>)> {
    let stem = path.strip_suffix(".gguf")?;
    let number = |digits: &str| digits.parse().ok().filter(|&number| digits.len() == 5 && number > 0);
    let split = stem.rsplit_once("-of-").and_then(|(rest, count)| {
        let (stem, part) = rest.rsplit_once('-')?;
        number(part).and(Some((stem, Some(number(count)?))))
    });
    split.or(Some((stem, None)))
}

/// The model whose name ends in `quantization`. `Q4_K_M` prefers `a-Q4_K_M` to `a-UD-Q4_K_M`.
fn with_quantization<'a>(stems: &BTreeSet<&'a str>, quantization: &str) -> Vec<&'a str> {
    let before = |stem: &str| stem.to_uppercase().strip_suffix(&quantization.to_uppercase()).map(str::to_owned);
    let is_whole = |before: String| before.is_empty() || before.ends_with(['-', '.', '_', '/']);
    let all = Vec::from_iter(stems.iter().copied().filter(|stem| before(stem).is_some_and(is_whole)));
    let extends = |a: &str, b: &str| a != b && before(a).zip(before(b)).is_some_and(|(a, b)| a.starts_with(&b));
    all.iter().copied().filter(|stem| !all.iter().any(|other| extends(stem, other))).collect()
}

impl<'a> Request<'a> {
    /// It is none if `id` looks more like a path on this machine.
    pub fn parse(id: &'a str) -> Option<Self> {
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, rest) = id.split_once('/')?;
        let (name, wanted) = match (rest.split_once('/'), rest.split_once(':')) {
            (Some((name, file)), _) if file.ends_with(".gguf") && is_relative(file) && !Path::new(owner).exists() => {
                (name, Wanted::File(file))
            }
            (None, Some((name, quantization))) if is_name(quantization) => (name, Wanted::Quantization(quantization)),
            _ if rest.ends_with(".safetensors") || rest.ends_with(".gguf") => return None,
            _ => (rest, Wanted::Usual),
        };
        (is_name(owner) && is_name(name)).then_some(Self { id, owner, name, wanted })
    }

    /// What is needed of a repository that has these `paths`.
    pub fn select(&self, paths: &[&str]) -> Result<Selection> {
        let like = |patterns: &[&str]| {
            let wanted = paths.iter().filter(|path| patterns.iter().any(|pattern| matches(pattern, path)));
            Vec::from_iter(wanted.map(|&path| path.to_owned()))
        };
        if matches!(self.wanted, Wanted::Usual) && !like(&WEIGHTS).is_empty() {
            return Ok(Selection { companions: like(&COMPANIONS), weights: like(&WEIGHTS), gguf: None });
        }
        let (stem, ggufs) = (self.choose_gguf(paths)?, paths.iter().filter_map(|path| stem_and_parts(path)));
        // A model may be there both whole and split.
        let weights = match ggufs.filter(|gguf| gguf.0 == stem).map(|gguf| gguf.1).min().flatten() {
            Some(count) => Vec::from_iter((1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf"))),
            None => vec![format!("{stem}.gguf")],
        };
        if let Some(missing) = weights.iter().find(|part| !paths.contains(&part.as_str())) {
            bail!("it has no {missing}");
        }
        Ok(Selection { companions: Vec::new(), gguf: weights.first().cloned(), weights })
    }

    /// The stem of the GGUF model that is wanted.
    fn choose_gguf<'b>(&self, paths: &[&'b str]) -> Result<&'b str> {
        let all = paths.iter().filter_map(|path| Some(stem_and_parts(path)?.0));
        // These files go with a model, and are not one.
        let models = BTreeSet::from_iter(all.filter(|stem| !stem.contains("mmproj") && !stem.contains("imatrix")));
        let (found, what) = match self.wanted {
            Wanted::Usual if models.is_empty() => bail!("it has no model*.safetensors and no GGUF file"),
            Wanted::Usual if models.len() == 1 => (Vec::from_iter(models.clone()), USUAL_QUANTIZATION),
            Wanted::Usual => (with_quantization(&models, USUAL_QUANTIZATION), USUAL_QUANTIZATION),
            Wanted::Quantization(quantization) => (with_quantization(&models, quantization), quantization),
            Wanted::File(file) => {
                let named = paths.iter().filter(|path| **path == file).filter_map(|path| stem_and_parts(path));
                (named.map(|gguf| gguf.0).collect(), file)
            }
        };
        ensure!(found.len() < 2, "it has several files for {what}, so name one: {}", found.join(", "));
        let others = if models.is_empty() { "none".into() } else { Vec::from_iter(models).join(", ") };
        found.first().copied().ok_or_else(|| anyhow::anyhow!("it has no {what}. Its GGUF files are: {others}"))
    }
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.id)
    }
}
