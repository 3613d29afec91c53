//! What the test binaries share: devices, seeded inputs, comparisons, and CPU references.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod host;
mod record;

use lazuli::{Array, DType, Device, Options, Restriction};
use proptest::test_runner::{Config, RngSeed};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LazyLock, Mutex};

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const DTYPES: [DType; 7] = [DType::F32, DType::F16, DType::BF16, DType::I32, DType::U32, DType::U8, DType::Bool];

/// A carry of this many words fits in no workgroup's memory, so a loop that flips it is replayed.
pub const REPLAYED: usize = 17_000;

/// A device of its own, for a test that counts.
pub fn fresh() -> Device {
    with(Options::default())
}

/// `LAZULI_TEST_LIKE` (`webgpu`, `metal` or `varying`) restricts every device, and `LAZULI_TEST_GUARDED` guards it.
pub fn with(options: Options) -> Device {
    let like = std::env::var("LAZULI_TEST_LIKE").ok().map(|kind| match &*kind {
        "webgpu" => Restriction::WebGpu,
        "metal" => Restriction::Metal,
        "varying" => Restriction::VaryingSubgroups,
        other => panic!("LAZULI_TEST_LIKE is {other}, not webgpu, metal or varying"),
    });
    let guarded = options.guarded || std::env::var_os("LAZULI_TEST_GUARDED").is_some();
    unrestricted(Options { restriction: options.restriction.or(like), guarded, ..options })
}

/// A device of its own with all that the adapter has, for a test of what needs large buffers or many bindings.
pub fn unrestricted(options: Options) -> Device {
    record::start();
    // A profile that the developer has stored would change what tests count.
    Device::with_options(Options { tuning_folder: None, ..options }).unwrap_or_else(|error| panic!("{error}"))
}

/// A device that earlier tests have used, so that it has their compiled shaders. Tests that run at once get one each,
/// since a device does one thing at a time.
pub fn gpu() -> &'static Device {
    static IDLE: Mutex<Vec<&Device>> = Mutex::new(Vec::new());
    struct Loan(&'static Device);
    impl Drop for Loan {
        fn drop(&mut self) {
            IDLE.lock().unwrap().push(self.0);
        }
    }
    thread_local! {
        static LOAN: Loan = {
            let idle = IDLE.lock().unwrap().pop();
            Loan(idle.unwrap_or_else(|| Box::leak(Box::new(fresh()))))
        };
    }
    LOAN.with(|loan| loan.0)
}

/// WebGPU's default limits and no features.
pub fn portable() -> &'static Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| like(Restriction::WebGpu));
    &DEVICE
}

pub fn like(restriction: Restriction) -> Device {
    with(Options { restriction: Some(restriction), ..Options::default() })
}

pub fn unfused() -> &'static Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| with(Options { fuse: false, ..Options::default() }));
    &DEVICE
}

/// A binding limit of 4 KiB, so that small arrays need windows.
pub fn windowed() -> &'static Device {
    static DEVICE: LazyLock<Device> =
        LazyLock::new(|| with(Options { max_binding_bytes: Some(4096), ..Options::default() }));
    &DEVICE
}

/// `count` cases from a fixed seed. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` replace either.
pub fn cases(count: u32) -> Config {
    let default = Config::default();
    Config {
        cases: if std::env::var_os("PROPTEST_CASES").is_some() { default.cases } else { count },
        rng_seed: if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed },
        failure_persistence: None,
        max_shrink_iters: 200,
        ..default
    }
}

/// SplitMix64.
pub struct Rng(pub u64);

impl Rng {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Uniform in -1..1.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| (self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
    }

    pub fn array(&mut self, device: &Device, shape: &[usize]) -> Array {
        device.from_vec(self.floats(shape.iter().product()), shape)
    }

    pub fn permutation(&mut self, len: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..len);
        (1..len).for_each(|i| order.swap(i, self.below(i + 1)));
        order
    }
}

/// The elements of an array of any dtype, read in that dtype.
pub fn try_values(array: &Array) -> lazuli::Result<Vec<f64>> {
    fn read<T: lazuli::Element + Into<f64>>(array: &Array) -> lazuli::Result<Vec<f64>> {
        Ok(array.to_vec::<T>()?.into_iter().map(Into::into).collect())
    }
    match array.dtype() {
        DType::F32 => read::<f32>(array),
        DType::F16 => read::<lazuli::f16>(array),
        DType::BF16 => read::<lazuli::bf16>(array),
        DType::I32 => read::<i32>(array),
        DType::U32 => read::<u32>(array),
        DType::U8 => read::<u8>(array),
        DType::Bool => read::<bool>(array),
        other => unimplemented!("{other}"),
    }
}

#[track_caller]
pub fn values(array: &Array) -> Vec<f64> {
    try_values(array).unwrap_or_else(|error| panic!("{error}"))
}

/// Each element is within its `bound`. NaN and the infinities must match exactly.
#[track_caller]
pub fn assert_within(what: &str, got: &[f64], want: &[f64], bound: impl Fn(usize) -> f64) {
    assert_eq!(got.len(), want.len(), "{what}: lengths");
    for (i, (&got, &want)) in got.iter().zip(want).enumerate() {
        let close = got == want || got.is_nan() && want.is_nan() || want.is_finite() && (got - want).abs() <= bound(i);
        assert!(close, "{what}: element {i} is {got:e}, and should be {want:e} within {:e}", bound(i));
    }
}

#[track_caller]
pub fn assert_exact(what: &str, got: &[f64], want: &[f64]) {
    assert_within(what, got, want, |_| 0.0);
}

/// Within `tolerance` times the largest expected magnitude.
#[track_caller]
pub fn assert_relative(what: &str, got: &[f64], want: &[f64], tolerance: f64) {
    let largest = want.iter().filter(|x| x.is_finite()).fold(0.0, |largest: f64, x| largest.max(x.abs()));
    assert_within(what, got, want, |_| tolerance * largest);
}

/// The spacing of a half type at `x`, and 0 for f32.
pub fn last_place(x: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F16 => (x.abs().log2().floor() - 10.0).max(-24.0).exp2(),
        DType::BF16 => (x.abs().log2().floor() - 7.0).exp2(),
        _ => 0.0,
    }
}

/// The message with which `work` panics.
#[track_caller]
pub fn panic_message<T>(work: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(work)).err().expect("it should have panicked");
    payload.downcast_ref::<String>().cloned().unwrap_or_else(|| payload.downcast_ref::<&str>().unwrap().to_string())
}

/// A copy of `x` after an update in place.
pub fn changed(x: &Array, change: impl FnOnce(&mut Array)) -> Array {
    let mut x = x.clone();
    change(&mut x);
    x
}
