// Softmax attention for many queries, as in reading a prompt, without storing the scores.
//
// A workgroup takes 64 queries of one head, and walks the keys that they can see, 64 at a time. Each of its 16 x 16
// threads scores four queries against four keys, with 32 features of each in workgroup memory at a time. The weights
// then take the queries' place there, and each thread adds the weighted values to its own features of its four rows.
// No key past the valid ones is read.
//
// The thread at `x` and `y` has the queries `y + 16 * i` of the tile, and the keys `4 * x + j`.

// The quads of features that a thread has of each row.
const OWN_QUADS = (VALUE_DIM + 63u) / 64u;
alias Sums = array<vec4f, 4u * OWN_QUADS>;

// First 64 rows of 9 for the queries and as many for the keys. Then 64 rows of 17 for the weights, and 16 rows of 32
// for the values.
var<workgroup> staged: array<vec4f, 1600>;
const KEYS_AT = 64u * 9u;
const VALUES_AT = 64u * 17u;
// A number of each thread for each of its rows, in rows of 17.
var<workgroup> across: array<f32, 64u * 17u>;
// Whether a value so far was infinite or NaN. Keys without weight must then be passed over, not multiplied by 0.
var<workgroup> has_special_values: atomic<u32>;

fn add_products(sum: vec4f, factors: vec4f, four: mat4x4f) -> vec4f {
    return sum + factors.x * four[0] + factors.y * four[1] + factors.z * four[2] + factors.w * four[3];
}

fn four_staged(first: u32, step: u32) -> mat4x4f {
    return mat4x4f(staged[first], staged[first + step], staged[first + 2u * step], staged[first + 3u * step]);
}

// One thread's scores, given the query and the key that it brings into workgroup memory.
fn score_tile(query_row: u32, key_row: u32, thread: u32) -> mat4x4f {
    var query = queries::fetch(query_row, min(thread % 4u, KEY_CHUNKS - 1u));
    var key = keys::fetch(key_row, min(thread % 4u, KEY_CHUNKS - 1u));
    var scores = mat4x4f();
    for (var c = thread % 4u; c < (KEY_CHUNKS + 3u) / 4u * 4u; c += 4u) {
        let q = queries::decode(query, from_bits(size::scale));
        let k = keys::decode(key, 1.0);
        @unroll for (var i = 0u; i < 2u; i++) {
            let at = thread / 4u * 9u + c % 4u * 2u + i;
            staged[at] = select(vec4f(), q[i], c < KEY_CHUNKS);
            staged[KEYS_AT + at] = select(vec4f(), k[i], c < KEY_CHUNKS);
        }
        workgroupBarrier();
        query = queries::fetch(query_row, min(c + 4u, KEY_CHUNKS - 1u));
        key = keys::fetch(key_row, min(c + 4u, KEY_CHUNKS - 1u));
        @unroll for (var d = 0u; d < 8u; d++) {
            let four = transpose(four_staged(KEYS_AT + d + thread % 16u * 9u, 16u * 9u));
            @unroll for (var i = 0u; i < 4u; i++) {
                scores[i] = add_products(scores[i], staged[16u * 9u * i + d + thread / 16u * 9u], four);
            }
        }
        workgroupBarrier();
    }
    return scores;
}

// Adds the weighted values of four keys to the sums: `quad` of those in `part` of the tile.
fn add_values(sums: ptr<function, Sums>, part: u32, quad: u32, x: u32, y: u32, skips_weightless: bool) {
    @unroll for (var f = 0u; f < OWN_QUADS; f++) {
        let four = four_staged(VALUES_AT + 16u * f + quad * 128u + x, 32u);
        @unroll for (var i = 0u; i < 4u; i++) {
            let weights = staged[(16u * i + y) * 17u + part * 4u + quad];
            var sum = (*sums)[i * OWN_QUADS + f];
            if skips_weightless {
                sum = add_weighted(add_weighted(sum, weights.x, four[0]), weights.y, four[1]);
                sum = add_weighted(add_weighted(sum, weights.z, four[2]), weights.w, four[3]);
            } else {
                sum = add_products(sum, weights, four);
            }
            (*sums)[i * OWN_QUADS + f] = sum;
        }
    }
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = (size::first + group.x) / size::tiles;
    // The last queries see the most keys, so they start first.
    let first_query = (size::tiles - 1u - (size::first + group.x) % size::tiles) * 64u;
    let of_keys = key_head(head / size::group_size);
    let end = visible_end(of_keys, first_query + 63u);
    let x = thread % 16u;
    let y = thread / 16u;
    let own_queries = vec4u(first_query + y) + vec4u(0u, 16u, 32u, 48u);
    let rows = head * size::queries + min(own_queries, vec4u(size::queries - 1u));

    if thread == 0u { atomicStore(&has_special_values, 0u); }
    var softmaxes = array(no_scores(), no_scores(), no_scores(), no_scores());
    var sums: Sums;
    for (var start = first_visible(of_keys, first_query); start < end; start += 64u) {
        // Place `p` holds key `p % 16 * 4 + p / 16`, so that a thread's keys are consecutive but not in one bank.
        let place = thread / 4u;
        let query_row = head * size::queries + min(first_query + place, size::queries - 1u);
        let key_row = stored_key(of_keys, min(start + place % 16u * 4u + place / 16u, end - 1u));
        var scores = score_tile(query_row, key_row, thread);

        let value_chunk = min(x, VALUE_CHUNKS - 1u);
        var value = values::fetch(stored_key(of_keys, min(start + y, end - 1u)), value_chunk);
        let own_keys = vec4u(start + 4u * x) + vec4u(0u, 1u, 2u, 3u);
        @unroll for (var i = 0u; i < 4u; i++) {
            @unroll for (var j = 0u; j < 4u && (MASKED || IS_CAPPED); j++) {
                scores[i][j] = score_of(scores[i][j], rows[i], min(own_keys[j], end - 1u));
            }
            let is_visible = (own_keys >= vec4u(first_visible(of_keys, own_queries[i])))
                & (own_keys < vec4u(visible_end(of_keys, own_queries[i])));
            scores[i] = select(vec4f(minus_infinity()), scores[i], is_visible);
            across[(16u * i + y) * 17u + x] = largest_of_four(scores[i]);
        }
        workgroupBarrier();
        @unroll for (var i = 0u; i < 4u; i++) {
            var peak = across[(16u * i + y) * 17u];
            @unroll for (var j = 1u; j < 16u; j++) {
                peak = max(peak, across[(16u * i + y) * 17u + j]);
            }
            var softmax = softmaxes[i];
            let weighed = weigh(&softmax, scores[i], peak);
            softmaxes[i] = softmax;
            staged[(16u * i + y) * 17u + x] = weighed.weights;
            @unroll for (var f = 0u; f < OWN_QUADS; f++) {
                sums[i * OWN_QUADS + f] *= weighed.shrink;
            }
        }

        for (var part = 0u; part < 4u; part++) {
            let v = values::decode(value, 1.0);
            staged[VALUES_AT + y * 32u + 2u * x] = v[0];
            staged[VALUES_AT + y * 32u + 2u * x + 1u] = v[1];
            if !is_finite(dot(v[0] + v[1], vec4f(1.0))) { atomicStore(&has_special_values, 1u); }
            workgroupBarrier();
            let next = min(start + min(part + 1u, 3u) * 16u + y, end - 1u);
            value = values::fetch(stored_key(of_keys, next), value_chunk);
            if atomicLoad(&has_special_values) == 0u {
                @unroll for (var quad = 0u; quad < 4u; quad++) { add_values(&sums, part, quad, x, y, false); }
            } else {
                for (var quad = 0u; quad < 4u; quad++) { add_values(&sums, part, quad, x, y, true); }
            }
            workgroupBarrier();
        }
    }

    @unroll for (var i = 0u; i < 4u; i++) {
        across[(16u * i + y) * 17u + x] = softmaxes[i].total;
    }
    workgroupBarrier();
    var totals = vec4f();
    @unroll for (var i = 0u; i < 4u * 16u; i++) {
        totals[i / 16u] += across[(i / 16u * 16u + y) * 17u + i % 16u];
    }
    @if(HAS_SINKS) {
        @unroll for (var i = 0u; i < 4u; i++) {
            var softmax = Softmax(softmaxes[i].largest, totals[i]);
            let shrink = add_sink(&softmax, rows[i]);
            totals[i] = softmax.total;
            @unroll for (var f = 0u; f < OWN_QUADS; f++) {
                sums[i * OWN_QUADS + f] *= shrink;
            }
        }
    }
    // A copy, so that the running sums are never indexed by a variable, and stay in registers.
    var results = sums;
    for (var cell = 0u; cell < 16u * OWN_QUADS; cell++) {
        let i = cell / (4u * OWN_QUADS);
        let d = cell / 4u % OWN_QUADS * 64u + 4u * x + cell % 4u;
        if own_queries[i] < size::queries && d < VALUE_DIM {
            fused::store(rows[i], 0u, d, weighted_mean(results[cell / 4u][cell % 4u], totals[i]));
        }
    }
}
