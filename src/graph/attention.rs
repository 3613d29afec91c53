//! What an operation of attention computes.

/// Softmax attention of `[batch, heads, queries, dim]` over the first so many of `[batch, kv_heads, keys, dim]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attention {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub dim: usize,
    pub value_dim: usize,
    /// The bits of the f32 that multiplies the scores.
    pub scale: u32,
    /// The bits of the f32 that a `tanh` keeps the scores within.
    pub soft_cap: Option<u32>,
    pub causal: bool,
    /// How many keys a query sees up to its own.
    pub window: Option<u32>,
    /// Whether an input of `[batch, heads, queries, keys]` is added to the scores.
    pub masked: bool,
    /// Whether an input of `[batch, heads]` has one more score for each query, whose value is zero.
    pub has_sinks: bool,
    pub paging: Option<Paging>,
}

/// All sequences have their keys in `[kv_heads, pages, page_size, dim]`. An input of `[batch, keys / page_size]` says
/// which pages are whose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    pub pages: u32,
    pub page_size: u32,
}

/// The inputs of an [`Attention`], by name.
pub struct AttentionInputs<'a, T> {
    pub queries: &'a T,
    pub keys: &'a T,
    pub values: &'a T,
    pub lengths: &'a T,
    pub mask: Option<&'a T>,
    pub sinks: Option<&'a T>,
    pub page_table: Option<&'a T>,
}

impl Attention {
    pub fn inputs<'a, T>(&self, inputs: &'a [T]) -> AttentionInputs<'a, T> {
        let [queries, keys, values, lengths, rest @ ..] = inputs else { unreachable!("attention lacks an input") };
        let mut rest = rest.iter();
        let [mask, sinks, page_table] =
            [self.masked, self.has_sinks, self.paging.is_some()].map(|exists| exists.then(|| rest.next()).flatten());
        AttentionInputs { queries, keys, values, lengths, mask, sinks, page_table }
    }

    /// The keys that each head has room for.
    pub fn stored_keys(&self) -> usize {
        self.paging.map_or(self.keys, |paging| paging.pages as usize * paging.page_size as usize)
    }

    /// The most keys that the queries of one sequence can see between them.
    pub fn visible_keys(&self) -> usize {
        self.window.map_or(self.keys, |window| self.keys.min(window as usize + self.queries - 1))
    }
}
