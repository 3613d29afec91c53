// Sorts by counting, for each key, those that come before it. That is more work than merging, but it is spread over
// many workgroups and has two barriers. A workgroup ranks TILE keys, with several threads for each.

const HELPERS = THREADS / TILE;
const LOADED = max(RUN, TILE);
const ROUNDS = (LOADED + THREADS - 1u) / THREADS;
// The keys that a thread compares in one trip of its loop.
const STEP = max(min(RUN / HELPERS, 16u), 1u);

var<workgroup> keys: array<u32, LOADED>;
var<workgroup> counts: array<u32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let place = group.x * TILE + thread % TILE;
    var loaded: array<u32, ROUNDS>;
    @unroll for (var i = 0u; i < ROUNDS; i++) {
        if i * THREADS + thread < LOADED { loaded[i] = load_pair(locate(place / LOADED * LOADED + i * THREADS + thread)).x; }
    }
    @unroll for (var i = 0u; i < ROUNDS; i++) {
        if i * THREADS + thread < LOADED { keys[i * THREADS + thread] = loaded[i]; }
    }
    workgroupBarrier();

    let own = place % LOADED;
    let key = keys[own];
    let start = own / RUN * RUN;
    var count = 0u;
    for (var i = start + thread / TILE * STEP; i < start + RUN; i += HELPERS * STEP) {
        @unroll for (var j = 0u; j < STEP; j++) {
            count += u32((keys[i + j] < key) | ((keys[i + j] == key) & (i + j < own)));
        }
    }
    counts[thread] = count;
    workgroupBarrier();

    let at = locate(place);
    if thread < TILE && at.y < size::len {
        var position = at.y / RUN * RUN;
        @unroll for (var helper = 0u; helper < HELPERS; helper++) {
            position += counts[helper * TILE + thread];
        }
        fused::store(at.x, position, vec2u(key, at.y));
    }
}
