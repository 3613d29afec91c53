// Merges each two neighbouring sorted runs of (key, position) pairs, stably.
//
// A workgroup makes one tile of the output. Two of its threads search the runs for the pairs that belong in it, and all
// of them then merge those in workgroup memory. The host guarantees that two runs are whole tiles.

// The guesses that a search tries at once. It waits for memory once for all of them.
const GUESSES = 7u;

// How many of the first `before` pairs in the merge of `start..middle` and `middle..end` of a row come from the left.
fn taken_from_left(row: u32, start: u32, middle: u32, end: u32, before: u32) -> u32 {
    var low = max(before, end - middle) - (end - middle);
    var high = min(before, middle - start);
    while low < high {
        let first = low;
        let last = high - 1u;
        let step = (last - first) / (GUESSES + 1u) + 1u;
        @unroll for (var i = 1u; i <= GUESSES; i++) {
            let guess = min(first + i * step - 1u, last);
            let is_taken = fused::load(row, start + guess).x <= fused::load(row, middle + before - guess - 1u).x;
            low = select(low, guess + 1u, is_taken);
            high = select(min(high, guess), high, is_taken);
        }
    }
    return low;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = (size::first + group.x) / size::tiles;
    let first = (size::first + group.x) % size::tiles * TILE;
    let count = min(TILE, size::len - first);
    let before = first & (2u * size::run - 1u);
    let start = first - before;
    let middle = min(start + size::run, size::len);
    let end = min(middle + size::run, size::len);

    // The tile may be all of the workgroup's memory, so the two answers pass through it too.
    if thread < 2u { set_pair(thread, vec2u(taken_from_left(row, start, middle, end, before + thread * count))); }
    workgroupBarrier();
    let earlier_lefts = pair_at(0u).x;
    let lefts = pair_at(1u).x - earlier_lefts;
    workgroupBarrier();

    var items: Items;
    @unroll for (var i = 0u; i < ITEMS; i++) {
        let place = min(i * THREADS + thread, count - 1u);
        let source = place + select(middle + before - earlier_lefts - lefts, start + earlier_lefts, place < lefts);
        items[i] = fused::load(row, source);
    }
    @unroll for (var i = 0u; i < ITEMS; i++) { set_pair(i * THREADS + thread, items[i]); }
    workgroupBarrier();
    items = merged(0u, lefts, count, min(thread * ITEMS, count));
    workgroupBarrier();
    set_items(thread, items);
    workgroupBarrier();

    @unroll for (var i = 0u; i < ITEMS; i++) {
        let place = i * THREADS + thread;
        if place < count { fused::store(row, first + place, pair_at(place)); }
    }
}
