//! One table of all operations, against what has broken single ones elsewhere: views, empty arrays, ragged tails, the
//! limits on a dispatch, and dirty memory. Other tests tie each operation's plain result to the CPU.

use crate::common::*;
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::*;
use std::sync::LazyLock;

/// An operation on `[rows, width]`, for any number of rows.
type Operation = (&'static str, fn(&Array) -> Array);

macro_rules! operations {
    ($x:ident => $($body:expr;)*) => { &[$((stringify!($body), |$x| $body)),*] };
}

/// Not a multiple of any workgroup, vector or tile.
const ROWS: usize = 37;
const WIDTH: usize = 77;

fn other(like: &Array, shape: &[usize]) -> Array {
    Rng(7).array(like.device(), shape).astype(like.dtype())
}

/// An index below `limit` for each element.
fn indices(x: &Array, limit: usize) -> Array {
    (x.abs() * 1000).astype(DType::I32) % limit
}

fn packed(like: &Array, shape: &[usize]) -> Quantized {
    other(like, shape).quantize(Format::Affine { bits: 3, group_size: 32 }).unwrap()
}

fn sparsity(x: &Array) -> Sparsity {
    Sparsity::new(x.clone()).row_map(x.device().arange(41).flip(0))
}

fn attended(x: &Array, settings: Attention) -> Array {
    let cache = other(x, &[1, 1, 131, WIDTH]);
    x.expand_dims(0).expand_dims(0).attention(&cache, &cache, &settings)
}

const ELEMENTS: &[Operation] = operations! { x =>
    (x.tanh() * x.flip(1).exp()).maximum(x.sin());
    x.astype(DType::U8) + x.greater(0).select(3, x.bitcast(x.dtype()).astype(DType::U8));
    x.t().less(0.2);
    concatenate(&[x, &x.flip(0), &x.pad(1, 1, 2, 0).repeat(2, 1)], 1);
    concatenate(&[x; 6], 1);
    stack(&x.split(7, 1), 0);
    x.roll(5, 1).roll(-1, 0).diagonal(2, 0, 1);
    x.atan2(x.log_ndtr());
    x.rope(&Rope::new(x.device(), 64, 100.0, 1.0), 5);
    Key::new(x.device(), 1).normal(x.shape()) + x;
    Key::new(x.device(), 1).categorical(x);
    Key::new(x.device(), 1).resample(&x.astype(DType::F32).round());
    x.take(&indices(&other(x, &[9]), WIDTH), 1);
    other(x, &[50, 3]).take(&indices(x, 50), 0);
    x.take_along_axis(&indices(x, WIDTH), 1);
    changed(x, |y| y.update(1, 3, &x.slice(1, 10..21)));
    changed(x, |y| y.update_at(1, &x.device().array(&[7, 2, 20], [3]), &x.slice(1, 10..13)));
    changed(x, |y| y.put_along_axis(&indices(x, WIDTH), &-x, 1));
    changed(&other(x, &[5, WIDTH]), |y| y.scatter_add(&indices(&x.at(1, 0), 5).slice(0, ..x.dim(0).min(4)), &x.slice(0, ..x.dim(0).min(4)), 0));
    x.slice(1, 1..65).quantize(Format::Q8_0).unwrap().dequantize();
    Weight::from(packed(x, &[9, 32])).rows(&indices(&x.at(1, 0), 9), x.dtype());
};

const ROWS_AND_COLUMNS: &[Operation] = operations! { x =>
    x.sum(0) + x.sum(..);
    x.max(1) + x.var(1, 0) + x.logsumexp(1) + (x * 0.01 + 1).prod(1);
    x.argmin(1) + x.greater(0.9).any(1);
    x.softmax(0) + x.log_softmax(1);
    x.layer_norm(Some(&other(x, &[WIDTH])), None, 1e-5);
    x.cumsum(0) + x.flatten().cumsum(0).reshape(x.shape());
    x.argsort(1) + x.flatten().sort(0).searchsorted(x, Side::Left);
    x.quantile(0.3, 1);
    x.cummax(0) + x.cummin(1);
    x.top_k(3, 1).0;
    (x.slice(1, ..9).reshape([x.dim(0), 3, 3]) * 0.2 + x.device().eye(3, x.dtype())).cholesky().solve(&other(x, &[3]));
    scan(other(x, &[WIDTH]), x.clone(), |c, x| ((&c + x).tanh(), c)).1;
    scan(other(x, &[WIDTH]), x.clone(), |c, x| (x + c.sort(0) * 0.5, c)).1;
    scan_n(x.clone(), 3, |c| (c.flip(1) * 0.5, c)).1;
    scan_n(x.t().flatten(), 3, |c| (c.sin(), c)).1;
    grad(x.clone(), |x| x.slice_step(1, 2.., 3).softmax(1).square().sum(..));
};

const PRODUCTS: &[Operation] = operations! { x =>
    x.matmul(other(x, &[WIDTH, 5]));
    x.t().matmul(x);
    x.repeat(4, 0).matmul(other(x, &[401, WIDTH]).t());
    x.repeat(8, 1).slice(0, ..x.dim(0).min(3)).matmul(other(x, &[19, 8 * WIDTH]).t());
    x.slice(1, 13..).matmul(packed(x, &[131, 64]).t());
    x.slice(0, ..x.dim(0).min(2)).matmul(packed(x, &[WIDTH, 96]));
    x.slice(1, 13..).sparse_matmul(packed(x, &[41, 64]), &sparsity(x));
    x.sparse_matmul_down(other(x, &[41, 72]), &sparsity(x));
    x.expand_dims(1).gather_matmul(other(x, &[3, WIDTH, 9]), None, Some(&indices(&x.at(1, 0), 3)));
    x.slice(1, 13..).expand_dims(1).gather_matmul(packed(x, &[30, 9, 64]).t(), None, Some(&indices(&x.at(1, 0), 30)));
    attended(x, Attention::new().causal().length(100));
    attended(&x.slice(0, ..x.dim(0).min(3)), Attention::new().mask(&other(x, &[131])));
};

/// It splits each kernel into single workgroups, checks every access, and starts each buffer full of NaN.
fn hostile() -> &'static Device {
    static DEVICE: LazyLock<Device> =
        LazyLock::new(|| with(Options { guarded: true, max_workgroups: Some(1), ..Options::default() }));
    &DEVICE
}

/// The same values, as a view of other memory: transposed, backwards, stepped and off any alignment.
fn disguised(x: &Array) -> Array {
    let stored = x.t().flip(0).repeat(2, 1).pad(1, 3, 0, f32::NAN) * 1;
    stored.eval().unwrap();
    stored.slice_step(1, 3.., 2).flip(0).t()
}

fn sweep(operations: &[Operation]) {
    for (number, (name, operation)) in operations.iter().enumerate() {
        let dtype = [DType::F32, DType::F16][number % 2];
        let [plain, x] = [gpu(), hostile()].map(|device| Rng(3).array(device, &[ROWS, WIDTH]).astype(dtype));
        plain.eval().unwrap();
        let (want, got) = (operation(&plain), operation(&disguised(&x)));
        let got = try_values(&got).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_relative(name, &got, &values(&want), 1e-5 + last_place(1.0, want.dtype()));

        let empty = operation(&x.slice(0, ..0));
        assert!(empty.ndim() == want.ndim() && values(&empty).iter().all(|x| x.is_finite()), "{name}: {empty:?}");
    }
}

#[test]
fn elements() {
    sweep(ELEMENTS);
}

#[test]
fn rows_and_columns() {
    sweep(ROWS_AND_COLUMNS);
}

#[test]
fn products() {
    sweep(PRODUCTS);
}

#[test]
fn a_guarded_device_poisons_what_nothing_wrote() {
    let x = hostile().arange(3) + 1;
    let words = x.astype(DType::U8).to_buffer(wgpu::BufferUsages::COPY_SRC).unwrap();
    assert_eq!(values(&hostile().from_buffer(&words, 0, [3], DType::U8).unwrap()), [1.0, 2.0, 3.0]);
    let sums = x.reshape([3, 1]).broadcast_to([3, 20]).sum(1).astype(DType::U8);
    let words = sums.to_buffer(wgpu::BufferUsages::COPY_SRC).unwrap();
    assert_eq!(values(&hostile().from_buffer(&words, 0, [4], DType::U8).unwrap()), [20.0, 40.0, 60.0, 255.0]);
}
