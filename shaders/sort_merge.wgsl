// Merges each two neighbouring sorted runs of (key, position) pairs, stably.
//
// A thread makes one pair of the output: a binary search finds how many of the pairs before it come from the left run.

fn is_in_order(row: u32, a: u32, b: u32) -> bool { return fused::load(row, a, 0u) <= fused::load(row, b, 0u); }

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let i = size::first + id.x;
    if i >= size::end { return; }
    let row = i / size::len;
    let position = i % size::len;
    let before = position & (2u * size::run - 1u);
    let left = position - before;
    let right = min(left + size::run, size::len);
    let lefts = right - left;
    let rights = min(size::run, size::len - right);

    var low = max(before, rights) - rights;
    var high = min(before, lefts);
    while low < high {
        let middle = (low + high) / 2u;
        if is_in_order(row, left + middle, right + before - middle - 1u) { low = middle + 1u; } else { high = middle; }
    }
    var source = right + before - low;
    if low < lefts && (before - low == rights || is_in_order(row, left + low, source)) { source = left + low; }
    fused::store(row, position, 0u, fused::load(row, source, 0u));
    fused::store(row, position, 1u, fused::load(row, source, 1u));
}
