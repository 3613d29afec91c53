// Merges each two neighbouring sorted runs of (key, position) pairs, stably.
//
// A thread makes one pair of the output: a binary search finds how many of the pairs before it come from the left run.

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let i = {{ first }} + id.x;
    if i >= {{ end }} { return; }
    let row = i / {{ len }};
    let position = i % {{ len }};
    let before = position & (2u * {{ run }} - 1u);
    let left = position - before;
    let right = min(left + {{ run }}, {{ len }});
    let lefts = right - left;
    let rights = min({{ run }}, {{ len }} - right);

    var low = max(before, rights) - rights;
    var high = min(before, lefts);
    while low < high {
        let middle = (low + high) / 2u;
        if load(row, left + middle, 0u) <= load(row, right + before - middle - 1u, 0u) { low = middle + 1u; } else { high = middle; }
    }
    var source = right + before - low;
    if low < lefts && (before - low == rights || load(row, left + low, 0u) <= load(row, source, 0u)) { source = left + low; }
    store(row, position, 0u, load(row, source, 0u));
    store(row, position, 1u, load(row, source, 1u));
}
