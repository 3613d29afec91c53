//! A stacked scan, a quantized weight and a sparse product, and then the memory going back to zero.

use lazuli::quant::Format;
use lazuli::random::Key;
use lazuli::{Device, Result, Sparsity};

fn show_memory(gpu: &Device, when: &str) {
    let memory = gpu.memory();
    println!("  {when}: {} bytes live, {} pooled, {} nodes", memory.live_bytes, memory.pooled_bytes, memory.nodes);
}

fn work(gpu: &Device) -> Result<()> {
    println!("A scan of 200 steps over 100,000 lanes, with every row kept:");
    let (_, rows) = lazuli::scan_n(gpu.linspace(-1.0, 1.0, 100_000), 200, |c| {
        let c = (0.99 * c + 0.01).tanh();
        (c.clone(), c)
    });
    println!("  it runs as {}", gpu.plan([&rows])?.loops()[0]);
    println!("  lane 0, every 40 steps: {:.3?}", rows.at(1, 0).slice_step(0, .., 40).to_vec::<f32>()?);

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
