// Where the keys of attention are stored, which of them a query sees, and what becomes of their scores.
//
// A row is one query of one head. The host guarantees that `valid_keys` is within the keys that are stored, and that
// each entry of the page table names a page that exists.

const KEY_CHUNKS = (DIM + 7u) / 8u;
const VALUE_CHUNKS = (VALUE_DIM + 7u) / 8u;

// One key head of one sequence of the batch. Its keys are stored from `base` on, and the first `valid` of them exist.
struct KeyHead { sequence: u32, base: u32, valid: u32 }

// Key heads are numbered through the whole batch. With pages, all sequences share one store for each head.
fn key_head(number: u32) -> KeyHead {
    let sequence = number / size::kv_heads;
    @if(PAGE_SIZE > 0u) let store = number % size::kv_heads;
    @else let store = number;
    return KeyHead(sequence, store * size::stored_keys, fused::valid_keys(sequence));
}

fn stored_key(head: KeyHead, key: u32) -> u32 {
    @if(PAGE_SIZE > 0u) return head.base + fused::page(head.sequence, key / PAGE_SIZE) * PAGE_SIZE + key % PAGE_SIZE;
    @else return head.base + key;
}

// How many keys there are up to the query's own. The last query is that of the last key.
fn keys_until(head: KeyHead, query: u32) -> u32 { return max(head.valid + query + 1u, size::queries) - size::queries; }

fn first_visible(head: KeyHead, query: u32) -> u32 {
    @if(HAS_WINDOW) return max(keys_until(head, query), size::window) - size::window;
    @else return 0u;
}

fn visible_end(head: KeyHead, query: u32) -> u32 {
    return select(head.valid, min(keys_until(head, query), head.valid), CAUSAL);
}

// The first and the end of the queries that see a `key`. Both are the count of queries for a key that does not exist.
@if(BY_KEYS)
fn queries_that_see(head: KeyHead, key: u32) -> vec2u {
    let first = select(0u, max(key + size::queries, head.valid) - head.valid, CAUSAL);
    @if(HAS_WINDOW) let end = min(max(key + size::window + size::queries, head.valid) - head.valid, size::queries);
    @else let end = size::queries;
    return select(vec2u(size::queries), vec2u(first, end), key < head.valid);
}

fn capped(score: f32) -> f32 {
    @if(IS_CAPPED) return from_bits(size::cap) * ieee_tanh(score / from_bits(size::cap));
    @else return score;
}

// A mask of minus infinity hides a key, whatever its score.
fn with_mask(score: f32, mask: f32) -> f32 {
    @if(MASKED) return select(opaque(opaque(score) + mask), mask, is_infinite(mask) & is_negative(mask));
    @else return score;
}

// Stores column `d` of a row, given its weighted sum over the keys of one split. If there are several, the row's sums
// are stored with its softmax, for `attention_merge.wgsl`.
@if(!BY_KEYS)
fn store_sum(row: u32, split: u32, d: u32, sum_of_keys: f32, softmax_of_keys: Softmax) {
    var sum = sum_of_keys;
    var softmax = softmax_of_keys;
    @if(HAS_SINKS)
    if split == 0u {
        let sink = fused::sink(row / size::queries);
        sum *= rescale(&softmax, max(softmax.largest, sink));
        softmax.total += ieee_exp(sink - softmax.largest);
    }
    fused::store(row, split, d, select(weighted_mean(sum, softmax.total), sum, IS_SPLIT));
    @if(IS_SPLIT || IS_GRADIENT)
    if d == 0u {
        let two = select(normalizer(softmax), vec2f(softmax.largest, softmax.total), IS_SPLIT);
        fused::store(row, split, RESULT_DIM, two.x);
        fused::store(row, split, RESULT_DIM + 1u, two.y);
    }
}
