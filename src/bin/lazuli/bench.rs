//! `lazuli bench`

use crate::model::Running;
use crate::progress::tell;
use indicatif::HumanBytes;
use lazuli::lm::{Batch, Cache, Event, Model, Request, Sampling};
use lazuli::{Device, Result};
use std::io::{Write, stdout};
use std::num::{NonZeroU16, NonZeroUsize};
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
    /// Decode so many sequences together, each after a prompt of its own, and report their tokens in total
    #[arg(long)]
    batch: Option<NonZeroU16>,
    /// Timed runs, after a second to warm up. The median is reported
    #[arg(short, long, default_value = "5")]
    repetitions: NonZeroUsize,
    /// Also print where the GPU's time goes
    #[arg(long)]
    profile: bool,
}

/// The median of the times that `run` gives. It is run for a second first.
fn median_seconds(repetitions: usize, mut run: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let (mut seconds, mut warmed) = (Vec::new(), None);
    while seconds.len() < repetitions {
        let (start, time) = (Instant::now(), run()?);
        // The first run compiles, and the GPU then takes a moment to raise its clocks.
        if start > *warmed.get_or_insert(Instant::now() + Duration::from_secs(1)) {
            seconds.push(time.as_secs_f64());
        }
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[seconds.len() / 2])
}

/// Takes a step, and gives the number of its tokens.
fn step(batch: &mut Batch) -> Result<usize> {
    batch.step().into_iter().try_fold(0, |tokens, (_, event)| match event {
        Event::Finished(finished) => finished.reason.map(|_| tokens),
        event => Ok(tokens + usize::from(matches!(event, Event::Token(_)))),
    })
}

/// The tokens a second of `count` sequences together, which share no prefix, from the step when all have begun.
fn batch_speed(model: &Model, arguments: &Arguments, count: usize) -> Result<f64> {
    let (len, new) = (arguments.depth + arguments.prompt_tokens.get(), arguments.new_tokens.get());
    let prompt =
        |number: usize| Vec::from_iter((0..len).map(|i| ((number + i * 7919) % model.vocabulary_size()) as u32));
    let read = |number| {
        let mut session = model.session();
        session.prefill(&prompt(number))?.eval().map(|()| session)
    };
    let sessions = (0..count).map(read).collect::<Result<Vec<_>>>()?;
    let begun = || {
        let mut batch = Batch::new().max_sequences(count);
        for session in &sessions {
            batch.add(session.fork(), Request { ignore_end: true, ..Request::new(&[0]) })?;
        }
        while step(&mut batch)? < count && !batch.is_empty() {}
        Result::<Batch>::Ok(batch)
    };
    let decode = |batch: &mut Batch| (0..new).try_for_each(|_| step(batch).map(drop));
    let seconds = median_seconds(arguments.repetitions.get(), || {
        let (mut batch, start) = (begun()?, Instant::now());
        decode(&mut batch).map(|()| start.elapsed())
    })?;
    if arguments.profile {
        let mut batch = begun()?;
        tell(format!("{}\n", model.device().profile(|| decode(&mut batch))?));
    }
    Ok((count * new) as f64 / seconds)
}

pub fn run(arguments: &Arguments, json: bool) -> anyhow::Result<()> {
    let device = Device::new()?;
    let (path, start) = (arguments.running.path(&device)?, Instant::now());
    let model = arguments.running.load(&device, &path, None)?;
    let (prompt, new, depth, load_s) =
        (arguments.prompt_tokens.get(), arguments.new_tokens.get(), arguments.depth, start.elapsed().as_secs_f64());
    // The first sequences of a batch decode while the last are being added.
    let batch = arguments.batch.map(|count| usize::from(count.get()));
    let added = batch.map_or(prompt.max(new), |count| prompt.saturating_add(new).saturating_add(count + 2));
    let (longest, context) = (depth.saturating_add(added), model.context_length());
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
        let mut cache = model.cache();
        if depth > 0 {
            model.prefill(&mut cache, &tokens[..depth])?.eval()?;
        }
        let seconds = median_seconds(arguments.repetitions.get(), || {
            let start = Instant::now();
            work(&mut cache)?;
            cache.truncate(depth);
            Ok(start.elapsed())
        })?;
        if arguments.profile {
            tell(format!("{}\n", device.profile(|| work(&mut cache))?));
        }
        Result::<f64>::Ok(count as f64 / seconds)
    };
    let prefill = speed(prompt, &prefill)?;
    let decode =
        batch.map_or_else(|| speed(new, &|cache| decode(cache, new)), |count| batch_speed(&model, arguments, count))?;
    let peak = device.memory().peak_bytes;

    let report = if json {
        let report = serde_json::json!({
            "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode, "load_s": load_s,
            "first_token_s": first_token_s, "peak_bytes": peak,
        });
        report.to_string()
    } else {
        let memory = HumanBytes(peak);
        format!(
            "prefill {prefill:.1} tokens/s\ndecode {decode:.1} tokens/s\n\
             loaded in {load_s:.2} s, first token at {first_token_s:.2} s; peak GPU memory {memory}"
        )
    };
    Ok(writeln!(stdout(), "{report}")?)
}
