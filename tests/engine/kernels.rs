//! Users' own shaders.

use crate::common::*;
use lazuli::{Array, DType, Error, Kernel, custom_vjp, grad, scan};

/// Counts each value of `x` in its bin and sums `x`, with no check of its own on the bin.
const HISTOGRAM: &str = "
@group(0) @binding(0) var<storage, read_write> counts: array<atomic<i32>>;
@group(0) @binding(1) var<storage> x: array<i32>;
@group(0) @binding(2) var<storage, read_write> total: atomic<i32>;
var<workgroup> sum: atomic<i32>;

@compute @workgroup_size(32)
fn count(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    if id.x < arrayLength(&x) {
        atomicAdd(&counts[x[id.x]], 1);
        atomicAdd(&sum, x[id.x]);
    }
    workgroupBarrier();
    if thread == 0 { atomicAdd(&total, atomicLoad(&sum)); }
}";

fn histogram(x: &Array, bins: usize) -> [Array; 2] {
    let outputs = [(&[bins][..], DType::I32), (&[], DType::I32)];
    Kernel::new("histogram", HISTOGRAM).unwrap().call(&[x], outputs, [x.size(), 1, 1])
}

fn outer(a: &Array, b: &Array) -> Array {
    let source = "
        @group(0) @binding(0) var<storage> a: array<f32>;
        @group(0) @binding(1) var<storage> b: array<f32>;
        @group(0) @binding(2) var<storage, read_write> out: array<f32>;
        @compute @workgroup_size(4, 2)
        fn main(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&b) && id.y < arrayLength(&a) { out[id.y * arrayLength(&b) + id.x] = a[id.y] * b[id.x]; }
        }";
    let outputs = [(&[a.size(), b.size()][..], DType::F32)];
    let [out] = Kernel::new("outer", source).unwrap().call(&[a, b], outputs, [b.size(), a.size(), 1]);
    out
}

#[test]
fn they_take_views_and_scalars_and_run_in_loops() {
    for gpu in [gpu(), portable(), unfused()] {
        let x = Rng(1).array(gpu, &[5, 3]);
        let (a, b) = (x.t().at(0, 1), x.exp().flatten());
        assert_eq!(values(&outer(&a, &b)), values(&(a.expand_dims(1) * &b)));
        assert_eq!(values(&outer(&b, &b).sum(0)), values(&(b.expand_dims(1) * &b).sum(0)));
        let looped = |product: fn(&Array, &Array) -> Array| {
            scan(x.at(0, 0), a.clone(), |c, gain| (product(&gain, &c).flatten() + 1, c)).1
        };
        assert_relative("rows", &values(&looped(outer)), &values(&looped(|gain, c| gain * c)), 1e-6);
        assert_eq!(outer(&a.slice(0, ..0), &b).shape(), [0, 15]);
    }
}

#[test]
fn they_start_from_zeros_and_repeat_without_creating_anything() {
    let (gpu, mut created) = (fresh(), Vec::new());
    for round in 0..20 {
        let [counts, total] = histogram(&((gpu.arange(100) + round) % 4), 5);
        assert_eq!(counts.to_vec::<i32>(), Ok(vec![25, 25, 25, 25, 0]));
        assert_eq!(total.item::<i32>(), Ok(150));
        let [_, total] = histogram(&gpu.arange(3), 3);
        assert_eq!((total + 1).item::<i32>(), Ok(4));
        created.push(gpu.counters().created());
    }
    assert_eq!((created[2], gpu.memory().nodes, gpu.memory().live_bytes), (created[19], 0, 0));
}

#[test]
fn a_stray_write_reaches_no_other_array() {
    let gpu = fresh();
    let neighbours = Vec::from_iter((0..8).map(|_| gpu.arange(64) * 1));
    gpu.eval(&neighbours).unwrap();
    let [counts, _] = histogram(&(gpu.arange(100_000) - 50_000), 3);
    assert_eq!(counts.to_vec::<i32>().unwrap()[1], 1);
    neighbours.iter().for_each(|x| assert_eq!(x.to_vec::<i32>().unwrap(), Vec::from_iter(0..64)));
}

#[test]
fn errors_point_at_the_users_line() {
    let error = |from, to| Kernel::new("mine.wgsl", &HISTOGRAM.replace(from, to)).unwrap_err().to_string();
    for (error, place, cause) in [
        (error("(&sum, x[id.x]);", "(&sum, y);"), "mine.wgsl:11:", "atomicAdd(&sum, y);"),
        (error("workgroupBarrier();", "x[0] = 1;"), "mine.wgsl:13:", "x[0] = 1;"),
        (error("@binding(2)", "@binding(7)"), "mine.wgsl:4:", "`total` must be @group(0) @binding(2)"),
        (
            error(
                "@compute @workgroup_size(32)",
                "@compute @workgroup_size(1) fn other() {}\n@compute @workgroup_size(32)",
            ),
            "mine.wgsl",
            "one @compute entry point",
        ),
    ] {
        assert!(error.contains(place) && error.contains(cause), "{error}");
    }
}

#[test]
fn mistakes_and_limits_are_named_and_leave_the_device_usable() {
    let (gpu, kernel) = (portable(), Kernel::new("histogram", HISTOGRAM).unwrap());
    let (x, outputs) = (gpu.arange(4), [(&[4][..], DType::I32), (&[], DType::I32)]);
    assert_eq!(panic_message(|| histogram(&(&x * 0.5), 4)), "histogram: `x` holds i32, and was given f32[4]");
    assert_eq!(panic_message(|| histogram(&x, 0)), "histogram: `counts` takes at least 4 bytes, and was given i32[0]");
    let message = panic_message(|| kernel.call(&[&x, &x], outputs, [4, 1, 1]));
    assert_eq!(message, "histogram: its inputs and outputs number (1, 2), and it was given (2, 2)");

    let error = kernel.call(&[&x], outputs, [1, 70_000, 1])[0].eval();
    assert_eq!(
        error,
        Err(Error::Limit("`histogram` needs 70000 workgroups along one axis, and a kernel can have 65535".into()))
    );
    assert!(matches!(histogram(&windowed().arange(2000), 2000)[0].eval(), Err(Error::Limit(_))));
    let wide = Kernel::new("wide", &HISTOGRAM.replace("size(32)", "size(512)")).unwrap();
    assert!(matches!(wide.call(&[&x], outputs, [4, 1, 1])[0].eval(), Err(Error::Device(_))));
    let lacking = Kernel::new("lacking", &format!("enable f16;{HISTOGRAM}")).unwrap().call(&[&x], outputs, [4, 1, 1]);
    assert!(lacking[0].eval().is_err_and(|error| error.to_string().contains("enable f16")));
    assert_eq!(histogram(&x, 4)[1].item::<i32>(), Ok(6));
}

#[test]
fn they_have_only_the_gradient_that_they_are_given() {
    let x = gpu().array(&[1.0f32, 2.0], [2]);
    assert!(
        panic_message(|| grad(x.clone(), |x| outer(&x, &x).sum(..))).contains("the kernel `outer` has no gradient")
    );
    let bits = |x: Array| histogram(&x.bitcast(DType::I32), 1)[1].bitcast(DType::F32);
    assert!(panic_message(|| grad(x.clone(), bits)).contains("`bitcast` has no gradient"));
    let square = |x: Array| custom_vjp(x, |x| outer(&x, &x), |x, _, g| (&g + g.t()).matmul(x));
    assert_eq!(values(&grad(x, |x| square(x).sum(..))), [6.0, 6.0]);
}
