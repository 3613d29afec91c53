//! Plain copies, whose time is a measure for other work and shows whether the GPU has lowered its clocks.

use super::time;
use crate::harness::{Bench, Outcome};
use lazuli::{Array, DType};
use std::time::{Duration, Instant};

/// The longest that a busy GPU takes to raise its clocks.
const RAISING: Duration = Duration::from_secs(2);

pub struct Copies {
    large: Array,
    /// The microseconds for one element, and for `large`.
    least: f64,
    most: f64,
    patience: Duration,
}

impl Copies {
    pub fn measure(bench: &Bench) -> Outcome<Self> {
        let [tiny, large] = [1, bench.sized(1 << 26, 1 << 20)].map(|len| bench.gpu.ones([len], DType::F32));
        bench.gpu.eval([&tiny, &large])?;
        let mut copies = Self { large, least: 0.0, most: 0.0, patience: bench.sized(RAISING, Duration::ZERO) };
        // No copy is faster than 0, so this takes all its patience.
        copies.raise_clocks()?;
        copies.most = time(&bench.gpu, || vec![&copies.large + 1])?;
        copies.least = time(&bench.gpu, || vec![&tiny + 1])?;
        Ok(copies)
    }

    /// The time of a copy that reads and writes so many `bytes` in all.
    pub fn micros(&self, bytes: u64) -> f64 {
        self.least + (self.most - self.least) * bytes as f64 / (2 * self.large.bytes()) as f64
    }

    /// Keeps the GPU busy until a copy is about as fast as it was. Under Vulkan, NVIDIA's driver lowers the clocks to
    /// a sixth after a few seconds of light work.
    pub fn raise_clocks(&self) -> Outcome {
        let start = Instant::now();
        while start.elapsed() < self.patience {
            let turn = Instant::now();
            (&self.large + 1).eval()?;
            if turn.elapsed().as_secs_f64() * 1e6 < 1.25 * self.most {
                break;
            }
        }
        Ok(())
    }
}
