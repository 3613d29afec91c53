//! Timing, checking and reporting.

use lazuli::{Array, DType, Device};
use std::time::{Duration, Instant};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub struct Bench {
    pub gpu: Device,
    pub json: bool,
    profile: bool,
    flags: Vec<String>,
}

impl Bench {
    pub fn new(flags: &[String]) -> Outcome<Self> {
        let (gpu, has) = (Device::new()?, |flag: &str| flags.iter().any(|given| given == flag));
        eprintln!("{gpu:?}, {}", gpu.adapter().driver);
        Ok(Self { gpu, json: has("--json"), profile: has("--profile"), flags: flags.to_vec() })
    }

    /// What was given as `flag VALUE`.
    pub fn option(&self, flag: &str) -> Option<&str> {
        self.flags.iter().skip_while(|given| *given != flag).nth(1).map(String::as_str)
    }

    /// The first on a GPU, and the second on a software adapter.
    pub fn sized<T>(&self, full: T, small: T) -> T {
        if self.gpu.adapter().software { small } else { full }
    }

    /// Repeats `run` until it is compiled, and a GPU that has been idle has raised its clocks.
    pub fn warm_up(&self, mut run: impl FnMut() -> Outcome<f64>) -> Outcome {
        run().and_then(|_| run())?;
        let start = Instant::now();
        while start.elapsed() < self.sized(Duration::from_millis(500), Duration::ZERO) {
            run()?;
        }
        Ok(())
    }

    /// The median wall-clock microseconds to build what `work` gives, evaluate it and wait, after warm-up.
    pub fn time(&self, mut work: impl FnMut() -> Vec<Array>) -> Outcome<f64> {
        let mut run = || -> Outcome<f64> {
            let start = Instant::now();
            let arrays = work();
            arrays[0].device().eval(&arrays)?;
            Ok(start.elapsed().as_secs_f64() * 1e6)
        };
        self.warm_up(&mut run)?;
        let times = (0..self.sized(9, 5)).map(|_| run()).collect::<Outcome<_>>()?;
        self.print_profile(work)?;
        Ok(median(times))
    }

    /// With `--profile`, prints the time of each kernel of what `work` gives.
    pub fn print_profile(&self, work: impl FnOnce() -> Vec<Array>) -> Outcome {
        if self.profile {
            let arrays = work();
            let device = arrays[0].device();
            eprintln!("{}", device.profile(|| device.eval(&arrays))?);
        }
        Ok(())
    }

    pub fn report(&self, workload: &str, micros: f64, note: &str) {
        if self.json {
            println!(
                "{}",
                serde_json::json!({ "workload": workload, "peer": "lazuli", "us": (micros * 10.0).round() / 10.0, "note": note })
            );
        } else {
            println!("{workload:48} {micros:12.1} µs  {note}");
        }
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn floats(array: &Array) -> Outcome<Vec<f32>> {
    Ok(array.astype(DType::F32).to_vec()?)
}

pub fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise().into()) }
}

/// Fails unless `‖got - want‖ <= tolerance * ‖want‖`.
pub fn check(what: &str, got: &[f32], want: &[f64], tolerance: f64) -> Outcome {
    let distance: f64 = got.iter().zip(want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
    let error = (distance / want.iter().map(|want| want * want).sum::<f64>()).sqrt();
    ensure(got.len() == want.len() && error <= tolerance, || {
        format!("{what} is wrong: its relative error is {error:.1e}")
    })
}

/// The resident memory of this process in MiB, where the system says.
pub fn resident_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: f64 =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.trim().strip_suffix(" kB")?.parse().ok()?;
    Some(kib / 1024.0)
}
