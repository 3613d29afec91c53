//! JAX's loops.

use crate::Reference;
use crate::common::*;
use lazuli::{Array, DType, LoopPath, Scan, scan, scan_n, while_loop};

#[test]
fn tanh() {
    let file = Reference::open("scan");
    let (carry, ys) = scan_n(file.get("tanh.x0"), file.size("tanh_steps"), |c| {
        let c = (0.99 * c + 0.01).tanh();
        (c.clone(), c)
    });
    file.relative("tanh.ys", &ys, 1e-5);
    file.relative("tanh.carry", &carry, 1e-5);
}

#[test]
fn rnn() {
    let file = Reference::open("scan");
    let [wx, wh, b, h0, xs] = ["wx", "wh", "b", "h0", "xs"].map(|name| file.get(&format!("rnn.{name}")));
    for case in ["forward", "reverse", "len0", "len1"] {
        let settings = if case == "reverse" { Scan::new().reverse() } else { Scan::new() };
        let xs = xs.slice(0, ..file.get(&format!("rnn.{case}.ys")).dim(0));
        let (carry, ys) = settings.run(h0.clone(), xs, |h, x| {
            let h = (x.matmul(&wx) + h.matmul(&wh) + &b).tanh();
            (h.clone(), h)
        });
        file.relative(&format!("rnn.{case}.ys"), &ys, 1e-5);
        file.relative(&format!("rnn.{case}.carry"), &carry, 1e-5);
    }
}

#[test]
fn several_carries() {
    let file = Reference::open("scan");
    let [a0, b0, xs] = ["a0", "b0", "xs"].map(|name| file.get(&format!("pair.{name}")));
    let check = |case: &str, tolerance: f64, outputs: &[(&str, Array)]| {
        outputs.iter().for_each(|(name, got)| file.relative(&format!("{case}.{name}"), got, tolerance));
    };

    let ((pos, vel, count), (ys, energy)) =
        scan((a0.clone(), b0.clone(), gpu().scalar(0)), xs.clone(), |(pos, vel, count), x| {
            let vel = 0.9 * vel - 0.1 * &pos + x;
            ((&pos + 0.1 * &vel, vel.clone(), count + 1), (pos, vel.square().sum(..)))
        });
    check("tuple", 1e-5, &[("pos", pos), ("vel", vel), ("ys", ys), ("energy", energy)]);
    file.exact("tuple.count", &count);

    let ((a, b), ys) = scan_n((a0.clone(), b0.clone()), file.size("swap_steps"), |(a, b)| ((b, a.clone()), a));
    check("swap", 0.0, &[("a", a), ("b", b), ("ys", ys)]);

    let ((a, b), ys) = scan((a0, b0), xs, |(a, b), x| ((b.clone(), 0.5 * &a - 0.25 * b + x), a));
    check("shift", 1e-5, &[("a", a), ("b", b), ("ys", ys)]);
}

#[test]
fn kalman_as_one_kernel() {
    let file = Reference::open("scan");
    let [f, h, q, r, m0, p0, zs] =
        ["F", "H", "Q", "R", "m0", "P0", "zs"].map(|name| file.get(&format!("kalman.{name}")));
    let (_, (means, covs)) = scan((m0, p0), zs, |(m, p), z| {
        let (m, p) = (f.matmul(m), f.matmul(p).matmul(f.t()) + &q);
        let gain = (h.matmul(&p).matmul(h.t()) + &r).solve(&h.matmul(&p)).t();
        let next = (&m + gain.matmul(z - h.matmul(&m)), (gpu().eye(m.size(), DType::F32) - gain.matmul(&h)).matmul(p));
        (next.clone(), next)
    });
    assert_eq!(gpu().plan([&means]).unwrap().loops(), [LoopPath::Kernel { lanes: 1 }]);
    file.relative("kalman.means", &means, 1e-5);
    file.relative("kalman.covs", &covs, 1e-5);
}

#[test]
fn while_loops() {
    let file = Reference::open("scan");
    for case in ["collatz", "collatz_none"] {
        let start = (file.get(&format!("{case}.start")), gpu().scalar(0));
        let (_, steps) = while_loop(
            start,
            |(n, _)| n.not_equal(1),
            |(n, steps)| ((&n % 2).equal(0).select(n.floor_divide(2), 3 * &n + 1), steps + 1),
        );
        file.exact(&format!("{case}.steps"), &steps);
    }
    let a = file.get("newton.a");
    let is_far = |(x, _): &(Array, Array)| ((x * x - &a).abs() / &a).max(..).greater(1e-3);
    let (x, steps) = while_loop((a.clone(), gpu().scalar(0)), is_far, |(x, steps)| (0.5 * (&x + &a / &x), steps + 1));
    file.relative("newton.x", &x, 1e-5);
    file.exact("newton.steps", &steps);
}
