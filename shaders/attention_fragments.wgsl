// The tiles of `attention_tiles.wgsl` on matrix units: operands and weights are f16, and all else is f32.
//
// Each subgroup has OWN rows, whose fragments and sums stay in its registers. The workgroup stages STEP other rows at a
// time. WGSL cannot reach into a fragment, so a subgroup stores its products in workgroup memory. There each lane takes
// some quads of one own row, and puts weights back.
//
// Shrinking the sums takes such a round trip too. So a row's weights are not relative to its largest score, but to a
// shift that is only raised when they would pass HIGHEST_WEIGHT.
//
// If an operand or a weight turns out not to fit f16, or is not finite, `attention_rows.wgsl` does the tile again.

const BLOCKS = OWN / FRAGMENT;
const STEP_FRAGMENTS = STEP / FRAGMENT;
const RESULT_FRAGMENTS = WIDTH / FRAGMENT;
// The lanes that share an own row take turns at the quads of its STEP products.
const SHARERS = LANES / OWN;
const QUADS = STEP / 4u / SHARERS;
alias Quads = array<vec4f, QUADS>;

// Natural logarithms. Those of a gradient leave room for the factor `t - m`.
const HIGHEST_WEIGHT = select(10.0, 0.0, IS_GRADIENT);
const FIRST_WEIGHT = select(5.0, -3.0, IS_GRADIENT);

// The padding puts the lanes that load or store at once in different banks.
const FLOAT_PITCH = STEP / 4u + SHARERS;
const HALF_PITCH = STEP / 4u + 2u;
const FLOAT_STRIDE = FLOAT_PITCH * QUAD_ELEMENTS;
const HALF_STRIDE = HALF_PITCH * QUAD_ELEMENTS;
var<workgroup> floats: array<Floats, ROWS * FLOAT_STRIDE>;
var<workgroup> halves: array<Halves, ROWS * HALF_STRIDE>;
// Those of the own operands, and then of the other ones.
var<workgroup> peaks: array<atomic<u32>, 4>;
// Each of the three statistics of the queries of a step.
@if(BY_KEYS) {
    var<workgroup> statistics: array<f32, 3u * STEP>;

    fn four_statistics(number: u32, quad: u32) -> vec4f {
        let at = number * STEP + 4u * quad;
        return vec4f(statistics[at], statistics[at + 1u], statistics[at + 2u], statistics[at + 3u]);
    }
}

// The first row of a lane's subgroup in the tile, its own row, and its number among the lanes of that.
struct Place { first_row: u32, row: u32, sharer: u32 }

fn quad_at(place: Place, q: u32) -> u32 { return q * SHARERS + place.sharer; }

fn float_fragment(place: Place, block: u32, column: u32) -> u32 {
    return ((place.first_row + block * FRAGMENT) * FLOAT_PITCH + column * FRAGMENT / 4u) * QUAD_ELEMENTS;
}

fn half_fragment(place: Place, block: u32, column: u32) -> u32 {
    return ((place.first_row + block * FRAGMENT) * HALF_PITCH + column * FRAGMENT / 4u) * QUAD_ELEMENTS;
}

fn float_quad(at: u32) -> vec4f {
    @if(FRAGMENT == 16u) return floats[at];
    @else return vec4f(floats[4u * at], floats[4u * at + 1u], floats[4u * at + 2u], floats[4u * at + 3u]);
}

// A lane's part of the fragments that its subgroup has just stored.
fn take_floats(place: Place) -> Quads {
    var quads: Quads;
    wait_for_subgroup();
    @unroll for (var q = 0u; q < QUADS; q++) {
        quads[q] = float_quad(place.row * FLOAT_PITCH + quad_at(place, q));
    }
    wait_for_subgroup();
    return quads;
}

@if(!BY_KEYS)
fn shrink_floats(place: Place, shrink: f32) {
    wait_for_subgroup();
    @unroll for (var i = 0u; i < QUADS * QUAD_ELEMENTS; i++) {
        let at = place.row * FLOAT_PITCH + quad_at(place, i / QUAD_ELEMENTS);
        floats[at * QUAD_ELEMENTS + i % QUAD_ELEMENTS] *= shrink;
    }
    wait_for_subgroup();
}

// Stores a lane's part of the fragments that its subgroup is about to load. Lanes take turns at `run` quads.
fn put_halves(place: Place, quads: array<vec4<f16>, QUADS>, run: u32) {
    wait_for_subgroup();
    @unroll for (var q = 0u; q < QUADS; q++) {
        let at = place.row * HALF_PITCH + quad_at(place, q / run) * run + q % run;
        @if(FRAGMENT == 16u) halves[at] = quads[q];
        @else @unroll for (var i = 0u; i < 4u; i++) { halves[4u * at + i] = quads[q][i]; }
    }
    wait_for_subgroup();
}

@if(!BY_KEYS) {
    // The largest of the scores that the lanes of one row have.
    fn largest_of_row(scores: Quads) -> f32 {
        var most = scores[0];
        @unroll for (var q = 1u; q < QUADS; q++) { most = max(most, scores[q]); }
        var largest = largest_of_four(most);
        @unroll for (var gap = 1u; gap < SHARERS; gap *= 2u) {
            largest = max(largest, subgroupShuffleXor(largest, gap));
        }
        return largest;
    }
}

// Whether a mask hides all of a subgroup's pairs in this step.
@if(MASKED)
fn hides_all(masks: Quads) -> bool {
    var differences = vec4u();
    @unroll for (var q = 0u; q < QUADS; q++) {
        differences |= bitcast<vec4u>(masks[q]) ^ vec4u(hidden_bits(SIGN_BIT | INFINITY_BITS));
    }
    return subgroupAll(all(differences == vec4u()));
}

// Tells the workgroup the peaks that a thread has seen, and gives whether those of all threads fit f16.
fn all_fit(seen: vec4u) -> bool {
    workgroupBarrier();
    @unroll for (var i = 0u; i < 4u; i++) {
        if seen[i] > 0u { atomicMax(&peaks[i], seen[i]); }
    }
    workgroupBarrier();
    var fits = true;
    @unroll for (var p = 0u; p < 2u; p++) {
        fits &= owns[min(p, PRODUCTS - 1u)]::fits_halves(atomicLoad(&peaks[p]));
        fits &= others[p]::fits_halves(atomicLoad(&peaks[2u + p]));
    }
    return fits;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let thread = subgroup * LANES + lane;
    let tile = tile_of(group.x, STEP);
    let place = Place(subgroup * OWN, subgroup * OWN + lane / SHARERS, lane % SHARERS);
    let own = tile.first + place.row;
    if thread < 4u { atomicStore(&peaks[thread], 0u); }
    var first_next = stages[0]::fetch_step(tile, tile.start, thread);
    var second_next = stages[1]::fetch_step(tile, tile.start, thread);
    @if(BY_KEYS) var next_statistics = statistics_of(other_row(tile, tile.start + thread % STEP));
    @else @if(IS_GRADIENT) let mean = statistics_of(own_row(tile, own)).x;
    @unroll var own_peaks: array<u32, 2>;
    @unroll var other_peaks: array<u32, 2>;

    // The own rows go through `halves`, STEP features at a time.
    const MOST_FRAGMENTS = (max(DIM, VALUE_DIM) + FRAGMENT - 1u) / FRAGMENT;
    @unroll var own_fragments: array<array<array<Left, MOST_FRAGMENTS>, BLOCKS>, PRODUCTS>;
    @unroll for (var p = 0u; p < PRODUCTS; p++) {
        const CHUNKS = stages[p]::CHUNKS;
        const PIECES = (8u * CHUNKS + STEP - 1u) / STEP;
        var chunks: array<owns[p]::Chunk, PIECES * QUADS / 2u>;
        @unroll for (var i = 0u; i < PIECES * QUADS; i += 2u) {
            chunks[i / 2u] = owns[p]::fetch(own_row(tile, own), min(quad_at(place, i / 2u), CHUNKS - 1u));
        }
        @unroll for (var piece = 0u; piece < PIECES; piece++) {
            var quads: array<vec4<f16>, QUADS>;
            @unroll for (var q = 0u; q < QUADS; q += 2u) {
                const I = (piece * QUADS + q) / 2u;
                let two = owns[p]::to_halves(chunks[I], quad_at(place, I) < CHUNKS, &own_peaks[p]);
                quads[q] = two[0];
                quads[q + 1u] = two[1];
            }
            put_halves(place, quads, 2u);
            const COUNT = BLOCKS * min(STEP_FRAGMENTS, (8u * CHUNKS - piece * STEP + FRAGMENT - 1u) / FRAGMENT);
            @unroll for (var i = 0u; i < COUNT; i++) {
                let fragment = coopLoadT<Left>(&halves[half_fragment(place, i % BLOCKS, i / BLOCKS)], HALF_STRIDE);
                own_fragments[p][i % BLOCKS][piece * STEP_FRAGMENTS + i / BLOCKS] = fragment;
            }
        }
    }

    // What this lane's row meets, and what the first and the last row of the subgroup do.
    let met = met_by(tile, own);
    let met_first = met_by(tile, tile.first + place.first_row);
    let met_last = met_by(tile, tile.first + place.first_row + OWN - 1u);
    var softmax = no_scores();
    @unroll var sums: array<array<Sum, RESULT_FRAGMENTS>, BLOCKS>;
    // With its test at the top, this loop is up to a tenth slower on NVIDIA's GPUs.
    var start = tile.start;
    if start < tile.end { loop {
        workgroupBarrier();
        stages[0]::stage(tile, first_next, thread, &other_peaks[0]);
        stages[1]::stage(tile, second_next, thread, &other_peaks[1]);
        @if(BY_KEYS)
        if thread < STEP {
            @unroll for (var i = 0u; i < 3u; i++) { statistics[i * STEP + thread] = next_statistics[i]; }
        }
        workgroupBarrier();
        // Without the branch, NVIDIA's compiler puts these loads off to the end of the step.
        if start + STEP < tile.end {
            first_next = stages[0]::fetch_step(tile, start + STEP, thread);
            second_next = stages[1]::fetch_step(tile, start + STEP, thread);
            @if(BY_KEYS) next_statistics = statistics_of(other_row(tile, start + STEP + thread % STEP));
        }

        var masks: Quads;
        @if(MASKED) {
            @unroll for (var q = 0u; q < QUADS; q++) { masks[q] = masks_of(tile, own, start + 4u * quad_at(place, q)); }
            if hides_all(masks) { continue; }
        }
        var products: array<Quads, PRODUCTS>;
        @unroll for (var p = 0u; p < PRODUCTS; p++) {
            @unroll var parts: array<array<Sum, STEP_FRAGMENTS>, BLOCKS>;
            @unroll for (var i = 0u; i < BLOCKS * STEP_FRAGMENTS; i++) { parts[i % BLOCKS][i / BLOCKS] = Sum(); }
            @unroll for (var k = 0u; k * FRAGMENT < 8u * stages[p]::CHUNKS; k++) {
                @unroll for (var j = 0u; j < STEP_FRAGMENTS; j++) {
                    let right =
                        coopLoad<Right>(&staged[stages[p]::fragment_at(j * FRAGMENT, k * FRAGMENT)], stages[p]::STRIDE);
                    @unroll for (var i = 0u; i < BLOCKS; i++) {
                        parts[i][j] = coopMultiplyAdd(own_fragments[p][i][k], right, parts[i][j]);
                    }
                }
            }
            @unroll for (var i = 0u; i < BLOCKS * STEP_FRAGMENTS; i++) {
                let at = float_fragment(place, i % BLOCKS, i / BLOCKS);
                coopStoreT(parts[i % BLOCKS][i / BLOCKS], &floats[at], FLOAT_STRIDE);
            }
            products[p] = take_floats(place);
        }
        var scores: Quads;
        @unroll for (var q = 0u; q < QUADS; q++) { scores[q] = scores_of(products[0][q], masks[q]); }
        if start < met_last.x || start + STEP > met_first.y {
            @unroll for (var q = 0u; q < QUADS; q++) {
                scores[q] = only_partners(scores[q], start + 4u * quad_at(place, q), met);
            }
        }

        @if(!BY_KEYS) {
            let largest = largest_of_row(scores);
            if subgroupAny(largest - softmax.largest > HIGHEST_WEIGHT) {
                let has_sums = subgroupAny(softmax.total != 0.0);
                let shrink = rescale(&softmax, max(softmax.largest, largest - FIRST_WEIGHT));
                if has_sums {
                    @unroll for (var first = 0u; first < RESULT_FRAGMENTS; first += STEP_FRAGMENTS) {
                        const COUNT = BLOCKS * min(STEP_FRAGMENTS, RESULT_FRAGMENTS - first);
                        @unroll for (var i = 0u; i < COUNT; i++) {
                            let at = float_fragment(place, i % BLOCKS, i / BLOCKS);
                            coopStoreT(sums[i % BLOCKS][first + i / BLOCKS], &floats[at], FLOAT_STRIDE);
                        }
                        shrink_floats(place, shrink);
                        @unroll for (var i = 0u; i < COUNT; i++) {
                            let at = float_fragment(place, i % BLOCKS, i / BLOCKS);
                            sums[i % BLOCKS][first + i / BLOCKS] = coopLoadT<Sum>(&floats[at], FLOAT_STRIDE);
                        }
                        wait_for_subgroup();
                    }
                }
            }
        }
        var weights: array<vec4<f16>, QUADS>;
        // It is not finite, or too large, if a weight is.
        var bound = vec4f();
        @unroll for (var q = 0u; q < QUADS; q++) {
            @if(BY_KEYS) {
                let means = four_statistics(0u, quad_at(place, q));
                let shifts = four_statistics(1u, quad_at(place, q));
                var quad = probabilities(scores[q], shifts, four_statistics(2u, quad_at(place, q)), false);
            } @else {
                @if(IS_GRADIENT) let means = vec4f(mean);
                var quad = exp(scores[q] - softmax.largest);
                softmax.total += dot(quad, vec4f(1.0));
            }
            @if(PRODUCTS == 2u) quad = gradient_weights(quad, products[0][q], products[1][q], means, false);
            @if(IS_GRADIENT) bound += abs(quad);
            weights[q] = vec4<f16>(quad);
        }
        @if(IS_GRADIENT) if any(bitcast<vec4u>(bound) >= bitcast<vec4u>(vec4f(65504.0))) {
            own_peaks[0] = INFINITY_BITS;
        }
        put_halves(place, weights, 1u);

        let first_feature = select(tile.first_column, 0u, stages[SUMMED]::IS_SLICED);
        @unroll for (var k = 0u; k < STEP_FRAGMENTS; k++) {
            @unroll var left: array<Left, BLOCKS>;
            @unroll for (var i = 0u; i < BLOCKS; i++) {
                left[i] = coopLoadT<Left>(&halves[half_fragment(place, i, k)], HALF_STRIDE);
            }
            @unroll for (var j = 0u; j < RESULT_FRAGMENTS; j++) {
                let at = stages[SUMMED]::fragment_at(k * FRAGMENT, first_feature + j * FRAGMENT);
                let right = coopLoadT<Right>(&staged[at], stages[SUMMED]::STRIDE);
                @unroll for (var i = 0u; i < BLOCKS; i++) { sums[i][j] = coopMultiplyAdd(left[i], right, sums[i][j]); }
            }
        }
        continuing {
            start += STEP;
            break if start >= tile.end;
        }
    } }

    // A NaN score shows in the total.
    if !is_finite(softmax.total) { own_peaks[0] = INFINITY_BITS; }
    if !all_fit(vec4u(own_peaks[0], own_peaks[1], other_peaks[0], other_peaks[1])) {
        rows_in_floats(tile, tile.first + place.first_row, lane);
        return;
    }
    @unroll for (var gap = 1u; gap < SHARERS && !BY_KEYS; gap *= 2u) {
        softmax.total += subgroupShuffleXor(softmax.total, gap);
    }
    // One copy of the epilogue serves every piece. Neighbouring lanes store neighbouring columns.
    for (var piece = 0u; piece * STEP < WIDTH && tile.first + place.first_row < own_count(); piece++) {
        switch piece {
            @unroll for (var n = 0u; n * STEP < WIDTH; n++) {
                case n {
                    const COUNT = BLOCKS * min(STEP_FRAGMENTS, RESULT_FRAGMENTS - n * STEP_FRAGMENTS);
                    @unroll for (var i = 0u; i < COUNT; i++) {
                        let at = float_fragment(place, i % BLOCKS, i / BLOCKS);
                        coopStoreT(sums[i % BLOCKS][n * STEP_FRAGMENTS + i / BLOCKS], &floats[at], FLOAT_STRIDE);
                    }
                }
            }
            default {}
        }
        wait_for_subgroup();
        for (var cell = lane; cell < OWN * STEP / 4u; cell += LANES) {
            let row = cell / (STEP / 4u);
            let at = (place.first_row + row) * FLOAT_PITCH + cell % (STEP / 4u);
            let of_row =
                Softmax(subgroupShuffle(softmax.largest, row * SHARERS), subgroupShuffle(softmax.total, row * SHARERS));
            let quad = piece * STEP / 4u + cell % (STEP / 4u);
            store_quad(tile, tile.first + place.first_row + row, quad, float_quad(at), of_row);
        }
        wait_for_subgroup();
    }
}
