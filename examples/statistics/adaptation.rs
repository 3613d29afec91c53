//! Tuning one chain's step size and masses during warm-up, in windows as Stan does.
//!
//! The step size adapts at every transition. After some transitions that only find the posterior, the chain estimates
//! its variances over windows that double in length. At the end of each they become the inverse masses, and the step
//! size starts to adapt afresh. The last transitions tune the step size to the final masses.

use lazuli::{Array, DType, Device, cond, tree};

/// The number of transitions of warm-up.
pub const WARM_UP: usize = 300;
/// Each window runs from one of these transitions to the next.
const WINDOW_EDGES: [usize; 4] = [75, 100, 150, 250];
const TARGET_ACCEPTANCE: f32 = 0.8;

/// Hoffman and Gelman's search for the step size that gives the target acceptance, with their constants.
#[derive(Clone)]
struct DualAveraging {
    count: Array,
    /// The logarithm of the step size that the search is drawn towards.
    centre: Array,
    mean_shortfall: Array,
    log_step: Array,
    /// A weighted mean of `log_step`, which settles while that keeps jumping.
    mean_log_step: Array,
}
tree!(DualAveraging { count, centre, mean_shortfall, log_step, mean_log_step });

impl DualAveraging {
    fn new(log_step: Array) -> Self {
        let zero = log_step.zeros_like();
        Self {
            count: zero.clone(),
            centre: &log_step + 10f32.ln(),
            mean_shortfall: zero,
            mean_log_step: log_step.clone(),
            log_step,
        }
    }

    fn update(self, acceptance: &Array) -> Self {
        let (count, shortfall) = (self.count + 1, TARGET_ACCEPTANCE - acceptance);
        let mean_shortfall = &self.mean_shortfall + (shortfall - &self.mean_shortfall) / (&count + 10);
        let log_step = &self.centre - count.sqrt() / 0.05 * &mean_shortfall;
        let mean_log_step = &self.mean_log_step + count.pow(-0.75) * (&log_step - &self.mean_log_step);
        Self { count, centre: self.centre, mean_shortfall, log_step, mean_log_step }
    }
}

/// Welford's running mean and variance of each coordinate.
#[derive(Clone)]
struct Moments {
    count: Array,
    mean: Array,
    squared_deviations: Array,
}
tree!(Moments { count, mean, squared_deviations });

impl Moments {
    fn new(gpu: &Device, dimensions: usize) -> Self {
        let zeros = gpu.zeros([dimensions], DType::F32);
        Self { count: gpu.scalar(0f32), mean: zeros.clone(), squared_deviations: zeros }
    }

    fn update(self, position: &Array) -> Self {
        let (count, deviation) = (self.count + 1, position - &self.mean);
        let mean = self.mean + &deviation / &count;
        Self { squared_deviations: self.squared_deviations + deviation * (position - &mean), count, mean }
    }

    /// The variances, shrunk a little towards a small number so that none is zero.
    fn variances(&self) -> Array {
        (&self.count * &self.squared_deviations / (&self.count - 1) + 5e-3) / (&self.count + 5)
    }
}

/// What one chain has learnt so far.
#[derive(Clone)]
pub struct Adaptation {
    search: DualAveraging,
    moments: Moments,
    pub inverse_mass: Array,
}
tree!(Adaptation { search, moments, inverse_mass });

impl Adaptation {
    /// Starts with a step size and masses of 1.
    pub fn new(gpu: &Device, dimensions: usize) -> Self {
        Self {
            search: DualAveraging::new(gpu.scalar(0f32)),
            moments: Moments::new(gpu, dimensions),
            inverse_mass: gpu.ones([dimensions], DType::F32),
        }
    }

    /// The step size for transition number `index`.
    pub fn step_size(&self, index: &Array) -> Array {
        index.less(WARM_UP).select(&self.search.log_step, &self.search.mean_log_step).exp()
    }

    /// Learns from transition number `index`, which led to `position`. After warm-up, it changes nothing.
    pub fn update(self, index: &Array, position: &Array, acceptance: &Array) -> Self {
        let (gpu, Self { search, moments, inverse_mass }) = (index.device(), self);
        let search = cond(&index.less(WARM_UP), || search.clone().update(acceptance), || search.clone());
        let [first_edge, .., last_edge] = WINDOW_EDGES;
        let is_in_window = index.greater_equal(first_edge) & index.less(last_edge);
        let moments = cond(&is_in_window, || moments.clone().update(position), || moments.clone());
        let ends = WINDOW_EDGES[1..].iter().fold(gpu.scalar(false), |ends, edge| ends | index.equal(edge - 1));
        let restart = || Self {
            search: DualAveraging::new(search.log_step.clone()),
            moments: Moments::new(gpu, position.size()),
            inverse_mass: moments.variances(),
        };
        cond(&ends, restart, || Self { search: search.clone(), moments: moments.clone(), inverse_mass })
    }
}
