//! Running the network on one window: its language, and its tokens one after another.

use super::network::{Encoded, Network};
use super::rules::{History, NOT_FINITE, Rules, likeliest};
use crate::nn::KvCache;
use crate::{Array, Compiled, DType, Device, Error, Pending, Result, compile, tree};
use std::sync::Arc;

/// What one step of the decoder hands to the next. It stays on the GPU.
#[derive(Clone)]
struct State {
    /// The token that the step chose.
    token: Array,
    /// There is none without timestamps.
    history: Option<History>,
    caches: Vec<KvCache>,
}
tree!(State { token, history, caches });

/// A network and its rules, compiled.
pub struct Decoding {
    device: Device,
    rules: Rules,
    encode: Compiled<Array, Encoded>,
    /// From a prompt to the logits after it, and new caches that hold it.
    prefill: Compiled<(Array, Encoded), (Array, Vec<KvCache>)>,
    /// Takes a state, and how many tokens its caches hold.
    step: Compiled<(State, Array, Encoded), State>,
}

fn checked(token: i32) -> Result<u32> {
    if token == NOT_FINITE {
        let cause = "the model's logits are not finite: its weights are damaged, or it needs f32 activations";
        return Err(Error::Invalid(cause.into()));
    }
    Ok(token as u32)
}

impl Decoding {
    pub fn new(device: &Device, network: Network, rules: Rules, dtype: DType) -> Self {
        let for_step = Arc::new(network);
        let (for_encoder, for_prompt) = (for_step.clone(), for_step.clone());
        Self {
            device: device.clone(),
            rules: rules.clone(),
            encode: compile(move |window: Array| for_encoder.encode(&window, dtype)),
            prefill: compile(move |(prompt, audio): (Array, Encoded)| {
                let mut caches = for_prompt.caches(dtype);
                (for_prompt.decode(&prompt, &prompt.device().scalar(0), &mut caches, &audio), caches)
            }),
            step: compile(move |(State { token, history, mut caches }, position, audio): (State, Array, Encoded)| {
                let logits = for_step.decode(&token.maximum(0).reshape([1]), &position, &mut caches, &audio);
                let (token, history) = rules.next(&logits, &token, history);
                State { token, history, caches }
            }),
        }
    }

    /// Submits the encoder's work on a window of the spectrogram.
    pub fn encode(&self, window: Array) -> Result<Encoded> {
        let audio = self.encode.call(window);
        self.device.eval_async(audio.iter().flat_map(|(keys, values)| [keys, values]))?;
        Ok(audio)
    }

    fn prefill(&self, audio: &Encoded, prompt: &[u32]) -> (Array, Vec<KvCache>) {
        self.prefill.call((self.device.array(prompt, [prompt.len()]), audio.clone()))
    }

    /// The likeliest of `candidates` to follow `prompt`.
    pub fn choose_among(&self, audio: &Encoded, prompt: &[u32], candidates: &[u32]) -> Result<u32> {
        let scores = self.prefill(audio, prompt).0.take(&self.device.array(candidates, [candidates.len()]), 0);
        Ok(candidates[checked(likeliest(&scores).item()?)? as usize])
    }

    /// Up to `limit` tokens that follow `prompt`. They stop before `end`.
    pub fn generate(
        &self,
        audio: &Encoded,
        prompt: &[u32],
        timestamps: bool,
        end: u32,
        limit: usize,
    ) -> Result<Vec<u32>> {
        let first = {
            let (logits, caches) = self.prefill(audio, prompt);
            let (token, history) = self.rules.first(&logits, timestamps);
            State { token, history, caches }
        };
        let (mut tokens, mut next) = (Vec::new(), Some(submit(first)?));
        while let Some((state, reading)) = next.take() {
            // The following token is submitted before this one is read, so the GPU never waits for the host.
            if tokens.len() + 1 < limit {
                let position = self.device.scalar((prompt.len() + tokens.len()) as i32);
                let state = self.step.call((state, position, audio.clone()));
                next = Some(submit(state)?);
            }
            match checked(reading.wait()?[0])? {
                token if token == end => break,
                token => tokens.push(token),
            }
        }
        Ok(tokens)
    }
}

/// Starts the work for a state, and the reading of its token.
fn submit(state: State) -> Result<(State, Pending<Vec<i32>>)> {
    let reading = state.token.to_vec_async()?;
    Ok((state, reading))
}
