//! The work by which each setting is judged.

use crate::quant::Format;
use crate::random::Key;
use crate::{Array, Attention, DType, Device, Result, Sparsity, Weight, scan_n};
use DType::{F16, F32};

/// It makes its inputs, and gives a function that builds the results to time.
pub type Workload = fn(&mut Inputs) -> Result<Work>;
pub type Work = Box<dyn Fn() -> Vec<Array>>;

/// The settings in the order in which they are tuned. The count of cores comes first, since most shapes follow from it.
pub const SETTINGS: [(&str, &[Workload]); 11] = [
    ("cores", &[one_vector, few_tiles, sparse_down, attention]),
    ("map_threads", &[elementwise]),
    ("reduce_run", &[long_sum]),
    (
        "matvec_quantized",
        &[
            |it| product(it, 16, [1, 8192, 4096], F32, Some(Format::Q8_0)),
            |it| product(it, 16, [2, 4096, 8192], F32, FOUR_BITS),
        ],
    ),
    ("matvec_dense_wide", &[|it| product(it, 16, [1, 6144, 4096], F16, None)]),
    ("staged_subgroups", &[one_vector, |it| product(it, 16, [1, 2048, 6144], F16, FOUR_BITS)]),
    ("vecmat_unroll", &[sparse_down]),
    (
        "first_half_tile",
        &[|it| product(it, 2, [2048, 3072, 2048], F16, None), |it| product(it, 2, [512, 6144, 3072], F16, FOUR_BITS)],
    ),
    ("first_f32_tile", &[|it| product(it, 2, [2048, 3072, 2048], F32, None)]),
    ("attention_subgroups", &[attention]),
    ("loop_max_threads", &[recurrence]),
];

const FOUR_BITS: Option<Format> = Some(Format::Q4_0);

/// Draws the same inputs on every device.
pub struct Inputs {
    device: Device,
    draws: u64,
}

impl Inputs {
    pub fn new(device: Device) -> Self {
        Self { device, draws: 0 }
    }

    /// A software adapter gets smaller sizes, though still ones that reach the same kernels.
    fn sized(&self, full: usize, small: usize) -> usize {
        if self.device.adapter().software { small.min(full) } else { full }
    }

    fn draw(&mut self, shape: &[usize], dtype: DType) -> Result<Array> {
        self.draws += 1;
        let values = (Key::new(&self.device, self.draws).uniform(shape) - 0.5).astype(dtype);
        values.eval().map(|()| values)
    }

    /// Work that runs once for each of `count` inputs of `shape`. One run is too short for a GPU's clock to time well.
    fn each(
        &mut self,
        count: usize,
        shape: &[usize],
        dtype: DType,
        run: impl Fn(&Array, usize) -> Array + 'static,
    ) -> Result<Work> {
        let all = (0..self.sized(count, 1)).map(|_| self.draw(shape, dtype)).collect::<Result<Vec<_>>>()?;
        Ok(Box::new(move || all.iter().enumerate().map(|(number, x)| run(x, number)).collect()))
    }

    /// A few matrices, so that they do not stay in the GPU's cache.
    fn weights(&mut self, shape: [usize; 2], dtype: DType, format: Option<Format>) -> Result<Vec<Weight>> {
        let count = self.sized(2, 1);
        let weight = |_| {
            let dense = Weight::from(self.draw(&shape, dtype)?);
            let weight = format.map_or(Ok(dense.clone()), |format| dense.quantize(format))?;
            self.device.eval(weight.arrays()).map(|()| weight)
        };
        (0..count).map(weight).collect()
    }
}

fn product(
    inputs: &mut Inputs,
    count: usize,
    [m, n, k]: [usize; 3],
    dtype: DType,
    format: Option<Format>,
) -> Result<Work> {
    let [n, k] = if m > 2 { [inputs.sized(n, 128), inputs.sized(k, 320)] } else { [inputs.sized(n, 2048), k] };
    let weights = inputs.weights([n, k], dtype, format)?;
    inputs
        .each(count, &[inputs.sized(m, 200), k], dtype, move |x, number| x.matmul(weights[number % weights.len()].t()))
}

fn one_vector(inputs: &mut Inputs) -> Result<Work> {
    product(inputs, 16, [1, inputs.sized(10_240, 256), 4096], F16, FOUR_BITS)
}

fn few_tiles(inputs: &mut Inputs) -> Result<Work> {
    product(inputs, 8, [384, 1536, 2048], F16, None)
}

fn sparse_down(inputs: &mut Inputs) -> Result<Work> {
    let [rows, columns] = [inputs.sized(10_240, 1200), inputs.sized(4096, 256)];
    let (weights, scores) = (inputs.weights([rows, columns], F16, FOUR_BITS)?, inputs.draw(&[1, rows], F32)?);
    let sparsity = Sparsity::new(scores);
    inputs.each(16, &[1, rows], F16, move |x, number| x.sparse_matmul_down(&weights[number % weights.len()], &sparsity))
}

fn attention(inputs: &mut Inputs) -> Result<Work> {
    let cache = inputs.draw(&[1, inputs.sized(8, 1), inputs.sized(3000, 600), 128], F16)?;
    inputs.each(16, &[1, 3 * cache.dim(1), 1, 128], F16, move |queries, _| {
        queries.attention(&cache, &cache, &Attention::new())
    })
}

fn elementwise(inputs: &mut Inputs) -> Result<Work> {
    inputs.each(8, &[inputs.sized(4_000_000, 20_000)], F32, |x, _| (x * 3).tanh() + x)
}

fn long_sum(inputs: &mut Inputs) -> Result<Work> {
    inputs.each(8, &[3, inputs.sized(2_000_000, 20_000)], F32, |x, _| x.square().sum(1))
}

fn recurrence(inputs: &mut Inputs) -> Result<Work> {
    let (width, steps) = (inputs.sized(192, 48), inputs.sized(200, 10));
    let weights = inputs.draw(&[width, width], F32)?;
    inputs.each(1, &[inputs.sized(24, 2), width], F32, move |start, _| {
        scan_n(start.clone(), steps, |h| ((h.matmul(&weights) * 0.1 + start).tanh(), ())).0
    })
}
