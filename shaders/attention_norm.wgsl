// The norm of one head's query or new key, and the elementwise work after it, for `attention_subgroups.wgsl`.
//
// A thread makes one feature. Its subgroup lies within one head, and adds up all the terms of that for itself.

// Feature `d` of a `row`, which repeats the last if it is past that.
fn feature(row: u32, d: u32, lane: u32) -> f32 {
    // All is asked for at once, so that the kernel waits for memory only once.
    var loaded: array<u32, LOADED>;
    var own = 0.0;
    if keeps_loads_here(row) {
        loaded = fused::load(row, min(d, DIM - 1u));
        @unroll for (var first = 0u; first < DIM; first += LANES) {
            own += select(0.0, fused::term(row, min(first + lane, DIM - 1u)), first + lane < DIM);
        }
    }
    fused::set_total(lanes::sum(own));
    return fused::from_loaded(loaded);
}
