//! A stacked scan, a sampler, a quantized weight and a sparse product, and then the memory going back to zero.

#[path = "statistics/convergence.rs"]
mod convergence;
#[path = "statistics/eight_schools.rs"]
mod eight_schools;
#[path = "statistics/nuts.rs"]
mod nuts;

use convergence::Estimate;
use eight_schools::DIMENSIONS;
use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Device, Result, Sparsity, scan, stack, vmap};
use nuts::{Nuts, State};

fn show_memory(gpu: &Device, when: &str) {
    let memory = gpu.memory();
    println!("  {when}: {} bytes live, {} pooled, {} nodes", memory.live_bytes, memory.pooled_bytes, memory.nodes);
}

/// The step size and the masses are fixed here. `nuts.rs` tunes them.
fn sample(gpu: &Device) -> Result<()> {
    let (chains, warm_up, kept) = (32, 100, 400);
    println!("The No-U-Turn sampler on eight schools, with {chains} chains of {kept} draws:");
    let log_density = eight_schools::log_density(gpu);
    let inverse_mass = gpu.array(&[10f32, 1., 1., 1., 1., 1., 1., 1., 1., 1.], [DIMENSIONS]);
    let nuts = Nuts { log_density: &log_density, step_size: gpu.scalar(0.3f32), inverse_mass };
    let (draws, diagnostics) = vmap(Key::new(gpu, 0).split_n(chains), |key: Key| {
        let [for_start, for_transitions] = key.split();
        let start = State::new(for_start.normal([DIMENSIONS]), &log_density);
        let (_, records) = scan(start, for_transitions.split_n(warm_up + kept), |state, key| {
            let (state, diagnostics) = nuts.transition(state, &key);
            let draw = stack(&[state.position.at(0, 0), state.position.at(0, 1).exp()], 0);
            (state, (draw, diagnostics))
        });
        records
    });
    let outputs = [&draws, &diagnostics.acceptance];
    println!("  it runs as {}", gpu.plan(outputs)?.loops()[0]);
    gpu.eval(outputs)?;
    println!("  its mean acceptance is {:.2}", diagnostics.acceptance.mean(..).item::<f32>()?);
    convergence::print_table(&["  mu", "  tau"], &Estimate::of_each(&draws.slice(1, warm_up..))?);
    println!("  NumPyro's means, from a million draws, are 4.39 and 3.60");
    Ok(())
}

fn work(gpu: &Device) -> Result<()> {
    println!("A scan of 200 steps over 100,000 lanes, with every row kept:");
    let (_, rows) = lazuli::scan_n(gpu.linspace(-1.0, 1.0, 100_000), 200, |c| {
        let c = (0.99 * c + 0.01).tanh();
        (c.clone(), c)
    });
    println!("  it runs as {}", gpu.plan([&rows])?.loops()[0]);
    println!("  lane 0, every 40 steps: {:.3?}", rows.at(1, 0).slice_step(0, .., 40).to_vec::<f32>()?);

    sample(gpu)?;

    println!("A 4,096 x 1,024 weight in Q4_0:");
    let [for_weights, for_input, for_scores] = Key::new(gpu, 0).split();
    let weights = for_weights.normal([4096, 1024]) / 32;
    let packed = weights.quantize(Format::Q4_0)?;
    let error = ((packed.dequantize() - &weights).square().mean(..) / weights.square().mean(..)).sqrt();
    println!("  4.5 bits a value, with a relative error of {:.3}", error.item::<f32>()?);

    println!("Its product with a vector, for the tenth of the rows that score best:");
    let (x, scores) = (for_input.normal([1024]), for_scores.uniform([4096]) - 0.9);
    let sparse = x.sparse_matmul(&packed, &Sparsity::new(scores.clone()));
    let masked = scores.less(0).select(0, x.matmul(packed.t()));
    println!("  {} of 4,096 rows were computed", sparse.not_equal(0).sum(..).item::<i32>()?);
    println!("  they differ from the dense product by at most {:e}", (sparse - masked).abs().max(..).item::<f32>()?);

    println!("Memory:");
    show_memory(gpu, "with all of that held");
    Ok(())
}

fn main() -> Result<()> {
    let gpu = Device::new()?;
    println!("On {} ({}).", gpu.adapter().name, gpu.adapter().backend);
    work(&gpu)?;
    show_memory(&gpu, "after dropping it");
    gpu.trim()?;
    show_memory(&gpu, "after trim()");
    let memory = gpu.memory();
    assert_eq!((memory.live_bytes, memory.pooled_bytes, memory.nodes), (0, 0, 0));
    Ok(())
}
