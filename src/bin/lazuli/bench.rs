//! `lazuli bench`

use crate::model::Running;
use crate::progress::tell;
use indicatif::HumanBytes;
use lazuli::lm::{Cache, Sampling};
use lazuli::{Device, Result};
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    running: Running,
    /// Tokens to read at once
    #[arg(short, long, default_value = "512")]
    prompt_tokens: NonZeroUsize,
    /// Tokens to write one by one
    #[arg(short, long, default_value = "128")]
    new_tokens: NonZeroUsize,
    /// Tokens that are already in the cache
    #[arg(short, long, default_value_t = 0)]
    depth: usize,
    /// Timed runs, after half a second to warm up. The median is reported
    #[arg(short, long, default_value = "5")]
    repetitions: NonZeroUsize,
    /// Also print where the GPU's time goes
    #[arg(long)]
    profile: bool,
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let (path, start) = (arguments.running.source.path()?, Instant::now());
    let device = Device::new()?;
    let model = arguments.running.load(&device, &path)?;
    let (prompt, new, depth, load_s) =
        (arguments.prompt_tokens.get(), arguments.new_tokens.get(), arguments.depth, start.elapsed().as_secs_f64());
    let (longest, context) = (depth.saturating_add(prompt.max(new)), model.context_length());
    anyhow::ensure!(longest <= context, "that makes {longest} tokens, and the model's context holds {context}");
    let tokens: Vec<u32> = (0..longest).map(|i| (i * 7919 % model.vocabulary_size()) as u32).collect();

    // Each run reads its last logits, or each of its tokens, back to the host.
    let prefill = |cache: &mut Cache| model.prefill(cache, &tokens[depth..depth + prompt])?.to_vec::<f32>().map(drop);
    let decode = |cache: &mut Cache, count| {
        model.generate(cache, &tokens[depth..=depth], &Sampling::default(), count)?.try_for_each(|id| id.map(drop))
    };
    decode(&mut model.cache(), 1)?;
    let first_token_s = start.elapsed().as_secs_f64();
    let speed = |count: usize, work: &dyn Fn(&mut Cache) -> Result<()>| {
        let (mut cache, mut seconds) = (model.cache(), Vec::new());
        if depth > 0 {
            model.prefill(&mut cache, &tokens[..depth])?.eval()?;
        }
        let mut warmed = None;
        while seconds.len() < arguments.repetitions.get() {
            let start = Instant::now();
            work(&mut cache)?;
            cache.truncate(depth);
            // The first run compiles, and the GPU then takes a moment to raise its clocks.
            if start > *warmed.get_or_insert(Instant::now() + Duration::from_millis(500)) {
                seconds.push(start.elapsed().as_secs_f64());
            }
        }
        if arguments.profile {
            tell(format!("{}\n", device.profile(|| work(&mut cache))?));
        }
        seconds.sort_by(f64::total_cmp);
        Result::<f64>::Ok(count as f64 / seconds[seconds.len() / 2])
    };
    let (prefill, decode, peak) =
        (speed(prompt, &prefill)?, speed(new, &|cache| decode(cache, new))?, device.memory().peak_bytes);

    let report = if json {
        let report = serde_json::json!({
            "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode, "load_s": load_s, "first_token_s": first_token_s, "peak_bytes": peak,
        });
        report.to_string()
    } else {
        let memory = HumanBytes(peak);
        format!(
            "prefill {prefill:.1} tokens/s\ndecode {decode:.1} tokens/s\nloaded in {load_s:.2} s, first token at {first_token_s:.2} s; peak GPU memory {memory}"
        )
    };
    Ok(writeln!(stdout(), "{report}")?)
}
