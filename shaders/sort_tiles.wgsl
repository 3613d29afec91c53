// A stable merge sort in workgroup memory. A workgroup takes as many runs as fill its tile.
//
// Each thread sorts its own items in registers. Then neighbouring sorted ranges are merged, until they are whole runs.

fn locate_in_tile(number: u32, place: u32) -> vec2u {
    @if(RUN == TILE) return locate(number * TILE) + vec2u(0u, place);
    @else return locate(number * TILE + place);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    var items: Items;
    @unroll for (var i = 0u; i < ITEMS; i++) { items[i] = load_pair(locate_in_tile(group.x, i * THREADS + thread)); }
    @unroll for (var i = 0u; i < ITEMS; i++) { set_pair(i * THREADS + thread, items[i]); }
    workgroupBarrier();

    let own = thread * ITEMS;
    // Padding comes last, so a thread that starts with nothing else never has anything else.
    let has_work = locate_in_tile(group.x, own).y < size::len;
    if has_work {
        @unroll for (var i = 0u; i < ITEMS; i++) { items[i] = pair_at(own + i); }
        // Odd-even transposition exchanges only neighbours, so it is stable.
        @unroll for (var round = 0u; round < min(ITEMS, RUN); round++) {
            @unroll for (var i = round % 2u; i + 1u < ITEMS; i += 2u) {
                @if((i + 1u) % RUN != 0u) {
                    let a = items[i];
                    let b = items[i + 1u];
                    items[i] = select(a, b, b.x < a.x);
                    items[i + 1u] = select(b, a, b.x < a.x);
                }
            }
        }
        set_items(thread, items);
    }
    workgroupBarrier();

    let longest = min(RUN, size::len - locate_in_tile(group.x, 0u).y);
    for (var sorted = ITEMS; sorted < longest; sorted *= 2u) {
        let before = own & (2u * sorted - 1u);
        let start = own - before;
        if has_work { items = merged(start, start + sorted, start + 2u * sorted, before); }
        workgroupBarrier();
        if has_work { set_items(thread, items); }
        workgroupBarrier();
    }

    @unroll for (var i = 0u; i < ITEMS; i++) {
        let at = locate_in_tile(group.x, i * THREADS + thread);
        if at.y < size::len { fused::store(at.x, at.y, pair_at(i * THREADS + thread)); }
    }
}
