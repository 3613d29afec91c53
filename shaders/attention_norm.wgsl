// The norm of one head's query or new key, and the elementwise work after it, for `attention_own_rows.wgsl`.
//
// A thread makes one feature. Its subgroup lies within one head, and adds up all the terms of that for itself.

const LANE_TERMS = (DIM + LANES - 1u) / LANES;

struct Loaded { of_feature: array<u32, FEATURE_WORDS>, of_terms: array<array<u32, TERM_WORDS>, LANE_TERMS> }

// Asks for all that feature `d` of a `row` takes. One past the last repeats that.
fn load(row: u32, d: u32, lane: u32) -> Loaded {
    var loaded: Loaded;
    @unroll for (var i = 0u; i < LANE_TERMS; i++) {
        loaded.of_terms[i] = fused::load_term(row, min(i * LANES + lane, DIM - 1u));
    }
    loaded.of_feature = fused::load_feature(row, min(d, DIM - 1u));
    return loaded;
}

fn finish(loaded: Loaded, lane: u32) -> f32 {
    var own = 0.0;
    @unroll for (var i = 0u; i < LANE_TERMS; i++) {
        own += select(0.0, fused::term(loaded.of_terms[i]), i * LANES + lane < DIM);
    }
    fused::set_total(lanes::sum(own));
    return fused::feature(loaded.of_feature);
}
