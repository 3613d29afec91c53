//! `vmap`, forward mode, Jacobians, `checkpoint` and `associative_scan`.

use crate::common::*;
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{
    Array, Attention, DType, Kernel, Side, Sparsity, Vmap, associative_scan, checkpoint, compile, grad, hessian,
    jacfwd, jacrev, jvp, scan, stack, tree_map, vjp, vmap,
};

type Function = fn(&Array, &Array) -> Array;

/// Functions of two arrays of `[4, 32]`, and whether they have derivatives. Those of `bodies.rs` are not repeated.
fn functions() -> Vec<(&'static str, Function, bool)> {
    fn heads(x: &Array) -> Array {
        x.reshape([1, 2, 4, 16])
    }
    fn choices(x: &Array) -> Array {
        x.slice(1, ..2).argmax(1)
    }
    fn definite(x: &Array) -> Array {
        x.matmul(x.t()) + x.device().eye(4, DType::F32)
    }
    fn doubled(x: &Array) -> Array {
        let source = "@group(0) @binding(0) var<storage> x: array<f32>;
            @group(0) @binding(1) var<storage, read_write> y: array<f32>;
            @compute @workgroup_size(128) fn main(@builtin(local_invocation_index) i: u32) { y[i] = 2 * x[i]; }";
        Kernel::new("doubled", source).unwrap().call(&[x], [(x.shape(), DType::F32)], [128, 1, 1])[0].clone()
    }
    vec![
        ("softmax", |a, b| (a * b).softmax(0).log() + a.logsumexp(..), true),
        ("product of all", |a, b| (a + b).slice(1, ..5).prod(1), true),
        ("running totals", |a, b| a.cummax(1) + (a * b).logcumsumexp(0) + b.cumprod(0), true),
        ("half", |a, b| (a.astype(DType::F16) * 2).astype(DType::F32) * b, true),
        ("matmul", |a, b| a.matmul(b.t()), true),
        ("batched matmul", |a, b| a.reshape([4, 4, 8]).matmul(b.reshape([4, 8, 4])), true),
        ("sort", |a, b| (a + b).sort(1) + a.top_k(1, 0).0, true),
        ("long concatenation", |a, b| stack(&Vec::from_iter((0..20).map(|i| a.at(1, i) * b.at(1, i))), 1), true),
        ("cholesky", |a, b| definite(a).cholesky().matmul(b), true),
        ("solve", |a, b| definite(a).solve(b), true),
        ("attention", |a, b| heads(a).attention(&heads(b), &heads(a), &Attention::new().causal()), true),
        (
            "attention of a length",
            |a, b| heads(a).attention(&heads(b), &heads(b), &Attention::new().length(b.at(1, 0).argmax(0) + 1)),
            true,
        ),
        (
            "experts",
            |a, b| a.reshape([4, 1, 32]).gather_matmul(b.reshape([2, 2, 32]).t(), None, Some(&choices(a))),
            true,
        ),
        ("sparse", |a, b| a.sparse_matmul(b, &Sparsity::new(a.slice(1, ..4))), true),
        ("sparse down", |a, b| a.slice(1, ..4).sparse_matmul_down(b, &Sparsity::new(a.slice(1, 4..8))), true),
        ("compiled", |a, b| compile(|(a, b): (Array, Array)| a.sin() * b).call((a.clone(), b.clone())), true),
        ("gamma", |a, b| Key::new(a.device(), 1).gamma([4, 32], a.abs() + 0.5) * b, true),
        ("search", |a, b| a.at(0, 0).sort(0).searchsorted(b, Side::Left), false),
        ("quantized", |a, b| a.matmul(b.quantize(Format::Q8_0).unwrap().t()), false),
        ("dequantized", |a, b| a.quantize(Format::Q4_0).unwrap().dequantize() + b, false),
        ("kernel", |a, b| doubled(a) + b, false),
        ("keys", |a, b| Key::new(a.device(), 1).fold_in(a.argmax(..)).resample(&b.flatten()), false),
    ]
}

#[test]
fn vmap_of_any_operation_is_that_of_each_lane_whichever_inputs_are_shared() {
    let [a, b] = [1, 2].map(|seed| Rng(seed).array(gpu(), &[3, 4, 32]));
    for (name, function, _) in functions() {
        for axes in [[Some(0), Some(0)], [Some(0), None], [None, Some(0)]] {
            let pick = |x: &Array, axis: Option<isize>, lane: isize| x.at(0, axis.map_or(0, |_| lane));
            let want = stack(&[0, 1, 2].map(|lane| function(&pick(&a, axes[0], lane), &pick(&b, axes[1], lane))), 0);
            let inputs =
                [(&a, axes[0]), (&b, axes[1])].map(|(x, axis)| if axis.is_some() { x.clone() } else { x.at(0, 0) });
            let got = Vmap::new().in_axes(axes).run(inputs, |[a, b]| function(&a, &b));
            assert_eq!(got.shape(), want.shape(), "{name}");
            assert_relative(&format!("{name} over {axes:?}"), &values(&got), &values(&want), 1e-4);
        }
    }
}

#[test]
fn forward_mode_agrees_with_reverse_mode_with_vmap_inside_or_outside() {
    let [x, direction] = [1, 3].map(|seed| [0, 1].map(|more| Rng(seed + more).array(gpu(), &[2, 4, 32])));
    for (name, function, _) in functions().into_iter().filter(|row| row.2) {
        let one = |[a, b]: [Array; 2]| function(&a, &b);
        let (y, tangent) = jvp(x.clone(), direction.clone(), |x| vmap(x, one));
        let weights = Rng(5).array(gpu(), y.shape());
        let outside = vmap((x.clone(), weights.clone()), |(x, weights)| vjp(x, one).1.call(weights));
        let inside = vjp(x.clone(), |x| vmap(x, one)).1.call(weights.clone());
        let along = |[a, b]: &[Array; 2]| values(&(a * &direction[0] + b * &direction[1]).sum(..))[0];
        let terms = tangent * weights;
        let (want, bound) = (values(&terms.sum(..))[0], 1e-3 * values(&terms.square().sum(..).sqrt())[0]);
        assert_within(name, &[along(&outside), along(&inside)], &[want; 2], |_| bound);
    }
}

#[test]
fn axes_follow_the_tree_and_mistakes_are_named() {
    let (x, y) = (gpu().arange(24).reshape([2, 3, 4]), gpu().arange(3));
    let settings = Vmap::new().in_axes((-2, (0, None))).out_axes((-1, None, 0));
    let (sums, same, repeated) =
        settings.run((x.clone(), (y.clone(), y.clone())), |(x, (own, all))| (x + own, all.sum(..), all));
    assert_eq!(values(&sums), values(&(&x + y.expand_dims(1)).swap_axes(1, 2)));
    assert_eq!((values(&same), repeated.shape()), (vec![3.0], &[3, 3][..]));
    assert_eq!(vmap(gpu().zeros([0, 5], DType::F32), |x| scan(x.sum(..), x, |c, x| (c + &x, x)).1).shape(), [0, 5]);

    assert_eq!(panic_message(|| vmap((x.clone(), y.clone()), |(x, _)| x)), "vmap: `x.0` has 2 lanes, and `x.1` has 3");
    assert_eq!(panic_message(|| vmap(y.sum(..), |x| x)), "vmap: `x` is i32[], which has no axis 0");
    assert_eq!(
        panic_message(|| Vmap::new().out_axes(None).run(y.clone(), |y| y)),
        "vmap: `y` depends on the lane, so it needs an axis"
    );
    let message = panic_message(|| Vmap::new().in_axes((0, 0, 0)).run((y.clone(), y.clone()), |(y, _)| y));
    assert_eq!(message, "vmap: `in_axes` has 3 entries, for a tree of 2 parts");
}

#[test]
fn an_array_of_keys_gives_each_lane_its_own_stream() {
    let keys = Key::new(gpu(), 7).split_n(5);
    let draws = vmap(keys.clone(), |key| key.split::<2>()[1].normal([3]));
    assert_eq!(values(&draws), values(&keys.split::<2>()[1].normal([3])));
}

#[test]
fn jacobians_and_hessians_have_the_axes_of_the_result_first() {
    let (w, x) = (Rng(1).array(gpu(), &[2, 3]), Rng(2).array(gpu(), &[3]));
    let layer = |(w, x): (Array, Array)| w.matmul(&x).sin();
    let slopes = w.matmul(&x).cos().expand_dims(1);
    for (by_w, by_x) in [jacfwd((w.clone(), x.clone()), layer), jacrev((w.clone(), x.clone()), layer)] {
        assert_eq!((by_w.shape(), by_x.shape()), (&[2, 2, 3][..], &[2, 3][..]));
        assert_relative("by x", &values(&by_x), &values(&(&slopes * &w)), 1e-5);
        assert_relative(
            "by w",
            &values(&by_w),
            &values(&((gpu().eye(2, DType::F32) * &slopes).expand_dims(2) * &x)),
            1e-5,
        );
    }
    let probabilities = x.softmax(0);
    let want = gpu().eye(3, DType::F32) * &probabilities - probabilities.expand_dims(1) * &probabilities;
    assert_relative("hessian", &values(&hessian(x, |x| x.logsumexp(0))), &values(&want), 1e-5);
}

#[test]
fn a_checkpoint_gives_the_same_gradient_in_less_memory() {
    let [plain, recomputed] = [false, true].map(|recomputes| {
        let gpu = fresh();
        let (up, down) = (Rng(1).array(&gpu, &[16, 256]) / 4, Rng(2).array(&gpu, &[256, 16]) / 16);
        let gradient = grad((Rng(3).array(&gpu, &[200, 16]), down), |(x, down)| {
            let layer = |x: Array| x.matmul(&up).tanh().matmul(&down) + x;
            (0..12).fold(x, |x, _| if recomputes { checkpoint(x, layer) } else { layer(x) }).square().mean(..)
        });
        gpu.eval([&gradient.0, &gradient.1]).unwrap();
        ([values(&gradient.0), values(&gradient.1)].concat(), gpu.memory().peak_bytes)
    });
    assert_relative("gradient", &recomputed.0, &plain.0, 1e-5);
    assert!(2 * recomputed.1 < plain.1, "{} and {} bytes", recomputed.1, plain.1);
}

#[test]
fn an_associative_scan_equals_a_scan_and_so_does_its_gradient() {
    // Affine maps, which do not commute.
    let compose = |(a, b): (Array, Array), (c, d): (Array, Array)| (c.matmul(&a), c.matmul(&b) + d);
    for rows in [0, 1, 2, 7, 20] {
        let maps = (Rng(1).array(gpu(), &[rows, 2, 2]), Rng(2).array(gpu(), &[rows, 2]));
        let in_turn = |maps: (Array, Array)| {
            let identity = (gpu().eye(2, DType::F32), gpu().zeros([2], DType::F32));
            scan(identity, maps, |total, map| (compose(total.clone(), map.clone()), compose(total, map))).1.1
        };
        let at_once = |maps| associative_scan(maps, compose).1;
        assert_relative("totals", &values(&at_once(maps.clone())), &values(&in_turn(maps.clone())), 1e-5);
        let [got, want] = [grad(maps.clone(), |maps| at_once(maps).sum(..)), grad(maps, |maps| in_turn(maps).sum(..))]
            .map(|tree| tree_map(tree, |x| x.flatten()));
        assert_relative(
            "gradient",
            &[values(&got.0), values(&got.1)].concat(),
            &[values(&want.0), values(&want.1)].concat(),
            1e-5,
        );
    }
}
