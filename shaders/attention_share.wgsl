// How attention for a few queries is shared among workgroups.
//
// A workgroup takes ROWS queries that share a key head, and one of several splits of the keys. With several, a row's
// sums are stored with its largest score and its total weight, for `attention_merge.wgsl`. The host guarantees that
// `valid_keys()` is within the keys that are stored, and no key past it is used.

const KEY_CHUNKS = (DIM + 7u) / 8u;
const VALUE_CHUNKS = (VALUE_DIM + 7u) / 8u;

struct Share {
    split: u32,
    first_row: u32,
    // The last row that shares the key head. Rows past it repeat it, and are not stored.
    last_row: u32,
    // Where the head's keys are stored, how many of them are valid, and which this workgroup takes.
    base: u32,
    valid: u32,
    start: u32,
    end: u32,
}

// The keys of a split are a multiple of `tile`.
fn share_of(group: u32, tile: u32) -> Share {
    let split = (size::first + group) % size::splits;
    let row_tile = (size::first + group) / size::splits;
    let head = row_tile / size::tiles;
    let first_row = head * size::shared_rows + row_tile % size::tiles * ROWS;
    let last_row = (head + 1u) * size::shared_rows - 1u;
    let valid = fused::valid_keys();
    let len = (valid + tile * size::splits - 1u) / (tile * size::splits) * tile;
    return Share(split, first_row, last_row, head * size::stored_keys, valid, split * len, min((split + 1u) * len, valid));
}

fn row_of(share: Share, r: u32) -> u32 { return min(share.first_row + r, share.last_row); }

// Where a key is stored. One past the end repeats the last.
fn key_row(share: Share, key: u32) -> u32 { return share.base + min(key, max(share.end, 1u) - 1u); }

// The end of those of the workgroup's keys that its row `r` can see.
fn visible_end(share: Share, r: u32) -> u32 {
    let causal_end = max(share.valid + row_of(share, r) % size::queries + 1u, size::queries) - size::queries;
    return select(share.end, min(share.end, causal_end), CAUSAL);
}

// Feature `d` of the scaled query of row `r`, which is 0 past the last.
fn query_feature(share: Share, r: u32, d: u32) -> f32 {
    return select(0.0, fused::query(row_of(share, r), min(d, DIM - 1u)) * from_bits(size::scale), d < DIM);
}

// Stores feature `d` of row `r`, given its weighted `sum`.
fn store_feature(share: Share, r: u32, d: u32, sum: f32, softmax: Softmax) {
    let row = share.first_row + r;
    if row > share.last_row { return; }
    @if(IS_SPLIT) {
        fused::store(row, share.split, d, sum);
        if d == 0u {
            fused::store(row, share.split, VALUE_DIM, softmax.largest);
            fused::store(row, share.split, VALUE_DIM + 1u, softmax.total);
        }
    } @else {
        fused::store(row, share.split, d, weighted_mean(sum, softmax.total));
    }
}
