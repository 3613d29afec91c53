// A TILE of (key, position) pairs in workgroup memory, and merging two sorted ranges of it.
//
// Each of THREADS threads makes ITEMS consecutive pairs of the result. Of equal keys, those of the left range come first.

alias Items = array<vec2u, ITEMS>;

var<workgroup> tile: array<vec2u, TILE>;

// Where a place is kept. Threads whose places are consecutive, or ITEMS apart, then use different banks. A place past
// the end gives some other pair, so that a thread may read ahead.
fn slot(place: u32) -> u32 { return (place ^ (place / 16u % 16u)) % TILE; }

fn pair_at(place: u32) -> vec2u { return tile[slot(place)]; }
fn set_pair(place: u32, pair: vec2u) { tile[slot(place)] = pair; }

fn set_items(thread: u32, items: Items) {
    @unroll for (var i = 0u; i < ITEMS; i++) { set_pair(thread * ITEMS + i, items[i]); }
}

// The pairs that follow the first `before` in the merge of `start..middle` and `middle..end`.
fn merged(start: u32, middle: u32, end: u32, before: u32) -> Items {
    // A binary search finds how many of those before come from the left.
    var low = max(before, end - middle) - (end - middle);
    var high = min(before, middle - start);
    while low < high {
        let guess = (low + high) / 2u;
        let is_taken = pair_at(start + guess).x <= pair_at(middle + before - guess - 1u).x;
        low = select(low, guess + 1u, is_taken);
        high = select(guess, high, is_taken);
    }

    var left = start + low;
    var right = middle + before - low;
    var left_pair = pair_at(left);
    var right_pair = pair_at(right);
    var items: Items;
    @unroll for (var i = 0u; i < ITEMS; i++) {
        let takes_right = (right < end) & ((left >= middle) | (right_pair.x < left_pair.x));
        items[i] = select(left_pair, right_pair, takes_right);
        let place = select(left, right, takes_right) + 1u;
        let next = pair_at(place);
        left = select(place, left, takes_right);
        right = select(right, place, takes_right);
        left_pair = select(next, left_pair, takes_right);
        right_pair = select(right_pair, next, takes_right);
    }
    return items;
}
