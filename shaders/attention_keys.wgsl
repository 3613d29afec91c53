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

// The score of a key that exists, given the scaled product. A mask of minus infinity hides it, whatever the product.
fn score_of(product: f32, row: u32, key: u32) -> f32 {
    @if(IS_CAPPED) let score = from_bits(size::cap) * ieee_tanh(product / from_bits(size::cap));
    @else let score = product;
    @if(MASKED) {
        let mask = fused::mask(row, key);
        return select(opaque(opaque(score) + mask), mask, is_infinite(mask) & is_negative(mask));
    } @else {
        return score;
    }
}

// Counts the sink of a row among its scores. Gives what the row's sums shrink by.
@if(HAS_SINKS) fn add_sink(softmax: ptr<function, Softmax>, row: u32) -> f32 {
    let sink = fused::sink(row / size::queries);
    let shrink = rescale(softmax, max((*softmax).largest, sink));
    (*softmax).total += ieee_exp(sink - (*softmax).largest);
    return shrink;
}
