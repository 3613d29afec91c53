//! Grouping texts by length, in batches of few distinct shapes. Each shape is traced and planned once.

use std::cmp::Reverse;

/// A batch of several texts has at most this many tokens, padding included, which bounds the temporaries.
const MAX_BATCH_TOKENS: usize = 8192;
const SHORTEST_ROW: usize = 16;

/// Texts that go through the encoder together, as `[rows, tokens]`.
#[derive(Debug)]
pub struct Batch {
    /// The number of the text in each row. Any rows after these are padding.
    pub texts: Vec<usize>,
    pub rows: usize,
    pub tokens: usize,
}

/// The first of 16, 24, 32, 48, 64, 96 and so on that holds `length`.
fn padded(length: usize) -> usize {
    let length = length.max(SHORTEST_ROW);
    length.next_multiple_of(length.next_power_of_two() / 4)
}

/// Batches for texts of `lengths`, longest first. No row is longer than `max_tokens`.
///
/// A batch has a row for each text that fills more than half of one, rounded up to a power of two. Shorter texts take
/// the rows that this adds.
pub fn batches(lengths: &[usize], max_tokens: usize) -> Vec<Batch> {
    let mut order = Vec::from_iter(0..lengths.len());
    order.sort_by_key(|&text| Reverse(lengths[text]));
    let (mut left, mut batches) = (&order[..], Vec::new());
    while let Some(&longest) = left.first() {
        let tokens = padded(lengths[longest]).min(max_tokens);
        let similar = left.partition_point(|&text| 2 * padded(lengths[text]) > tokens);
        let rows = similar.next_power_of_two().min(1 << (MAX_BATCH_TOKENS / tokens).max(1).ilog2());
        let texts;
        (texts, left) = left.split_at(rows.min(left.len()));
        batches.push(Batch { texts: texts.to_vec(), rows, tokens });
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn many_texts_take_few_shapes_and_little_padding() {
        let lengths = Vec::from_iter((0..20_000).map(|text| 2 + text * 7919 % 249));
        let batches = batches(&lengths, 250);
        let mut texts = Vec::from_iter(batches.iter().flat_map(|batch| batch.texts.iter().copied()));
        texts.sort();
        assert_eq!(texts, Vec::from_iter(0..lengths.len()));
        for Batch { texts, rows, tokens } in &batches {
            assert!(texts.len() <= *rows && rows * tokens <= MAX_BATCH_TOKENS && *tokens <= 250);
            assert!(texts.iter().all(|&text| lengths[text] <= *tokens));
        }
        assert!(HashSet::<_>::from_iter(batches.iter().map(|batch| (batch.rows, batch.tokens))).len() <= 10);
        let computed: usize = batches.iter().map(|batch| batch.rows * batch.tokens).sum();
        assert!(computed * 4 <= lengths.iter().sum::<usize>() * 5);
    }

    #[test]
    fn one_long_text_does_not_pad_the_short_ones() {
        let shapes = batches(&[5, 300, 9, 7], 512).into_iter().map(|batch| (batch.rows, batch.tokens));
        assert_eq!(Vec::from_iter(shapes), [(1, 384), (4, 16)]);
    }
}
