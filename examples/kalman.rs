//! Kalman filters follow a thousand targets at once, each in one thread of one kernel, and draw `kalman.svg`.

mod plot;

use lazuli::random::Key;
use lazuli::{Array, DType, Device, scan};
use plot::{Panel, Series, over_time};

const TARGETS: usize = 1000;
const STEPS: usize = 80;

fn main() -> plot::Outcome {
    let gpu = Device::new()?;
    // A state is a column of x, y and their velocities. Only the position is seen.
    let motion = gpu.array(&[1f32, 0., 1., 0., 0., 1., 0., 1., 0., 0., 1., 0., 0., 0., 0., 1.], [4, 4]);
    let (jolt, noise, identity) = (gpu.array(&[0.0f32, 0.0, 0.15, 0.15], [4, 1]), 3.0f32, gpu.eye(4, DType::F32));
    let (sensor, jolt_covariance) = (identity.slice(0, ..2), &identity * jolt.square());

    let start = gpu.array(&[0.0f32, 0.0, 1.0, 0.5], [4, 1]).broadcast_to([TARGETS, 4, 1]);
    let (_, (truth, seen)) = scan(start, Key::new(&gpu, 3).split_n(STEPS), |state, key| {
        let [for_motion, for_sensor] = key.split();
        let state = motion.matmul(state) + &jolt * for_motion.normal([TARGETS, 4, 1]);
        let position = sensor.matmul(&state);
        (state, (position.clone(), position + noise * for_sensor.normal([TARGETS, 2, 1])))
    });
    seen.eval()?;

    let belief = (gpu.zeros([TARGETS, 4, 1], DType::F32), (10 * &identity).broadcast_to([TARGETS, 4, 4]));
    let (_, estimates) = scan(belief, seen.clone(), |(mean, covariance), z| {
        let (mean, covariance) = (motion.matmul(mean), motion.matmul(covariance).matmul(motion.t()) + &jolt_covariance);
        let sensed = sensor.matmul(&covariance);
        let gain = (sensed.matmul(sensor.t()) + noise * noise * gpu.eye(2, DType::F32)).solve(&sensed).t();
        let mean = &mean + gain.matmul(z - sensor.matmul(&mean));
        ((mean.clone(), covariance - gain.matmul(sensed)), sensor.matmul(mean))
    });
    println!("the filter runs as {}", gpu.plan([&estimates])?.loops()[0]);

    let path = |positions: &Array| -> lazuli::Result<plot::Points> {
        Ok(positions.at(1, 0).to_vec::<f32>()?.chunks(2).map(|xy| (xy[0], xy[1])).collect())
    };
    let error = |positions: &Array| (positions - &truth).square().mean([1, 2, 3]).sqrt().to_vec().map(over_time);
    let paths = vec![
        Series::Line("estimate", path(&estimates)?),
        Series::Dots("observations", path(&seen)?),
        Series::Line("truth", path(&truth)?),
    ];
    let errors = vec![Series::Line("estimates", error(&estimates)?), Series::Line("observations", error(&seen)?)];
    plot::draw(
        "kalman.svg",
        &[
            Panel { title: "One target".into(), axes: ["x", "y"], series: paths },
            Panel {
                title: format!("Error over {TARGETS} targets"),
                axes: ["step", "root mean square"],
                series: errors,
            },
        ],
    )
}
