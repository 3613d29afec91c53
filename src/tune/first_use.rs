//! The check of an adapter and a driver that lazuli has not been tested on, before it trusts their optional features.
//!
//! Some drivers advertise matrix units that their GPU lacks, and any may miscompile subgroup operations. So each family
//! of kernels that needs such a feature runs once on a small case, beside the portable kernels.

use super::compare::{Values, disagreement, read};
use crate::plan::{Caps, Settings, Target};
use crate::quant::Format;
use crate::runtime::{TuningFile, lock};
use crate::{Array, Attention, DType, Device, Error, Quantized, Result, Sparsity, scan_n};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

/// The key under which the outcome has the version of the kernels that it is about.
const VERSION: (&str, &str) = ("lazuli", env!("CARGO_PKG_VERSION"));

struct Feature {
    name: &'static str,
    is_in: fn(&Caps) -> bool,
    /// This also takes away the features that come later in the table, which rest on it.
    remove: fn(&Caps) -> Caps,
    cases: fn(&Device) -> Vec<Array>,
}

const FEATURES: [Feature; 4] = [
    Feature { name: "subgroups", is_in: |caps| caps.subgroups.is_some(), remove: Caps::portable, cases: of_subgroups },
    Feature {
        name: "matrix units",
        is_in: |caps| caps.matrix_side.is_some(),
        remove: |caps| Caps { matrix_side: None, byte_dots: false, rounds_halves: false, ..caps.clone() },
        cases: of_matrix_units,
    },
    Feature {
        name: "dot products of bytes",
        is_in: |caps| caps.byte_dots,
        remove: |caps| Caps { byte_dots: false, rounds_halves: false, ..caps.clone() },
        cases: of_byte_dots,
    },
    Feature {
        name: "conversions to f16",
        is_in: |caps| caps.rounds_halves,
        remove: |caps| Caps { rounds_halves: false, ..caps.clone() },
        cases: of_rounding,
    },
];

/// Values from -1 to 1 with no simple pattern. They are made on the host, so that they need no kernel.
fn noise(gpu: &Device, shape: &[usize], dtype: DType) -> Array {
    let count = shape.iter().product::<usize>();
    gpu.from_vec((count..2 * count).map(|i| (i as f64).powi(2).sin() as f32).collect(), shape).astype(dtype)
}

/// Matrices of 4 bits, whose rows are 512 wide.
fn weights(gpu: &Device, rows: &[usize]) -> Quantized {
    let [words, groups] = [64, 16].map(|width| [rows, &[width]].concat());
    let codes = (0..words.iter().product::<usize>() as u32).map(|i| i.wrapping_mul(i).wrapping_mul(0x9e37_79b9) ^ i);
    let arrays = vec![gpu.from_vec(codes.collect(), words), noise(gpu, &groups, DType::F16)];
    Quantized::from_arrays(Format::Q4_0, arrays).expect("they have the format's shapes")
}

fn attention(gpu: &Device, queries: usize, dtype: DType) -> Array {
    let cache = noise(gpu, &[1, 1, 90, 64], dtype);
    noise(gpu, &[1, 2, queries, 64], dtype).attention(&cache, &cache, &Attention::new().causal())
}

fn of_subgroups(gpu: &Device) -> Vec<Array> {
    let floats = |shape: &[usize]| noise(gpu, shape, DType::F32);
    let sparsity = Sparsity::new(floats(&[70]));
    vec![
        floats(&[40, 200]).softmax(1),
        floats(&[2, 512]).matmul(weights(gpu, &[70]).t()),
        floats(&[512]).rms_norm(None, 1e-5).sparse_matmul(weights(gpu, &[70]), &sparsity),
        attention(gpu, 1, DType::F32),
        scan_n(floats(&[3, 256]), 3, |h| (h.softmax(1) * 100, ())).0,
    ]
}

fn of_matrix_units(gpu: &Device) -> Vec<Array> {
    vec![
        noise(gpu, &[150, 256], DType::F16).matmul(noise(gpu, &[130, 256], DType::F16).t()),
        noise(gpu, &[70, 512], DType::BF16).matmul(weights(gpu, &[70]).t()),
        noise(gpu, &[9, 512], DType::BF16).matmul(weights(gpu, &[70]).t()),
        // Where there are matrix units, this decodes its weights as subnormal f16.
        noise(gpu, &[1, 70], DType::F32).matmul(weights(gpu, &[70])),
        attention(gpu, 70, DType::F16),
    ]
}

fn of_byte_dots(gpu: &Device) -> Vec<Array> {
    let experts = gpu.from_vec((0..33).map(|token| token % 7).collect(), [33]);
    vec![
        noise(gpu, &[1, 512], DType::F16).matmul(weights(gpu, &[70]).t()),
        noise(gpu, &[3, 512], DType::F16).matmul(weights(gpu, &[70]).t()),
        noise(gpu, &[33, 1, 512], DType::F16).gather_matmul(weights(gpu, &[7, 20]).t(), None, Some(&experts)),
    ]
}

/// Ties and their neighbours, at the edges of f16's range too. The results are bits, so that any difference is large.
fn of_rounding(gpu: &Device) -> Vec<Array> {
    let subnormal = 2f32.powi(-25);
    let ties = [2049.0, 2051.0, 65_520.0, 1e9, subnormal, 3.0 * subnormal, 2047.0 * subnormal, 0.0f32];
    let near = ties.iter().flat_map(|tie| [tie.next_down(), *tie, tie.next_up(), -tie]).chain([f32::INFINITY]);
    let rounded = |x: Vec<f32>| gpu.array(&x, [x.len()]).astype(DType::F16).astype(DType::F32);
    vec![(rounded(near.collect()).bitcast(DType::U32) >> 13) % 31, rounded(vec![f32::NAN, 1.0]).isnan()]
}

impl Device {
    /// The results of the cases of `feature` with the kernels that `caps` allow.
    fn results(&self, feature: &Feature, caps: Caps) -> Result<Vec<Values>> {
        let device = self.sibling(Target::new(Caps { is_on_trial: true, ..caps }))?;
        let cases = (feature.cases)(&device);
        // In one evaluation, so that their kernels are compiled in parallel.
        device.eval(&cases)?;
        cases.iter().map(read).collect()
    }

    /// The first feature that gives a wrong result or does not compile, by name, with the cause.
    fn first_failure(&self) -> Result<Settings> {
        let caps = &self.target().caps;
        for (number, feature) in FEATURES.iter().enumerate().filter(|(_, feature)| (feature.is_in)(caps)) {
            let wanted = self.results(feature, caps.portable())?;
            let up_to_here = FEATURES.get(number + 1).map_or_else(|| caps.clone(), |next| (next.remove)(caps));
            let cause = match self.results(feature, up_to_here) {
                Ok(results) => disagreement(&results, &wanted),
                Err(Error::Device(cause)) => Some(cause),
                Err(error) => return Err(error),
            };
            if let Some(cause) = cause {
                return Ok(Settings::from_iter([(feature.name.into(), cause.into())]));
            }
        }
        Ok(Settings::new())
    }

    /// Its capabilities, without the features that fail their check. The outcome is kept in `folder`, and for as long
    /// as the program runs.
    pub(crate) fn trusted_caps(&self, folder: Option<&Path>) -> Result<Caps> {
        static KNOWN: Mutex<BTreeMap<String, Settings>> = Mutex::new(BTreeMap::new());
        let (adapter, caps, mut known) = (self.adapter(), &self.target().caps, lock(&KNOWN));
        let file = folder.map(|folder| TuningFile::of_checks(folder, adapter, caps));
        let stored = file.as_ref().and_then(TuningFile::settings);
        let outcome = match stored.filter(|outcome| outcome.get(VERSION.0).is_some_and(|version| version == VERSION.1))
        {
            Some(outcome) => outcome,
            None => {
                let key = format!("{adapter:?} {caps:?}");
                let mut outcome = known.get(&key).cloned().map_or_else(|| self.first_failure(), Ok)?;
                outcome.insert(VERSION.0.into(), VERSION.1.into());
                // If it cannot be stored, the next program checks again.
                let _ = file.map(|file| file.store(outcome.clone()));
                known.insert(key, outcome.clone());
                outcome
            }
        };
        let failure =
            FEATURES.iter().find_map(|feature| Some((feature, outcome.get(feature.name).and_then(Value::as_str)?)));
        let Some((feature, cause)) = failure else { return Ok(caps.clone()) };
        tracing::warn!(
            "{}: slower kernels are used, because its {} failed a check: {cause}",
            adapter.name,
            feature.name
        );
        Ok((feature.remove)(caps))
    }
}

#[cfg(test)]
mod tests;
