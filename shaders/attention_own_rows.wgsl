// How a workgroup of `attention_subgroups.wgsl` gets its own rows: its scaled queries, and perhaps a new key.
//
// With NORMS, it makes the queries itself, as `attention_norm.wgsl` describes. With two, it also makes a new key for its
// head. One workgroup stores that key meanwhile, so none uses what it loads from that place.
//
// A thread makes one feature in each of ROUNDS, and the rows pass through workgroup memory.

const HAS_NEW_KEY = NORMS == 2u;
const PADDED_DIM = KEY_THREADS * 8u;
const ROW_THREADS = max(PADDED_DIM, LANES);
const OWN_ROWS = ROWS + select(0u, 1u, HAS_NEW_KEY);
const ROUNDS = (OWN_ROWS * ROW_THREADS + THREADS - 1u) / THREADS;
alias Features = array<vec4f, 2>;

var<workgroup> own_rows: array<f32, OWN_ROWS * PADDED_DIM>;

// The row and the feature that a thread makes in a round.
fn own_place(round: u32, thread: u32) -> vec2u {
    return vec2u((round * THREADS + thread) / ROW_THREADS, (round * THREADS + thread) % ROW_THREADS);
}

fn key_head_of(share: Share) -> u32 { return share.first_row / size::shared_rows; }

// Loading waits for nothing, so that a kernel can ask for its keys before it calls `finish_feature`.
@if(NORMS == 0u) {
    alias OwnLoads = f32;

    fn load_feature(share: Share, place: vec2u, lane: u32) -> f32 { return query_feature(share, place.x, place.y); }
    fn finish_feature(loaded: f32, place: vec2u, lane: u32) -> f32 { return loaded; }
} @else {
    struct OwnLoads { of_query: norms::Loaded, of_key: norms[NORMS - 1u]::Loaded }

    fn load_feature(share: Share, place: vec2u, lane: u32) -> OwnLoads {
        var loaded: OwnLoads;
        if place.x < ROWS { loaded.of_query = norms::load(row_of(share, place.x), place.y, lane); }
        @if(HAS_NEW_KEY) if place.x == ROWS { loaded.of_key = norms[1]::load(key_head_of(share), place.y, lane); }
        return loaded;
    }

    fn finish_feature(loaded: OwnLoads, place: vec2u, lane: u32) -> f32 {
        var feature = 0.0;
        if place.x < ROWS { feature = norms::finish(loaded.of_query, lane) * from_bits(size::scale); }
        @if(HAS_NEW_KEY) if place.x == ROWS { feature = norms[1]::finish(loaded.of_key, lane); }
        return select(0.0, feature, place.y < DIM);
    }
}

fn share_own_rows(loaded: array<OwnLoads, ROUNDS>, thread: u32, lane: u32) {
    @unroll for (var round = 0u; round < ROUNDS; round++) {
        let place = own_place(round, thread);
        let feature = finish_feature(loaded[round], place, lane);
        if place.x < OWN_ROWS && place.y < PADDED_DIM { own_rows[place.x * PADDED_DIM + place.y] = feature; }
    }
    workgroupBarrier();
}

// The eight features of row `r` that a `member` of a set has.
fn own_features(r: u32, member: u32) -> Features {
    var features: Features;
    @unroll for (var i = 0u; i < 8u; i++) { features[i / 4u][i % 4u] = own_rows[r * PADDED_DIM + 8u * member + i]; }
    return features;
}

fn part_of_product(key: Features, query: Features) -> f32 { return dot(key[0], query[0]) + dot(key[1], query[1]); }

@if(HAS_NEW_KEY) {
    fn product_with_new_key(query: Features, member: u32) -> f32 {
        var product = part_of_product(own_features(ROWS, member), query);
        @unroll for (var gap = 1u; gap < KEY_THREADS; gap *= 2u) { product += subgroupShuffleXor(product, gap); }
        return product;
    }

    // The last threads store it, since they have the least to do at the end.
    fn store_new_key(share: Share, place: u32, thread: u32) {
        let c = THREADS - 1u - thread;
        if share.split == 0u && share.first_row % size::shared_rows == 0u && c < KEY_CHUNKS {
            var features: array<f32, 8>;
            @unroll for (var i = 0u; i < 8u; i++) { features[i] = own_rows[ROWS * PADDED_DIM + 8u * c + i]; }
            fused::store_key(key_head_of(share), place, c, features);
        }
    }
}
