//! The table of the wide benchmark. A row has a name, its dtypes, its inputs, the operation, and one element of its
//! result on the CPU. Each public operation has a row, and `benches/peers/wide.py` has its equal under the same name.

mod composed;
mod convolutions;
mod elementwise;
mod formats;
mod fourier;
mod linalg;
mod movement;
mod products;
mod reductions;
mod simulation;

use super::case::{Row, row};
use super::inputs::{Draw, Host, Input, Values, between, of, signed};
use lazuli::DType::{self, BF16, Bool, F16, F32, I32, U8, U32};

const FLOATS: &[DType] = &[F32, F16, BF16];
const INTEGERS: &[DType] = &[I32, U32, U8];
const NUMBERS: &[DType] = &[F32, F16, BF16, I32, U32, U8];
const ALL: &[DType] = &[F32, F16, BF16, I32, U32, U8, Bool];

/// Each family, and its rows.
pub fn families() -> [(&'static str, Vec<Row>); 18] {
    [
        ("elementwise", [elementwise::unary(), elementwise::binary()].concat()),
        ("views and joins", movement::views()),
        ("gather and scatter", movement::indexed()),
        ("reductions", reductions::totals()),
        ("softmax and norms", reductions::norms()),
        ("sort and cumsum", reductions::orders()),
        ("products", products::dense()),
        ("quantized and sparse", products::quantized()),
        ("more formats", formats::formats()),
        ("activations and floats", [composed::activations(), composed::floats()].concat()),
        ("patterns", composed::patterns()),
        ("searches", composed::searches()),
        ("convolution", convolutions::rows()),
        ("attention", products::attention()),
        ("linear algebra", linalg::rows()),
        ("fft", fourier::transforms()),
        ("draws", simulation::draws()),
        ("loops", simulation::loops()),
    ]
}

fn matrix(draw: &mut Draw) -> Vec<Input> {
    vec![signed(draw.matrix())]
}

/// Values that every dtype can hold.
fn counts(draw: &mut Draw) -> Vec<Input> {
    vec![between(draw.matrix(), 0.0, 64.0)]
}

fn sum(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().sum()
}

fn dot(a: Vec<f64>, b: Vec<f64>) -> f64 {
    sum(a.iter().zip(b).map(|(a, b)| a * b))
}

fn log_sum_exp(values: &[f64]) -> f64 {
    sum(values.iter().map(|x| x.exp())).ln()
}
