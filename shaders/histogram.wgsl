// For one run of the values, how many go to each place, or their sum if it HAS_VALUES, which are integers.
//
// A workgroup takes one SLAB of the places, and has COPIES counters of each in its memory. It adds to them with
// atomics, whose order cannot change a sum of integers. The host guarantees that each place is below `size::places`.

var<workgroup> counters: array<atomic<u32>, SLAB * COPIES>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let run = (size::first + group.x) / size::slabs;
    let first_place = (size::first + group.x) % size::slabs * SLAB;
    for (var i = thread; i < SLAB * COPIES; i += THREADS) { atomicStore(&counters[i], 0u); }
    workgroupBarrier();

    let end = min((run + 1u) * size::run, size::len);
    for (var i = run * size::run + thread; i < end; i += THREADS) {
        @if(HAS_VALUES) let value = bitcast<u32>(fused::value(i));
        @else let value = 1u;
        let place = fused::place(i) - first_place;
        if place < SLAB { atomicAdd(&counters[place * COPIES + thread % COPIES], value); }
    }
    workgroupBarrier();

    for (var place = thread; place < min(SLAB, size::places - first_place); place += THREADS) {
        var total = 0u;
        @unroll for (var copy = 0u; copy < COPIES; copy++) {
            // Each thread starts at another copy, and so in another bank.
            total += atomicLoad(&counters[place * COPIES + (thread + copy) % COPIES]);
        }
        @if(IS_SIGNED) fused::store(run, first_place + place, bitcast<i32>(total));
        @else fused::store(run, first_place + place, total);
    }
}
