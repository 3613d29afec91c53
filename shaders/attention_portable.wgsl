// Softmax attention for a few queries, as in decoding, on any adapter. `attention_share.wgsl` deals out the work.
//
// A workgroup takes its keys 32 at a time. Four threads score each key. Then one thread for each row and key weighs it.
// Then sets of KEY_THREADS threads each add some of the weighted values to their own features. ROWS is at most 4.

const SETS = 128u / KEY_THREADS;
const QUARTER_CHUNKS = (KEY_CHUNKS + 3u) / 4u;
alias Keys = array<keys::Chunk, QUARTER_CHUNKS>;
alias Values = array<values::Chunk, 32u / SETS>;
alias Sums = array<array<vec4f, 2>, ROWS>;

var<workgroup> own_queries: array<vec4f, ROWS * 2u * KEY_CHUNKS>;
var<workgroup> quarters: array<f32, ROWS * 128u>;
var<workgroup> tile_scores: array<f32, ROWS * 32u>;
// For each row and key, its weight, and at the end the total of the weights that have been there.
var<workgroup> tile_weights: array<f32, ROWS * 32u>;
// For each row, what the last tile shrank the sums by, and at the end the largest score.
var<workgroup> of_rows: array<f32, ROWS>;
var<workgroup> partial: array<f32, 128u * 9u>;

// A tile's keys and values are loaded a while before they are needed, which hides the wait.
fn fetch_keys(share: Share, start: u32, thread: u32) -> Keys {
    var chunks: Keys;
    @unroll for (var i = 0u; i < QUARTER_CHUNKS; i++) {
        chunks[i] = keys::fetch(key_row(share, start + thread / 4u), min(4u * i + thread % 4u, KEY_CHUNKS - 1u));
    }
    return chunks;
}

fn fetch_values(share: Share, start: u32, thread: u32) -> Values {
    var chunks: Values;
    let c = min(thread % KEY_THREADS, VALUE_CHUNKS - 1u);
    @unroll for (var i = 0u; i < 32u / SETS; i++) {
        chunks[i] = values::fetch(key_row(share, start + i * SETS + thread / KEY_THREADS), c);
    }
    return chunks;
}

fn score_quarters(chunks: Keys, thread: u32) {
    var dots: array<f32, ROWS>;
    @unroll for (var i = 0u; i < QUARTER_CHUNKS; i++) {
        let c = 4u * i + thread % 4u;
        if c < KEY_CHUNKS {
            let key = keys::decode(chunks[i], 1.0);
            @unroll for (var r = 0u; r < ROWS; r++) {
                let at = 2u * (r * KEY_CHUNKS + c);
                dots[r] += dot(key[0], own_queries[at]) + dot(key[1], own_queries[at + 1u]);
            }
        }
    }
    @unroll for (var r = 0u; r < ROWS; r++) {
        quarters[r * 128u + thread] = dots[r];
    }
}

// Turns the quarters of scores into weights. A thread has the same row in every tile, and the same place among its
// keys.
fn weigh_tile(softmax: ptr<function, Softmax>, share: Share, start: u32, thread: u32) {
    let own = min(thread, ROWS * 32u - 1u);
    let key = start + own % 32u;
    var score = quarters[4u * own] + quarters[4u * own + 1u] + quarters[4u * own + 2u] + quarters[4u * own + 3u];
    score = score_of(share, own / 32u, key, score);
    let visible = visible_keys(share, own / 32u);
    score = select(minus_infinity(), score, (key >= visible.x) & (key < visible.y));
    if thread == own { tile_scores[own] = score; }
    workgroupBarrier();
    if thread == own {
        var peak = LOWEST;
        @unroll for (var i = 0u; i < 32u; i++) {
            peak = max(peak, tile_scores[(own & ~31u) + i]);
        }
        let weighed = weigh(softmax, array(score), peak);
        tile_weights[own] = weighed.weights[0];
        if own % 32u == 0u { of_rows[own / 32u] = weighed.shrink; }
    }
    workgroupBarrier();
}

fn add_values(sums: ptr<function, Sums>, chunks: Values, thread: u32) {
    @unroll for (var i = 0u; i < 2u * ROWS; i++) {
        (*sums)[i / 2u][i % 2u] *= of_rows[i / 2u];
    }
    @unroll for (var i = 0u; i < 32u / SETS; i++) {
        let value = values::decode(chunks[i], 1.0);
        @unroll for (var r = 0u; r < ROWS; r++) {
            let weight = tile_weights[r * 32u + i * SETS + thread / KEY_THREADS];
            (*sums)[r][0] = add_weighted((*sums)[r][0], weight, value[0]);
            (*sums)[r][1] = add_weighted((*sums)[r][1], weight, value[1]);
        }
    }
}

// Adds up the sets' `sums` of row `r`.
fn store_row(share: Share, r: u32, sums: array<vec4f, 2>, thread: u32) {
    @unroll for (var i = 0u; i < 8u; i++) {
        partial[thread * 9u + i] = sums[i / 4u][i % 4u];
    }
    workgroupBarrier();
    var softmax = Softmax(of_rows[r], 0.0);
    @unroll for (var i = 0u; i < 32u; i++) {
        softmax.total += tile_weights[r * 32u + i];
    }
    for (var d = thread; d < VALUE_DIM; d += 128u) {
        var sum = 0.0;
        @unroll for (var i = 0u; i < SETS; i++) {
            sum += partial[d + d / 8u + i * KEY_THREADS * 9u];
        }
        store_feature(share, r, d, sum, softmax);
    }
    workgroupBarrier();
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let share = share_of(group.x, 32u);
    var next_keys = fetch_keys(share, share.start, thread);
    var next_values = fetch_values(share, share.start, thread);
    for (var i = thread; i < ROWS * 2u * KEY_CHUNKS && share.start < share.end; i += 128u) {
        var features: vec4f;
        @unroll for (var j = 0u; j < 4u; j++) {
            features[j] = query_feature(share, i / (2u * KEY_CHUNKS), i % (2u * KEY_CHUNKS) * 4u + j);
        }
        own_queries[i] = features;
    }
    workgroupBarrier();

    var softmax = no_scores();
    var sums: Sums;
    for (var start = share.start; start < share.end; start += 32u) {
        score_quarters(next_keys, thread);
        if start + 32u < share.end { next_keys = fetch_keys(share, start + 32u, thread); }
        workgroupBarrier();
        weigh_tile(&softmax, share, start, thread);
        add_values(&sums, next_values, thread);
        if start + 32u < share.end { next_values = fetch_values(share, start + 32u, thread); }
    }

    workgroupBarrier();
    if thread < ROWS * 32u {
        tile_weights[thread] = softmax.total;
        if thread % 32u == 0u { of_rows[thread / 32u] = softmax.largest; }
    }
    for (var r = 0u; r < ROWS; r++) {
        var own = sums[0];
        @unroll for (var other = 1u; other < ROWS; other++) {
            if r == other { own = sums[other]; }
        }
        store_row(share, r, own, thread);
    }
}
