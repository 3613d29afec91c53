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
    pub result: AttentionResult,
}

/// What is computed of attention. A gradient has no sinks or pages, and is not multiplied by the scale.
///
/// It has two more inputs: the output's cotangent, and statistics of each query. The first of those is the product of
/// its cotangent and its output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum AttentionResult {
    #[default]
    Output,
    /// Each row is followed by a shift and a factor, with which `exp(score - shift) * factor` is a probability.
    QueryGradient,
    /// The statistics of a query go on with that shift and that factor.
    KeyGradient,
    /// With the same statistics.
    ValueGradient,
}

impl AttentionResult {
    /// Whether it has a row for each key, and not for each query.
    pub fn is_by_keys(self) -> bool {
        matches!(self, Self::KeyGradient | Self::ValueGradient)
    }

    /// How many products it needs of each query and key: the score, and perhaps that of cotangent and value.
    pub fn products(self) -> usize {
        if matches!(self, Self::QueryGradient | Self::KeyGradient) { 2 } else { 1 }
    }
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
    pub cotangent: Option<&'a T>,
    pub statistics: Option<&'a T>,
}

impl Attention {
    pub fn inputs<'a, T>(&self, inputs: &'a [T]) -> AttentionInputs<'a, T> {
        let [queries, keys, values, lengths, rest @ ..] = inputs else { unreachable!("attention lacks an input") };
        let mut rest = rest.iter();
        let is_gradient = self.result != AttentionResult::Output;
        let [mask, sinks, page_table, cotangent, statistics] =
            [self.masked, self.has_sinks, self.paging.is_some(), is_gradient, is_gradient]
                .map(|exists| exists.then(|| rest.next()).flatten());
        AttentionInputs { queries, keys, values, lengths, mask, sinks, page_table, cotangent, statistics }
    }

    /// The queries of all the heads that share a key head.
    pub fn shared_rows(&self) -> usize {
        self.heads / self.kv_heads * self.queries
    }

    /// The rows of the result for one key head, and the most other rows that they are weighted sums of.
    pub fn own_and_other_rows(&self) -> (usize, usize) {
        if self.result.is_by_keys() {
            (self.keys, self.shared_rows())
        } else {
            (self.shared_rows(), self.visible_keys())
        }
    }

    /// The features of those sums.
    pub fn result_dim(&self) -> usize {
        if self.result.products() == 2 { self.dim } else { self.value_dim }
    }

    /// The numbers in a row of the result.
    pub fn result_width(&self) -> usize {
        self.result_dim() + if self.result == AttentionResult::QueryGradient { 2 } else { 0 }
    }

    /// The keys that each head has room for.
    pub fn stored_keys(&self) -> usize {
        self.paging.map_or(self.keys, |paging| paging.pages as usize * paging.page_size as usize)
    }

    /// How many other rows a row of the result meets on average, if it meets any and all the keys exist.
    pub fn mean_partners(&self) -> usize {
        let seen = self.window.map_or(self.keys, |window| self.keys.min(window as usize));
        // The first queries lack a triangle of the keys that the last one sees.
        let side = if self.causal { (self.queries + seen).saturating_sub(self.keys).min(seen) } else { 0 };
        let queries = if self.causal { self.queries.min(self.keys) } else { self.queries };
        let pairs = queries * seen - side * side / 2;
        match self.result.is_by_keys() {
            true => (self.heads / self.kv_heads * pairs).div_ceil(self.visible_keys()),
            false => pairs.div_ceil(queries.max(1)),
        }
    }

    /// The most keys that the queries of one sequence can see between them.
    pub fn visible_keys(&self) -> usize {
        self.window.map_or(self.keys, |window| self.keys.min(window as usize + self.queries - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_that_meet_nothing_do_not_lower_the_mean() {
        for (queries, keys, window) in [(90, 90, None), (20, 400, Some(30)), (400, 50, None), (200, 200, Some(8))] {
            let sees = |query: usize, key: usize| {
                let age = (query + keys).checked_sub(queries + key);
                age.is_some_and(|age| window.is_none_or(|window| age < window as usize))
            };
            let by_queries = (0..queries).map(|query| (0..keys).filter(|&key| sees(query, key)).count());
            let by_keys = (0..keys).map(|key| 3 * (0..queries).filter(|&query| sees(query, key)).count());
            let all = [
                (AttentionResult::Output, Vec::from_iter(by_queries)),
                (AttentionResult::KeyGradient, by_keys.collect()),
            ];
            for (result, counts) in all {
                let mean = counts.iter().sum::<usize>() / counts.iter().filter(|&&count| count > 0).count();
                let attention = Attention {
                    heads: 3,
                    kv_heads: 1,
                    queries,
                    keys,
                    causal: true,
                    window,
                    result,
                    ..Attention::default()
                };
                assert!(attention.mean_partners().abs_diff(mean) <= 2, "{attention:?} has a mean of {mean}");
            }
        }
    }
}
