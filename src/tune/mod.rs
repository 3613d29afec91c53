//! Timing the candidates of `plan/tuning.json` on one adapter, and checking an adapter that is new to lazuli.

mod compare;
mod first_use;
mod workloads;

use crate::plan::{Settings, Target, TuningProfile};
use crate::{Array, Device, Error, Result};
use compare::{Values, disagreement, read};
use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use workloads::{Inputs, SETTINGS, Work, Workload};

/// A candidate must be this much faster than the best so far, and on no workload this much slower. Less could be noise.
const LEAST_GAIN: f64 = 1.03;

/// What [`Device::tune`] found. Printing it gives a table.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Tuned {
    /// Each setting that it tried, in order.
    pub settings: Vec<TunedSetting>,
    /// Where the profile is stored.
    pub file: PathBuf,
}

/// The outcome for one setting. Their names and values describe today's kernels, and may change with any version.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct TunedSetting {
    /// Its name in the profile.
    pub name: &'static str,
    /// The value that was chosen, as JSON, unless the built-in one stays.
    pub chosen: Option<String>,
    /// How many times as fast the setting's workloads became.
    pub speedup: f64,
    /// The values that gave a wrong result or an error, each with the cause. That is a bug, in lazuli or in the driver.
    pub rejected: Vec<String>,
}

impl Device {
    /// Times lazuli's kernels in several shapes on this GPU, and stores the fastest in
    /// [`Options::tuning_folder`](crate::Options::tuning_folder). Devices that are opened afterwards use them.
    ///
    /// A shape counts only if its results agree with those of the portable kernels. Tuning takes about a minute and 1
    /// GiB of GPU memory, and is best done while the GPU is otherwise idle. It needs the GPU's timestamps, as
    /// [`Device::profile`] does. Nothing else in lazuli times anything.
    ///
    /// ```no_run
    /// println!("{}", lazuli::Device::new()?.tune()?);
    /// # Ok::<(), lazuli::Error>(())
    /// ```
    pub fn tune(&self) -> Result<Tuned> {
        let file =
            self.tuning_file().ok_or_else(|| Error::Invalid("tune: `Options::tuning_folder` is `None`".into()))?;
        // A folder that cannot be written to is found before any time is spent.
        file.draft().map_err(|error| Error::file(&file.path, error))?;
        let (mut best, mut settings) = (Settings::new(), Vec::new());
        for (name, workloads) in SETTINGS {
            settings.push(self.tune_setting(name, workloads, &mut best)?);
        }
        file.store(best).map_err(|error| Error::file(&file.path, error))?;
        Ok(Tuned { settings, file: file.path.clone() })
    }

    /// Tries each candidate for `name` together with the `best` settings so far, and adds the winner to those.
    fn tune_setting(&self, name: &'static str, workloads: &[Workload], best: &mut Settings) -> Result<TunedSetting> {
        let caps = &self.target().caps;
        let portable = Target::new(caps.portable());
        let wanted = Trial::new(self, portable, workloads)?.results()?;
        let trial = |settings: &Settings| {
            let profile = TuningProfile::with(caps.class, settings).expect("they are candidates");
            Trial::new(self, Target { profile, ..Target::new(caps.clone()) }, workloads)
        };
        let (mut leader, mut outcome) =
            (trial(best)?, TunedSetting { name, chosen: None, speedup: 1.0, rejected: Vec::new() });
        for value in TuningProfile::candidates(name) {
            let mut settings = best.clone();
            settings.insert(name.into(), value.clone());
            let candidate = trial(&settings)?;
            if let Some(cause) = candidate.fault(&wanted)? {
                outcome.rejected.push(format!("{value}: {cause}"));
                continue;
            }
            let gains = candidate.gains_over(&leader)?;
            let gain = gains.iter().product::<f64>().powf(1.0 / gains.len() as f64);
            if gain >= LEAST_GAIN && gains.iter().all(|gain| gain * LEAST_GAIN >= 1.0) {
                (*best, leader, outcome.chosen) = (settings, candidate, Some(value.to_string()));
                outcome.speedup *= gain;
            }
        }
        Ok(outcome)
    }
}

/// Some workloads, with their inputs, on a device that has the settings to try.
struct Trial(Vec<Work>);

impl Trial {
    fn new(device: &Device, target: Target, workloads: &[Workload]) -> Result<Self> {
        let mut inputs = Inputs::new(device.sibling(target)?);
        workloads.iter().map(|workload| workload(&mut inputs)).collect::<Result<_>>().map(Self)
    }

    /// The first result of each workload.
    fn results(&self) -> Result<Vec<Values>> {
        self.0.iter().map(|work| read(&work()[0])).collect()
    }

    /// What is wrong with its results, if anything.
    fn fault(&self, wanted: &[Values]) -> Result<Option<String>> {
        match self.results() {
            Err(Error::Limit(cause)) => Ok(Some(cause)),
            results => Ok(disagreement(&results?, wanted)),
        }
    }

    /// How many times as fast it is as `other` on each workload.
    ///
    /// The two take turns, so that a change in the GPU's clocks meets both, and each is judged by its best time.
    fn gains_over(&self, other: &Self) -> Result<Vec<f64>> {
        // A GPU that has been idle while kernels compiled takes a while to raise its clocks.
        let (start, device) = (Instant::now(), other.0[0]()[0].device().clone());
        while start.elapsed() < Duration::from_millis(300) && !device.adapter().software {
            device.eval(&Vec::from_iter(other.0.iter().flat_map(|work| work())))?;
        }
        let gain = |(own, others): (&Work, &Work)| {
            let mut least = [Duration::MAX; 2];
            for turn in 0..if device.adapter().software { 2 } else { 16 } {
                least[turn % 2] = least[turn % 2].min(gpu_time([own, others][turn % 2])?);
            }
            Ok(least[1].div_duration_f64(least[0]))
        };
        self.0.iter().zip(&other.0).map(gain).collect()
    }
}

/// The time of the kernels of `work`. Its results are evaluated one after another, as in a program where each needs the
/// last: side by side they would fill a GPU that each alone leaves half empty.
fn gpu_time(work: &Work) -> Result<Duration> {
    let results = work();
    let profile = results[0].device().profile(|| results.iter().try_for_each(Array::eval))?;
    Ok(profile.kernels.iter().map(|kernel| kernel.time).sum())
}

impl fmt::Display for Tuned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for TunedSetting { name, chosen, speedup, rejected } in &self.settings {
            match chosen {
                Some(value) => writeln!(f, "{name:24} {speedup:.2} times as fast with {value}")?,
                None => writeln!(f, "{name:24} as built in")?,
            }
            rejected.iter().try_for_each(|cause| writeln!(f, "{:24} rejected {cause}", ""))?;
        }
        write!(f, "stored in {}", self.file.display())
    }
}
