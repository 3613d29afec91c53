// A bitonic sort in workgroup memory. A workgroup takes as many runs as fill its tile.

var<workgroup> tile: array<vec2u, TILE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var place = thread; place < TILE; place += THREADS) { tile[place] = load_pair(group.x * TILE + place); }
    workgroupBarrier();

    for (var half = 1u; half < RUN; half *= 2u) {
        for (var gap = half; gap > 0u; gap /= 2u) {
            for (var pair = thread; pair < TILE / 2u; pair += THREADS) {
                let low = 2u * pair - (pair & (gap - 1u));
                let high = low ^ select(gap, 2u * gap - 1u, gap == half);
                let a = tile[low];
                let b = tile[high];
                if a.x > b.x || (a.x == b.x && a.y > b.y) {
                    tile[low] = b;
                    tile[high] = a;
                }
            }
            workgroupBarrier();
        }
    }

    for (var place = thread; place < TILE; place += THREADS) {
        let at = locate(group.x * TILE + place);
        if at.y < size::len { store_pair(at.x, at.y, tile[place]); }
    }
}
