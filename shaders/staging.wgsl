// How vectors are kept in workgroup memory, in the form that the weights `w` need.
//
// A lane reads the chunks that go with a run of weights. Word `i` of run `r` is `staged[i * PITCH + r]`, so neighbouring
// lanes read neighbouring words. A thread stages a piece of a chunk, and consecutive threads take consecutive pieces.
//
// With INTEGERS, the values of a chunk become 16-bit multiples of a unit, 2^-14 of the power of two below the largest.
// Their low and high bytes are packed apart, and each is multiplied by four codes at a time. That takes a third of the
// instructions of floats. A half type loses nothing unless a value is far smaller than its neighbours.
//
// With SUMS_APART, which integers imply, `x * scale * code` and `x * bias` are added up apart. That saves an
// instruction for each weight. But it turns an infinite `x` into NaN, and an outlier rounds its neighbours away, which
// matters where its own weight is 0. So a kernel tests the units of each vector with `has_outliers`, and if it must,
// computes that vector's results again from decoded weights.

const PIECE_QUADS = PIECE / 4u;
const PIECES = w::CHUNK / PIECE;
const PIECE_WORDS = select(PIECE_QUADS, PIECE_QUADS / 2u, INTEGERS);
alias Piece = array<vec4f, PIECE_QUADS>;

var<workgroup> staged: array<vec4u, STAGED_WORDS>;
// The unit and the sum of each chunk.
var<workgroup> staged_terms: array<vec2f, STAGED_TERMS>;

struct Staged { words: array<vec4u, PIECE_WORDS * PIECES>, unit_and_sum: vec2f }

fn word_at(c: u32, i: u32) -> u32 { return (c % w::RUN * PIECES * PIECE_WORDS + i) * PITCH + c / w::RUN; }

// The exponent of the largest value in the chunk that `values` are a piece of, or 15 if that is less.
@if(SUMS_APART)
fn chunk_exponent(values: Piece) -> u32 {
    // Doubling drops the sign. Unlike a mask, it is work for the multipliers, which have less to do here.
    var peaks = vec4u();
    @unroll for (var q = 0u; q < PIECE_QUADS; q++) {
        peaks = max(peaks, bitcast<vec4u>(values[q]) * 2u);
    }
    var exponent = max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)) >> 24u, 15u);
    @unroll for (var gap = 1u; gap < PIECES; gap *= 2u) {
        exponent = max(exponent, subgroupShuffleXor(exponent, gap));
    }
    return exponent;
}

// The words of a piece, with the unit and the sum of its whole chunk.
struct Ready { words: array<vec4u, PIECE_WORDS>, unit_and_sum: vec2f }

fn made_ready(values: Piece) -> Ready {
    var words: array<vec4u, PIECE_WORDS>;
    @if(SUMS_APART) {
        let exponent = chunk_exponent(values);
        let unit = from_bits((exponent - 14u) << 23u);
    }
    @if(INTEGERS) {
        let gain = from_bits((268u - exponent) << 23u);
        let quads = in_quads(values);
        var sums = vec2i();
        @unroll for (var i = 0u; i < PIECE_WORDS; i++) {
            words[i] = vec4u(split_bytes(gain * quads[2u * i]), split_bytes(gain * quads[2u * i + 1u]));
            sums += dot_bytes(0x01010101u, words[i].xy) + dot_bytes(0x01010101u, words[i].zw);
        }
        var sum = unit * f32(sums.x + 256 * sums.y);
    } @else {
        var sums = vec4f();
        @unroll for (var q = 0u; q < PIECE_QUADS; q++) {
            @if(SUMS_APART) words[q] = bitcast<vec4u>(values[q] * w::places()[q]);
            @else words[q] = bitcast<vec4u>(values[q]);
            sums += values[q];
        }
        var sum = dot(sums, vec4f(1.0));
    }
    @unroll for (var gap = 1u; gap < PIECES && SUMS_APART; gap *= 2u) {
        sum += subgroupShuffleXor(sum, gap);
    }
    @if(SUMS_APART) return Ready(words, vec2f(unit, sum));
    @else return Ready(words, vec2f());
}

fn stage(piece: u32, values: Piece) {
    let ready = made_ready(values);
    let c = piece / PIECES;
    if c < STAGED_CHUNKS {
        @unroll for (var i = 0u; i < PIECE_WORDS; i++) {
            staged[word_at(c, piece % PIECES * PIECE_WORDS + i)] = ready.words[i];
        }
        @if(SUMS_APART) if piece % PIECES == 0u { staged_terms[c] = ready.unit_and_sum; }
    }
}

fn load(c: u32) -> Staged {
    var chunk: Staged;
    @unroll for (var i = 0u; i < PIECE_WORDS * PIECES; i++) {
        chunk.words[i] = staged[word_at(c, i)];
    }
    @if(SUMS_APART) chunk.unit_and_sum = staged_terms[c];
    return chunk;
}

// The bits of the units that one lane watches. Each may be the largest of several, and 0 stands for none.
const LANE_UNITS = (VECTOR_CHUNKS + LANES - 1u) / LANES;
alias Units = array<u32, LANE_UNITS>;

// Adds the units of the vector that is staged from chunk `first` on to those that a lane has `seen`.
fn watch_units(seen: Units, first: u32, lane: u32) -> Units {
    var units = seen;
    @unroll for (var i = 0u; i < LANE_UNITS; i++) {
        let c = i * LANES + lane;
        let unit = staged_terms[first + min(c, VECTOR_CHUNKS - 1u)].x;
        units[i] = max(units[i], select(0u, bitcast<u32>(unit), c < VECTOR_CHUNKS));
    }
    return units;
}

// A whole subgroup calls this with the units of one vector.
//
// A vector passes if more than 8 of them are at least 2^-OUTLIER_GAP of the largest. One of those then has no outlier,
// if there are at most 8, and the host chooses the gap so that a vector of such values is 200 times its rounding error.
// A vector that is not finite fails. So does one that is past 2^90 or below 2^-80, and not zero, since its sums could
// leave the range of f32.
fn has_outliers(units: Units) -> bool {
    var own = 0u;
    @unroll for (var i = 0u; i < LANE_UNITS; i++) {
        own = max(own, units[i]);
    }
    let largest = lanes::largest(own);
    let least_large = max(largest, (OUTLIER_GAP + 1u) << 23u) - (OUTLIER_GAP << 23u);
    var large = vec4u();
    @unroll for (var i = 0u; i < LANE_UNITS; i++) {
        large += countOneBits(lanes::ballot(units[i] >= least_large));
    }
    let count = dot(large, vec4u(vec4u(0u, 32u, 64u, 96u) < vec4u(LANES)));
    return count <= 8u || largest > (203u << 23u) || (largest < (33u << 23u) && largest > LEAST_NORMAL_BITS);
}
