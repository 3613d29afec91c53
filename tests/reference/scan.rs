//! JAX's loops.

use crate::Reference;
use crate::common::*;
use lazuli::{Array, Scan, scan, scan_n};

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

    let ((pos, vel, count), (ys, energy)) = scan((a0.clone(), b0.clone(), gpu().scalar(0)), xs.clone(), |(pos, vel, count), x| {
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
