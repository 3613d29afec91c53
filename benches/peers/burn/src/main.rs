//! Times Burn's wgpu back end on some of lazuli's workloads. One JSON line a result: wall clock, median, after warm-up.
//!
//! `--small` uses the sizes that lazuli's benchmarks give a software adapter.

use burn::backend::Vulkan;
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Distribution, activation};
use std::time::{Duration, Instant};

type Tensor<const D: usize> = burn::tensor::Tensor<Vulkan, D>;

fn report<T>(workload: &str, per: usize, run: impl Fn() -> T) {
    let once = || {
        let start = Instant::now();
        let _kept = run();
        <Vulkan>::sync(&Default::default()).expect("the device works");
        start.elapsed().as_secs_f64() * 1e6 / per as f64
    };
    once();
    let warm_until = Instant::now() + Duration::from_millis(500);
    while Instant::now() < warm_until {
        once();
    }
    let mut times = Vec::from_iter((0..9).map(|_| once()));
    times.sort_by(f64::total_cmp);
    println!(r#"{{"workload": "{workload}", "peer": "burn", "us": {:.1}}}"#, times[4]);
}

fn normal<const D: usize>(shape: [usize; D]) -> Tensor<D> {
    Tensor::random(shape, Distribution::Normal(0.0, 1.0), &Default::default())
}

fn main() {
    let is_small = std::env::args().any(|flag| flag == "--small");
    let sized = |full: usize, small: usize| if is_small { small } else { full };

    // Burn has no loop of its own, so each step is a few operations from the host.
    let (lanes, steps) = (sized(1_000_000, 50_000), 200);
    let x = normal([lanes]);
    report(&format!("scan stacked N={lanes} T={steps}"), 1, || {
        let rows = std::iter::successors(Some(x.clone()), |c| Some((c.clone() * 0.99 + 0.01).tanh()));
        Tensor::stack::<2>(rows.skip(1).take(steps).collect(), 0)
    });

    let size = sized(4096, 192);
    let [a, b] = [(); 2].map(|()| normal([size, size]));
    report(&format!("elementwise chain {size}x{size}"), 10, || {
        [(); 10].map(|()| (a.clone() * b.clone() + 1.0).tanh() * a.clone() - (b.clone() * 0.5).exp())
    });
    report(&format!("softmax {size}x{size}"), 10, || [(); 10].map(|()| activation::softmax(a.clone(), 1)));
    for (name, dtype) in [("torch.float32", DType::F32), ("torch.float16", DType::F16)] {
        let [a, b] = [&a, &b].map(|x| x.clone().cast(dtype));
        report(&format!("gemm {size} {name}"), 10, || [(); 10].map(|()| a.clone().matmul(b.clone().transpose())));
    }
}
