// How attention for a few queries is shared among workgroups.
//
// A workgroup takes ROWS queries that share a key head, and one of several splits of the keys. No key past the valid
// ones is used.

struct Share {
    split: u32,
    first_row: u32,
    // The last row that shares the key head. Rows past it repeat it, and are not stored.
    last_row: u32,
    head: KeyHead,
    // The keys that this workgroup takes.
    start: u32,
    end: u32,
}

// The splits are a power of two, and the keys of each are a multiple of `tile`.
fn share_of(group: u32, tile: u32) -> Share {
    let split_bits = select(0u, firstTrailingBit(size::splits), IS_SPLIT);
    let row_tile = (size::first + group) >> split_bits;
    let split = size::first + group - (row_tile << split_bits);
    let number = row_tile / size::tiles;
    let first_row = number * size::shared_rows + row_tile % size::tiles * ROWS;
    let last_row = (number + 1u) * size::shared_rows - 1u;
    let head = key_head(number);
    let first = first_visible(head, 0u);
    let len = ((head.valid - first + (tile << split_bits) - 1u) >> split_bits) / tile * tile;
    let start = first + select(0u, split * len, IS_SPLIT);
    return Share(split, first_row, last_row, head, start, min(start + len, head.valid));
}

fn row_of(share: Share, r: u32) -> u32 { return min(share.first_row + r, share.last_row); }

// A key past the end repeats the last.
fn own_key(share: Share, key: u32) -> u32 { return min(key, max(share.end, 1u) - 1u); }
fn key_row(share: Share, key: u32) -> u32 { return stored_key(share.head, own_key(share, key)); }

// The first and the end of those of the workgroup's keys that its row `r` can see.
fn visible_keys(share: Share, r: u32) -> vec2u {
    let query = row_of(share, r) % size::queries;
    return vec2u(first_visible(share.head, query), min(share.end, visible_end(share.head, query)));
}

// Feature `d` of the scaled query of row `r`, which is 0 past the last.
@if(NORMS == 0u)
fn query_feature(share: Share, r: u32, d: u32) -> f32 {
    return select(0.0, fused::query(row_of(share, r), min(d, DIM - 1u)) * from_bits(size::scale), d < DIM);
}

// The score of row `r` and a key, given their scaled product.
fn score_of(share: Share, r: u32, key: u32, product: f32) -> f32 {
    @if(MASKED) return with_mask(capped(product), fused::mask(row_of(share, r), own_key(share, key)));
    @else return capped(product);
}

// Stores feature `d` of row `r`, given its weighted sum.
fn store_feature(share: Share, r: u32, d: u32, sum: f32, softmax: Softmax) {
    if share.first_row + r <= share.last_row { store_sum(share.first_row + r, share.split, d, sum, softmax); }
}
