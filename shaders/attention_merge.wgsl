// Merges the splits of each row of attention, each weighted by how its largest score compares.
//
// A workgroup takes a row and a thread one feature. The host guarantees at most 128 splits.

var<workgroup> peaks: array<f32, 128>;
var<workgroup> totals: array<f32, 128>;
var<workgroup> factors: array<f32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = size::first + group.x;
    let own = min(thread, SPLITS - 1u);
    for (var first = 0u; first < RESULT_DIM; first += 128u) {
        let d = first + thread;
        // All are asked for at once, so that the kernel waits for memory only once.
        var softmax: Softmax;
        var sums: array<f32, SPLITS>;
        if keeps_loads_here(row) {
            softmax = Softmax(fused::load(row, own, RESULT_DIM), fused::load(row, own, RESULT_DIM + 1u));
            @unroll for (var split = 0u; split < SPLITS; split++) {
                sums[split] = fused::load(row, split, min(d, RESULT_DIM - 1u));
            }
        }
        peaks[thread] = softmax.largest;
        workgroupBarrier();
        var largest = LOWEST;
        @unroll for (var split = 0u; split < SPLITS; split++) {
            largest = max(largest, peaks[split]);
        }
        factors[thread] = rescale(&softmax, largest);
        totals[thread] = softmax.total;
        workgroupBarrier();
        var sum = 0.0;
        var total = 0.0;
        @unroll for (var split = 0u; split < SPLITS; split++) {
            sum += factors[split] * sums[split];
            total += totals[split];
        }
        if d < RESULT_DIM { fused::store(row, d, weighted_mean(sum, total)); }
        @if(IS_GRADIENT)
        if d == 0u {
            let two = normalizer(Softmax(largest, total));
            fused::store(row, RESULT_DIM, two.x);
            fused::store(row, RESULT_DIM + 1u, two.y);
        }
    }
}
