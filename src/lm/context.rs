//! What the layers of a network know of the sequences in a batch.

use super::state::{Addresses, Kind, Layout, PAGE_SIZE, PageTable, Stored};
use crate::{Array, Attention, DType, Device, INFER};

/// Where the tokens of a batch stand in their sequences, and what the layers remember of earlier ones.
///
/// A layer asks for the state that it needs: keys and values that grow with the sequence, those of a sliding window,
/// or a recurrent state. It must ask for the same shapes, in the same order, whatever the tokens.
pub struct Context {
    dtype: DType,
    positions: Array,
    /// How many tokens the longest sequence has, if there is no cache.
    tokens: usize,
    /// The arrays of state and the places in them. Without these, each sequence starts here and nothing is kept.
    cache: Option<(Vec<Array>, Addresses)>,
    /// The arrays of state that have been asked for.
    layout: Layout,
    hidden_states: Vec<Array>,
}

/// The keys and values that one layer has given to [`Context::remember`].
#[derive(Clone, Debug)]
pub struct Keys {
    keys: Array,
    values: Array,
    settings: Attention,
}

impl Keys {
    /// Causal attention of `queries`, `[batch, heads, tokens, features]`, over all that are remembered.
    ///
    /// `settings` may add a scale, a soft cap or sinks to those that it is given.
    #[track_caller]
    pub fn attend(&self, queries: &Array, settings: impl FnOnce(Attention) -> Attention) -> Array {
        queries.attention(&self.keys, &self.values, &settings(self.settings.clone()))
    }
}

impl Context {
    /// The context of whole sequences of `tokens`, `[batch, tokens]`, that have no cache, as in training.
    #[track_caller]
    pub fn new(tokens: &Array, dtype: DType) -> Self {
        let &[batch, count] = tokens.shape() else { panic!("the tokens {tokens:?} are not [batch, tokens]") };
        let positions = tokens.device().zeros([batch], DType::U32);
        Self { dtype, positions, tokens: count, cache: None, layout: Layout::default(), hidden_states: Vec::new() }
    }

    pub(super) fn cached(tokens: &Array, dtype: DType, state: Vec<Array>, addresses: Addresses) -> Self {
        Self { positions: addresses.positions.clone(), cache: Some((state, addresses)), ..Self::new(tokens, dtype) }
    }

    /// The dtype of what goes into products, and of keys and values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// For each sequence, the u32 position of its first token in this batch.
    pub fn positions(&self) -> &Array {
        &self.positions
    }

    /// For each sequence, whether it has more than `len` tokens in all, as LongRoPE asks. A network has one such `len`.
    ///
    /// When a sequence grows past that, all its state is computed again.
    pub fn is_longer_than(&mut self, len: usize) -> Array {
        self.layout.long_after = Some(len);
        match &self.cache {
            Some((_, addresses)) => addresses.is_long.clone().expect("the network asked before"),
            None => self.device().full(self.positions.shape(), self.tokens > len, DType::Bool),
        }
    }

    /// Adds `keys` and `values`, each `[batch, kv_heads, tokens, features]`, to those of the tokens before.
    ///
    /// With a `window`, a query sees only so many, and older ones are let go.
    #[track_caller]
    pub fn remember(&mut self, keys: &Array, values: &Array, window: Option<usize>) -> Keys {
        let kind = if window.is_some() { Kind::Window } else { Kind::Full };
        self.layout.window = self.layout.window.max(window.unwrap_or(0));
        let [keys, values] = [keys, values].map(|new| {
            let number = self.claim(Stored { kind, heads: new.dim(1), features: new.dim(3), dtype: self.dtype });
            let Some((state, addresses)) = &mut self.cache else { return new.astype(self.dtype) };
            match addresses.table(kind) {
                // Unlike a scatter, this is written by the kernel that computes it.
                Some(table) if table.places.size() == 1 => state[number].update(2, table.places.flatten(), new),
                Some(table) => state[number].update_at(2, &table.places, &new.swap_axes(0, 1).expand_dims(0)),
                None => state[number].update(2, &self.positions, new),
            }
            state[number].clone()
        });
        let settings = window.into_iter().fold(Attention::new().causal(), Attention::window);
        let settings = match self.cache.as_ref().map(|(_, addresses)| addresses.table(kind)) {
            Some(Some(PageTable { pages, lengths, .. })) => settings.pages(pages, PAGE_SIZE).length(lengths),
            Some(None) => settings.length(&self.positions + self.tokens),
            None => settings,
        };
        Keys { keys, values, settings }
    }

    /// Runs `step` on a recurrent state, which is f32 of `[batch, shape...]` and starts as zeros.
    ///
    /// `step` gives the state after this batch's tokens, and a result.
    #[track_caller]
    pub fn recur<T>(&mut self, shape: &[usize], step: impl FnOnce(Array) -> (Array, T)) -> T {
        let (features, shape) = (shape.iter().product(), [self.positions.shape(), shape].concat());
        let number = self.claim(Stored { kind: Kind::Recurrent, heads: 1, features, dtype: DType::F32 });
        let Some((state, addresses)) = &mut self.cache else {
            return step(self.device().zeros(shape, DType::F32)).1;
        };
        let [from, to] = addresses.slots.as_ref().expect("the network asked before");
        let old = self.positions.equal(0).expand_dims(1).select(0.0, state[number].take(from, 2));
        let (new, result) = step(old.reshape(shape));
        state[number].update_at(2, to, &new.reshape([to.size(), INFER]));
        result
    }

    /// Notes the hidden state before a layer, for [`Context::hidden_states`]. It costs nothing unless it is read.
    pub fn record(&mut self, hidden: &Array) {
        self.hidden_states.push(hidden.clone());
    }

    /// What the network has recorded: the input of each of its layers.
    pub fn hidden_states(&self) -> &[Array] {
        &self.hidden_states
    }

    fn device(&self) -> &Device {
        self.positions.device()
    }

    /// The number of the next array of state.
    fn claim(&mut self, stored: Stored) -> usize {
        self.layout.arrays.push(stored);
        self.layout.arrays.len() - 1
    }

    pub(super) fn into_layout(self) -> Layout {
        self.layout
    }

    pub(super) fn into_state(self) -> Vec<Array> {
        self.cache.map(|(state, _)| state).unwrap_or_default()
    }
}
