// The tiles of `attention_tiles.wgsl` in f32, on any adapter.
//
// A workgroup has SIDE x SIDE threads, and takes ROWS other rows at a time, which is four times SIDE. Each thread
// multiplies four own rows by four other ones, with a few features of each in workgroup memory at a time. The weights
// then take their place there, and each thread adds the weighted rows to some columns of its four own rows.
//
// The thread at `x` and `y` has the own rows `y + SIDE * i` of the tile, and the other rows `4 * x + j`.

// The quads of columns that a thread has of each own row.
const OWN_QUADS = (WIDTH + ROWS - 1u) / ROWS;
alias Sums = array<vec4f, 4u * OWN_QUADS>;
// The threads that each bring a chunk of one row into workgroup memory.
const LOADERS = SIDE / 4u;

// First some features of the own rows and of the other rows. Then the weights, and SIDE of the rows that are added up.
const FEATURE_PITCH = 2u * LOADERS + 1u;
const OTHERS_AT = ROWS * FEATURE_PITCH;
const WEIGHT_PITCH = SIDE + 1u;
const SUMMED_AT = ROWS * WEIGHT_PITCH;
const SUMMED_PITCH = 2u * SIDE;
var<workgroup> staged: array<vec4f, SUMMED_AT + SIDE * SUMMED_PITCH>;
// A number of each thread for each of its own rows.
var<workgroup> across: array<f32, ROWS * WEIGHT_PITCH>;
// Whether a summed row so far was not finite. Those without weight must then be passed over, not multiplied by 0.
var<workgroup> has_special_values: atomic<u32>;

fn add_products(sum: vec4f, factors: vec4f, four: mat4x4f) -> vec4f {
    return sum + factors.x * four[0] + factors.y * four[1] + factors.z * four[2] + factors.w * four[3];
}

fn four_staged(first: u32, step: u32) -> mat4x4f {
    return mat4x4f(staged[first], staged[first + step], staged[first + 2u * step], staged[first + 3u * step]);
}

// One thread's products, given the own row and the other row that it helps to bring into workgroup memory.
fn multiply_rows(own_source: u32, other_source: u32, thread: u32, x: u32, y: u32) -> array<mat4x4f, PRODUCTS> {
    var products: array<mat4x4f, PRODUCTS>;
    @unroll for (var p = 0u; p < PRODUCTS; p++) {
        const CHUNKS = select(KEY_CHUNKS, VALUE_CHUNKS, p == 1u);
        var own_chunk = owns[p]::fetch(own_source, min(thread % LOADERS, CHUNKS - 1u));
        var other_chunk = others[p]::fetch(other_source, min(thread % LOADERS, CHUNKS - 1u));
        for (var c = thread % LOADERS; c < (CHUNKS + LOADERS - 1u) / LOADERS * LOADERS; c += LOADERS) {
            let own_values = owns[p]::decode(own_chunk, 1.0);
            let other_values = others[p]::decode(other_chunk, 1.0);
            @unroll for (var i = 0u; i < 2u; i++) {
                let at = thread / LOADERS * FEATURE_PITCH + c % LOADERS * 2u + i;
                staged[at] = select(vec4f(), own_values[i], c < CHUNKS);
                staged[OTHERS_AT + at] = select(vec4f(), other_values[i], c < CHUNKS);
            }
            workgroupBarrier();
            own_chunk = owns[p]::fetch(own_source, min(c + LOADERS, CHUNKS - 1u));
            other_chunk = others[p]::fetch(other_source, min(c + LOADERS, CHUNKS - 1u));
            @unroll for (var d = 0u; d < 2u * LOADERS; d++) {
                let four = transpose(four_staged(OTHERS_AT + d + x * FEATURE_PITCH, SIDE * FEATURE_PITCH));
                @unroll for (var i = 0u; i < 4u; i++) {
                    let features = staged[(SIDE * i + y) * FEATURE_PITCH + d];
                    products[p][i] = add_products(products[p][i], features, four);
                }
            }
            workgroupBarrier();
        }
    }
    return products;
}

// Adds four weighted rows to the sums: `quad` of those in `part` of the step.
fn add_rows(sums: ptr<function, Sums>, part: u32, quad: u32, x: u32, y: u32, skips_weightless: bool) {
    @unroll for (var f = 0u; f < OWN_QUADS; f++) {
        let four = four_staged(SUMMED_AT + SIDE * f + quad * 4u * SUMMED_PITCH + x, SUMMED_PITCH);
        @unroll for (var i = 0u; i < 4u; i++) {
            let weights = staged[(SIDE * i + y) * WEIGHT_PITCH + part * LOADERS + quad];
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

// The chunk of the summed rows that the thread at `x` brings into workgroup memory.
fn fetch_summed(tile: Tile, other: u32, x: u32) -> others[SUMMED]::Chunk {
    return others[SUMMED]::fetch(other_row(tile, other), min(tile.first_column / 8u + x, (RESULT_DIM - 1u) / 8u));
}

// Adds the weighted rows of a step, in four parts. `first` is this thread's chunk of the first part.
fn add_step(sums: ptr<function, Sums>, tile: Tile, start: u32, first: others[SUMMED]::Chunk, x: u32, y: u32) {
    var chunk = first;
    for (var part = 0u; part < 4u; part++) {
        let values = others[SUMMED]::decode(chunk, 1.0);
        staged[SUMMED_AT + y * SUMMED_PITCH + 2u * x] = values[0];
        staged[SUMMED_AT + y * SUMMED_PITCH + 2u * x + 1u] = values[1];
        if !is_finite(sum_of_magnitudes(values)) { atomicStore(&has_special_values, 1u); }
        workgroupBarrier();
        chunk = fetch_summed(tile, start + min(part + 1u, 3u) * SIDE + y, x);
        if atomicLoad(&has_special_values) == 0u {
            @unroll for (var quad = 0u; quad < LOADERS; quad++) { add_rows(sums, part, quad, x, y, false); }
        } else {
            for (var quad = 0u; quad < LOADERS; quad++) { add_rows(sums, part, quad, x, y, true); }
        }
        workgroupBarrier();
    }
}

// Turns scores into weights that are relative to each row's largest score so far, and shrinks the sums to match.
@if(!BY_KEYS)
fn weigh_rows(
    softmaxes: ptr<function, array<Softmax, 4>>, sums: ptr<function, Sums>, scores: mat4x4f, x: u32, y: u32,
) -> mat4x4f {
    @unroll for (var i = 0u; i < 4u; i++) {
        across[(SIDE * i + y) * WEIGHT_PITCH + x] = largest_of_four(scores[i]);
    }
    workgroupBarrier();
    var weights: mat4x4f;
    @unroll for (var i = 0u; i < 4u; i++) {
        var peak = across[(SIDE * i + y) * WEIGHT_PITCH];
        @unroll for (var j = 1u; j < SIDE; j++) {
            peak = max(peak, across[(SIDE * i + y) * WEIGHT_PITCH + j]);
        }
        var softmax = (*softmaxes)[i];
        let weighed = weigh(&softmax, scores[i], peak);
        (*softmaxes)[i] = softmax;
        weights[i] = weighed.weights;
        @unroll for (var f = 0u; f < OWN_QUADS; f++) {
            (*sums)[i * OWN_QUADS + f] *= weighed.shrink;
        }
    }
    return weights;
}

// Gives each of the threads of a row the total weight of all of them.
@if(!BY_KEYS)
fn add_totals(softmaxes: ptr<function, array<Softmax, 4>>, x: u32, y: u32) {
    @unroll for (var i = 0u; i < 4u; i++) {
        across[(SIDE * i + y) * WEIGHT_PITCH + x] = (*softmaxes)[i].total;
        (*softmaxes)[i].total = 0.0;
    }
    workgroupBarrier();
    @unroll for (var i = 0u; i < 4u * SIDE; i++) {
        (*softmaxes)[i / SIDE].total += across[(i / SIDE * SIDE + y) * WEIGHT_PITCH + i % SIDE];
    }
}

@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_of(group.x, ROWS);
    let x = place_in_square(thread, SIDE).x;
    let y = place_in_square(thread, SIDE).y;
    let own = vec4u(tile.first + y) + vec4u(0u, 1u, 2u, 3u) * SIDE;

    if thread == 0u { atomicStore(&has_special_values, 0u); }
    var softmaxes = array(no_scores(), no_scores(), no_scores(), no_scores());
    var sums: Sums;
    for (var start = tile.start; start < tile.end; start += ROWS) {
        // The other rows are staged out of order, so that a thread's are consecutive but not in one bank.
        let place = thread / LOADERS;
        let other_source = other_row(tile, start + place % SIDE * 4u + place / SIDE);
        let products = multiply_rows(own_row(tile, tile.first + place), other_source, thread, x, y);
        let first_chunk = fetch_summed(tile, start + y, x);

        let first = start + 4u * x;
        var weights: mat4x4f;
        @unroll for (var i = 0u; i < 4u; i++) {
            let scores = scores_of(products[0][i], masks_of(tile, own[i], first));
            weights[i] = only_partners(scores, first, met_by(tile, own[i]));
        }
        @if(BY_KEYS) {
            var of_queries: mat4x3f;
            @unroll for (var j = 0u; j < 4u; j++) { of_queries[j] = statistics_of(other_row(tile, first + j)); }
            let statistics = transpose(of_queries);
            @unroll for (var i = 0u; i < 4u; i++) {
                weights[i] = probabilities(weights[i], statistics[1], statistics[2], true);
            }
        } @else {
            weights = weigh_rows(&softmaxes, &sums, weights, x, y);
        }
        @unroll for (var i = 0u; i < 4u; i++) {
            @if(PRODUCTS == 2u) {
                @if(BY_KEYS) let means = statistics[0];
                @else let means = vec4f(statistics_of(own_row(tile, own[i])).x);
                weights[i] = gradient_weights(weights[i], products[0][i], products[1][i], means, true);
            }
            staged[(SIDE * i + y) * WEIGHT_PITCH + x] = weights[i];
        }
        add_step(&sums, tile, start, first_chunk, x, y);
    }

    @if(!BY_KEYS) add_totals(&softmaxes, x, y);
    // Copies, so that the running sums are never indexed by a variable, and stay in registers.
    var results = sums;
    var finished = softmaxes;
    for (var cell = 0u; cell < 4u * OWN_QUADS; cell++) {
        let i = cell / OWN_QUADS;
        store_quad(tile, own[i], cell % OWN_QUADS * SIDE + x, results[cell], finished[i]);
    }
}
